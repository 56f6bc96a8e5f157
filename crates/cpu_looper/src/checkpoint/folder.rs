//! A model folder as transformers saves it: JSON settings and safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path};

use candle_core::DType;
use candle_core::safetensors::SliceSafetensors;
use cpu_kernels::FloatType;
use serde_json::{Value, json};
use tokenizers::PostProcessorWrapper;

use super::blocks::BlockType;
use super::fields::{Fields, missing};
use super::names::RESPELLINGS;
use super::tensor::{Encoding, StoredTensor, map_file};
use super::text_files::{
    MAX_LISTING_BYTES, MAX_SETTINGS_BYTES, check_room_for_json, read_json, read_text,
};
use super::{Checkpoint, ModelSpec, NormKind};
use crate::api::{fail, require};
use crate::{Error, Result, Tokenizer};

/// The safetensors library's own limit.
const MAX_HEADER_BYTES: usize = 100_000_000;
/// What wrapper classes put in front of the decoder's own names, in any combination.
const WRAPPERS: [&str; 3] = ["model.", "transformer.", "language_model."];
/// The parts of a multimodal model, and the layers that guess ahead, which text does not need.
const UNUSED_PARTS: [&str; 7] = [
    "visual.",
    "vision_tower.",
    "audio_tower.",
    "embed_vision.",
    "embed_audio.",
    "multi_modal_projector.",
    "mtp.",
];

/// The model, and the end tokens that the config names.
pub(super) fn read_config(path: &Path) -> Result<(ModelSpec, Vec<u32>)> {
    read_json(path, MAX_SETTINGS_BYTES, |config| {
        let (spec, mut end_ids) =
            (ModelSpec::from_config(config)?, config.token_ids("eos_token_id")?);
        end_ids
            .extend(config.object("text_config")?.unwrap_or_default().token_ids("eos_token_id")?);
        Ok((spec, end_ids))
    })
}

pub(super) fn open(folder: &Path) -> Result<Checkpoint> {
    require!(
        !folder.join("adapter_config.json").exists(),
        Load,
        "{} holds a LoRA adapter, which cannot be applied here: merge it with peft's \
         merge_and_unload(), and save_pretrained() to a new folder",
        folder.display()
    );
    let (spec, mut declared_end_ids) = read_config(&folder.join("config.json"))?;
    let (generation, mut suppressed_ids) = (folder.join("generation_config.json"), Vec::new());
    if generation.exists() {
        declared_end_ids.extend(read_json(&generation, MAX_SETTINGS_BYTES, |config| {
            suppressed_ids = config.token_ids("suppress_tokens")?;
            config.token_ids("eos_token_id")
        })?);
    }
    let mut declared_end_tokens = Vec::new();
    let tokenizer_config = folder.join("tokenizer_config.json");
    if tokenizer_config.exists() {
        declared_end_tokens.extend(read_json(&tokenizer_config, MAX_SETTINGS_BYTES, |config| {
            Ok(named_token(config, "eos_token").map(String::from))
        })?);
    }
    Ok(Checkpoint {
        names: spec.family.names,
        norm_offset: if spec.family.norm == NormKind::RmsAroundOne { 1.0 } else { 0.0 },
        interleaved_rope: false,
        is_converted: false,
        suppressed_ids,
        tensors: read_weights(folder)?,
        must_read: Default::default(),
        spec,
        declared_end_ids,
        declared_end_tokens,
    })
}

pub(super) fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let read = || {
        let inner = tokenizers::Tokenizer::from_bytes(read_text(path, MAX_LISTING_BYTES)?);
        inner.map_err(|error| Error::Load(error.to_string()))
    };
    let mut inner = read().map_err(|error| Error::in_file(path, error))?;
    let config = path.with_file_name("tokenizer_config.json");
    if config.exists() {
        read_json(&config, MAX_SETTINGS_BYTES, |config| add_bos(&mut inner, config))?;
    }
    Tokenizer::new(inner, BTreeMap::new()).map_err(|error| Error::in_file(path, error))
}

/// DeepSeek-R1's distillations ask for a first token only in their config. A template in
/// `tokenizer.json` has the last word.
fn add_bos(inner: &mut tokenizers::Tokenizer, config: &Fields) -> Result<()> {
    let own = json!(inner.get_post_processor());
    let is_asked = config.get("add_bos_token") == Some(&Value::Bool(true));
    let bos = named_token(config, "bos_token");
    let Some((bos, id)) = bos.and_then(|bos| Some((bos, inner.token_to_id(bos)?))) else {
        return Ok(());
    };
    if is_asked && (own.is_null() || own["type"] == "ByteLevel") {
        let first = json!({"SpecialToken": {"id": bos, "type_id": 0}});
        let text = json!([first, {"Sequence": {"id": "A", "type_id": 0}}]);
        let template = json!({
            "type": "TemplateProcessing", "single": text, "pair": text,
            "special_tokens": {bos: {"id": bos, "ids": [id], "tokens": [bos]}},
        });
        let template: PostProcessorWrapper = serde_json::from_str(&template.to_string())
            .map_err(|error| Error::Load(error.to_string()))?;
        inner.with_post_processor(Some(template));
    }
    Ok(())
}

fn named_token<'a>(config: &'a Fields, role: &str) -> Option<&'a str> {
    config.get(role).and_then(|token| token.get("content").unwrap_or(token).as_str())
}

/// The files that a `model.safetensors.index.json` names, sorted.
pub fn shard_files(index: &Path) -> Result<Vec<String>> {
    Ok(read_json(index, MAX_LISTING_BYTES, files_of_index)?.into_keys().collect())
}

