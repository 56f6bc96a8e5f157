//! A model folder as transformers saves it: JSON settings and safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path};

use candle_core::DType;
use candle_core::safetensors::SliceSafetensors;
use cpu_kernels::FloatType;
use serde_json::Value;

use super::fields::{Fields, missing};
use super::tensor::{Encoding, StoredTensor, map_file};
use super::{Checkpoint, ModelSpec, NormKind};
use crate::error::{fail, require};
use crate::machine::room_for;
use crate::{Error, Result, Tokenizer};

const MAX_JSON_BYTES: u64 = 256 << 20;
/// The safetensors library's own limit.
const MAX_HEADER_BYTES: usize = 100_000_000;
/// What wrapper classes put in front of the decoder's own names, in any combination.
const WRAPPERS: [&str; 3] = ["model.", "transformer.", "language_model."];

pub(super) fn open(folder: &Path) -> Result<Checkpoint> {
    let (spec, mut declared_end_ids) = read_json(&folder.join("config.json"), |config| {
        Ok((ModelSpec::from_config(config)?, config.token_ids("eos_token_id")?))
    })?;
    let generation = folder.join("generation_config.json");
    if generation.exists() {
        declared_end_ids.extend(read_json(&generation, |config| config.token_ids("eos_token_id"))?);
    }
    let mut declared_end_tokens = Vec::new();
    let tokenizer_config = folder.join("tokenizer_config.json");
    if tokenizer_config.exists() {
        declared_end_tokens.extend(read_json(&tokenizer_config, |config| {
            let token = config.get("eos_token").map(|token| token.get("content").unwrap_or(token));
            Ok(token.and_then(Value::as_str).map(String::from))
        })?);
    }
    Ok(Checkpoint {
        names: spec.family.names,
        norm_offset: if spec.family.norm == NormKind::RmsAroundOne { 1.0 } else { 0.0 },
        interleaved_rope: false,
        tensors: read_weights(folder)?,
        must_read: Default::default(),
        spec,
        declared_end_ids,
        declared_end_tokens,
    })
}

pub(super) fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let read = || {
        let inner = tokenizers::Tokenizer::from_bytes(read_text(path)?);
        Tokenizer::new(inner.map_err(|error| Error::Load(error.to_string()))?, BTreeMap::new())
    };
    read().map_err(|error| Error::in_file(path, error))
}

/// A small file's text, without the byte-order mark that some editors add.
fn read_text(path: &Path) -> Result<String> {
    let unreadable = |error: std::io::Error| Error::Load(error.to_string());
    let size = path.metadata().map_err(unreadable)?.len();
    require!(
        size <= MAX_JSON_BYTES,
        Load,
        "it has {size} bytes, and the limit is {MAX_JSON_BYTES}"
    );
    room_for(2 * size as usize).map_err(|lack| Error::Load(format!("reading it {lack}")))?;
    let text = std::fs::read_to_string(path).map_err(unreadable)?;
    check_room_to_parse(text.as_bytes())?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Parsed JSON takes memory by the value more than by the byte, and each value follows a mark.
fn check_room_to_parse(json: &[u8]) -> Result<()> {
    const VALUE_BYTES: usize = 256;
    let values = json.iter().filter(|byte| b",[{".contains(byte)).count();
    room_for(4 * json.len() + values * VALUE_BYTES)
        .map_err(|lack| Error::Load(format!("parsing it {lack}")))
}

/// Gives a JSON file's fields to `read`. Any error, `read`'s too, names the file.
fn read_json<T>(path: &Path, read: impl FnOnce(&Fields) -> Result<T>) -> Result<T> {
    let parse = || match serde_json::from_str(&read_text(path)?) {
        Ok(fields) => read(&Fields(fields)),
        Err(error) => fail!(Load, "not a valid JSON object: {error}"),
    };
    parse().map_err(|error| Error::in_file(path, error))
}

/// The index decides which files count and which tensor comes from which; strays are not read.
fn read_weights(folder: &Path) -> Result<HashMap<String, StoredTensor>> {
    let (index, single) =
        (folder.join("model.safetensors.index.json"), folder.join("model.safetensors"));
    let mut tensors = Vec::new();
    if index.exists() {
        for (file, names) in read_json(&index, files_of_index)? {
            let stored = read_safetensors(&folder.join(file))?;
            tensors.extend(stored.into_iter().filter(|tensor| names.contains(&tensor.name)));
        }
    } else if !single.exists() && folder.join("pytorch_model.bin").exists() {
        return Err(Error::in_file(
            &single,
            "missing; pytorch_model.bin is not read, so save the model again as safetensors",
        ));
    } else {
        tensors = read_safetensors(&single)?;
    }
    let unwrapped = |mut name: &str| {
        while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
            name = rest;
        }
        name.to_string()
    };
    Ok(tensors.into_iter().map(|tensor| (unwrapped(&tensor.name), tensor)).collect())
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
        check_room_to_parse(header).map_err(|error| Error::in_file(path, error))?;
    }
    let contents = SliceSafetensors::new(&file).map_err(|error| {
        Error::in_file(path, format!("damaged or cut short, so download it again ({error})"))
    })?;
    let mut tensors = Vec::new();
    for (name, view) in contents.tensors() {
        let float = match DType::try_from(view.dtype()) {
            Ok(DType::F32) => FloatType::F32,
            Ok(DType::F16) => FloatType::F16,
            Ok(DType::BF16) => FloatType::Bf16,
            // Masks and counters are not weights.
            _ if !name.ends_with(".weight") => continue,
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
                encoding: Encoding::Float(float),
                file: file.clone(),
                range,
            });
        }
    }
    Ok(tensors)
}