/// The index decides which files count and which tensor comes from which; strays are not read. As
/// in transformers, a single file wins over it: saving again leaves the old index behind.
fn read_weights(folder: &Path) -> Result<HashMap<String, StoredTensor>> {
    let (index, single) =
        (folder.join("model.safetensors.index.json"), folder.join("model.safetensors"));
    let mut tensors = Vec::new();
    if single.exists() {
        tensors = read_safetensors(&single)?;
    } else if index.exists() {
        for (file, names) in read_json(&index, MAX_LISTING_BYTES, files_of_index)? {
            let stored = read_safetensors(&folder.join(file))?;
            tensors.extend(stored.into_iter().filter(|tensor| names.contains(&tensor.name)));
        }
    } else {
        let cause = if folder.join("pytorch_model.bin").exists() {
            "missing; pytorch_model.bin is not read, so save the model again as safetensors"
        } else {
            "missing, and so is model.safetensors.index.json, which a model in shards needs"
        };
        return Err(Error::in_file(&single, cause));
    }
    let unwrapped = |mut name: &str| {
        while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
            name = rest;
        }
        let respell = |(old, new): &(&str, &str)| Some(name.strip_suffix(old)?.to_string() + new);
        RESPELLINGS.iter().find_map(respell).unwrap_or_else(|| name.to_string())
    };
    let named = join_mxfp4(tensors)?.into_iter().map(|tensor| (unwrapped(&tensor.name), tensor));
    Ok(named.filter(|(name, _)| !UNUSED_PARTS.iter().any(|part| name.starts_with(part))).collect())
}

/// Makes one tensor of each `_blocks` and its `_scales`, which may come from different files.
fn join_mxfp4(tensors: Vec<StoredTensor>) -> Result<Vec<StoredTensor>> {
    let is_bytes = |tensor: &StoredTensor| tensor.encoding == Encoding::Blocks(BlockType::Mxfp4);
    let (bytes, mut joined): (Vec<_>, Vec<_>) = tensors.into_iter().partition(is_bytes);
    let (codes, mut scales): (Vec<_>, Vec<_>) =
        bytes.into_iter().partition(|tensor| tensor.name.ends_with("_blocks"));
    for codes in codes {
        let name = codes.name.trim_end_matches("_blocks").to_string();
        let is_partner = |scales: &StoredTensor| {
            scales.name == format!("{name}_scales")
                && !scales.shape.is_empty()
                && codes.shape == [&scales.shape[..], &[16]].concat()
        };
        let Some(partner) = scales.iter().position(is_partner) else {
            fail!(Load, "{name}_scales is missing, or does not fit {name}_blocks");
        };
        let exponents = scales.swap_remove(partner);
        let mut shape = exponents.shape.clone();
        shape.last_mut().into_iter().for_each(|blocks| *blocks *= 32);
        joined.push(StoredTensor { name, shape, exponents: Some(Box::new(exponents)), ..codes });
    }
    Ok(joined)
}

fn files_of_index(index: &Fields) -> Result<BTreeMap<String, BTreeSet<String>>> {
    let map = index.object("weight_map")?.ok_or_else(|| missing("weight_map"))?;
    let mut files = BTreeMap::<String, BTreeSet<String>>::new();
    for name in map.0.keys() {
        let file = map.text(name)?.ok_or_else(|| missing(name))?;
        let inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        require!(inside, Load, "the shard {file:?} is outside the model's folder");
        files.entry(file.into()).or_default().insert(name.clone());
    }
    Ok(files)
}

fn read_safetensors(path: &Path) -> Result<Vec<StoredTensor>> {
    let file = map_file(path).map_err(|error| Error::in_file(path, error))?;
    let header_len = file.first_chunk().map_or(0, |&len| u64::from_le_bytes(len) as usize);
    if let Some(header) = file
        .get(8..)
        .and_then(|rest| rest.get(..header_len))
        .filter(|header| header.len() <= MAX_HEADER_BYTES)
    {
        check_room_for_json(header).map_err(|error| Error::in_file(path, error))?;
    }
    let contents = SliceSafetensors::new(&file).map_err(|error| {
        Error::in_file(path, format!("damaged or cut short, so download it again ({error})"))
    })?;
    let mut tensors = Vec::new();
    for (name, view) in contents.tensors() {
        let encoding = match DType::try_from(view.dtype()) {
            Ok(DType::F32) => Encoding::Float(FloatType::F32),
            Ok(DType::F16) => Encoding::Float(FloatType::F16),
            Ok(DType::BF16) => Encoding::Float(FloatType::Bf16),
            Ok(DType::U8) if name.ends_with("_blocks") || name.ends_with("_scales") => {
                Encoding::Blocks(BlockType::Mxfp4)
            }
            // Masks and counters are not weights.
            _ if !name.ends_with(".weight") && !name.ends_with("_proj") => continue,
            _ => {
                let cause =
                    format!("{name} is {:?}, but only F32, F16 and BF16 are read", view.dtype());
                return Err(Error::in_file(path, cause));
            }
        };
        let start = view.data().as_ptr().addr() - file.as_ptr().addr();
        let (shape, range) = (view.shape().to_vec(), start..start + view.data().len());
        if !range.is_empty() {
            tensors.push(StoredTensor {
                name,
                shape,
                encoding,
                file: file.clone(),
                range,
                exponents: None,
            });
        }
    }
    Ok(tensors)
}
