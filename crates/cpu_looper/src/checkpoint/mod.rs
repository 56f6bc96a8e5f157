//! Reading a model's files. Either format comes out as one [`ModelSpec`] and named tensors.

mod blocks;
mod config;
mod family;
mod feed_forwards;
mod fields;
mod folder;
mod gguf;
mod gguf_names;
mod mixers;
mod names;
mod packing;
mod rope;
mod spec;
mod tensor;
#[cfg(test)]
mod tests;
mod text_files;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;

#[cfg(test)]
pub(crate) use family::FAMILIES;
pub(crate) use family::{NormKind, Positions, WideCache};
pub use folder::shard_files;
pub use gguf::gguf_parts;
pub(crate) use names::MlpNames;
use names::TensorNames;
pub(crate) use packing::{Packing, Sensitivity, Slice, is_screened, pack};
pub(crate) use rope::{RopeScaling, RopeSpec};
pub(crate) use spec::{
    AttentionSpec, DenseSpec, ExpertsSpec, FeedForwardSpec, HeadKind, KvSource, LayerInputsSpec,
    LayerSpec, MixerSpec, ModelSpec, Routing, ShortConvSpec,
};
use tensor::{Encoding, StoredTensor};
pub use text_files::read_settings_text;

use crate::api::{fail, require};
use crate::{Error, Quantization, Result, Tokenizer};

/// Special tokens that end a text even where the checkpoint forgets to say so.
const USUAL_END_TOKENS: [&str; 4] =
    ["<|eot_id|>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"];

pub(crate) struct Checkpoint {
    pub spec: ModelSpec,
    pub names: &'static TensorNames,
    /// What must be added to the stored weights of norms.
    pub norm_offset: f32,
    /// Whether the rows of queries and keys are ordered for a RoPE that pairs neighbours.
    pub interleaved_rope: bool,
    /// llama.cpp's converter reorders a delta net's value heads, and works out its decay rates.
    pub is_converted: bool,
    /// Tokens that the model's makers say never to generate.
    pub suppressed_ids: Vec<u32>,
    tensors: HashMap<String, StoredTensor>,
    /// A GGUF file states its architecture partly by the tensors it has, so none may go unread.
    must_read: RefCell<BTreeSet<String>>,
    declared_end_ids: Vec<u32>,
    declared_end_tokens: Vec<String>,
}

/// The tokenizer of a model folder, a `tokenizer.json` or a GGUF file.
pub fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    if path.is_dir() {
        folder::read_tokenizer(&path.join("tokenizer.json"))
    } else if path.extension().is_some_and(|extension| extension == "json") {
        folder::read_tokenizer(path)
    } else {
        gguf::read_tokenizer(path).map_err(|error| Error::in_file(path, error))
    }
}

/// The description of a model whose weights may not be there yet: from a `config.json`, or from the
/// start of a GGUF file. There is none in a later part, or if the start is too short for the header.
pub(crate) fn preview(path: &Path, with_tokenizer: bool) -> Result<Option<ModelSpec>> {
    if path.extension().is_some_and(|extension| extension == "json") {
        return folder::read_config(path).map(|(spec, _)| Some(spec));
    }
    gguf::preview(path, with_tokenizer)
}

impl Checkpoint {
    /// Reads the headers and maps the weights, without touching them yet.
    pub fn open(path: &Path) -> Result<Self> {
        match path.is_dir() {
            true => folder::open(path),
            false => gguf::open(path).map_err(|error| Error::in_file(path, error)),
        }
    }

    pub fn end_ids(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let names = self.declared_end_tokens.iter().map(String::as_str).chain(USUAL_END_TOKENS);
        let named = names.filter_map(|name| tokenizer.token_to_id(name));
        let mut ids: Vec<u32> = named.filter(|&id| tokenizer.is_special(id)).collect();
        ids.extend(&self.declared_end_ids);
        ids.retain(|&id| (id as usize) < self.spec.vocab_size);
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// About how much memory the weights take once packed.
    pub fn packed_bytes(&self, quantization: Quantization) -> usize {
        let bytes = |tensor: &StoredTensor| {
            let Some((&columns, outer)) = tensor.shape.split_last() else { return 0 };
            let rows: usize = outer.iter().product();
            let is_wide = rows == self.spec.vocab_size
                || [self.names.key, self.names.value].iter().any(|part| tensor.name.contains(part));
            let sensitivity = if is_wide { Sensitivity::High } else { Sensitivity::Ordinary };
            let of = |sensitivity| {
                Packing::of(tensor.encoding, quantization, sensitivity).row_bytes(columns)
            };
            let is_head = tensor.name.contains(if self.spec.tied {
                self.names.embeddings
            } else {
                self.names.lm_head
            });
            let has_copy = is_head && is_screened(quantization, rows);
            rows * (of(sensitivity) + usize::from(has_copy) * of(Sensitivity::Ordinary))
        };
        self.tensors.values().map(bytes).sum()
    }

    /// The full name of a part of decoder layer `index`.
    pub fn in_layer(&self, index: usize, part: &str) -> String {
        format!("{}.{index}.{part}", self.names.layers)
    }

    /// Whether there is a layer of this name.
    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&format!("{name}.weight"))
    }

    /// The names of a reward model's last layers, with a ReLU between each two.
    pub fn reward_layers(&self) -> &'static [&'static str] {
        match self.spec.head {
            HeadKind::Vocabulary => &[],
            HeadKind::TokenClassifier if self.has("classifier") => &["classifier"],
            HeadKind::SequenceClassifier | HeadKind::TokenClassifier => &["score"],
            // Skywork and Qwen give their different heads the same class name.
            HeadKind::Value if !self.has("score.0") => &["v_head.summary"],
            HeadKind::Value | HeadKind::ProcessReward => &["score.0", "score.2"],
        }
    }

    /// Whether that layer must have a bias. A token classifier's is optional.
    pub fn is_reward_layer_biased(&self, name: &str) -> bool {
        match self.spec.head {
            HeadKind::SequenceClassifier => false,
            HeadKind::TokenClassifier => self.tensors.contains_key(&format!("{name}.bias")),
            _ => true,
        }
    }

    pub fn tensor(&self, name: &str) -> Result<&StoredTensor> {
        self.must_read.borrow_mut().remove(name);
        self.tensors.get(name).ok_or_else(|| Error::Load(format!("the tensor {name} is missing")))
    }

    /// Allows a layer to be there and go unread.
    pub fn ignore(&self, name: &str) {
        for part in ["weight", "bias"] {
            self.must_read.borrow_mut().remove(&format!("{name}.{part}"));
        }
    }

    pub fn check_all_read(&self) -> Result<()> {
        match self.must_read.borrow().first() {
            Some(name) => fail!(
                Load,
                "the tensor {name} has no place in this architecture as the file describes it"
            ),
            None => Ok(()),
        }
    }

    fn shaped(&self, name: &str, shape: &[usize]) -> Result<&StoredTensor> {
        let tensor = self.tensor(name)?;
        let (full_name, actual) = (&tensor.name, &tensor.shape);
        // Files differ in whether they keep outer dimensions of one.
        let squeezed = |shape: &[usize]| -> Vec<usize> {
            shape.iter().copied().filter(|&len| len != 1).chain(shape.last().copied()).collect()
        };
        require!(
            squeezed(actual) == squeezed(shape),
            Load,
            "{full_name} has shape {actual:?}, but the config implies {shape:?}"
        );
        Ok(tensor)
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(self.shaped(name, &[len])?.row(0))
    }

    /// The weights of a convolution that treats each channel by itself, as `[tap][channel]`.
    pub fn taps(&self, name: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        let stored = self.shaped(&format!("{name}.weight"), &[channels, taps])?.to_floats();
        Ok((0..taps * channels).map(|at| stored[at % channels * taps + at / channels]).collect())
    }

    /// All of a layer whose weights are stored as `[output][input]`.
    pub fn matrix(&self, name: &str, shape: (usize, usize), biased: bool) -> Result<Slice<'_>> {
        self.slice(name, shape, biased, false)
    }

    /// All of a matrix inside a decoder layer, which some families store transposed.
    pub fn layer_matrix(
        &self,
        name: &str,
        shape: (usize, usize),
        biased: bool,
    ) -> Result<Slice<'_>> {
        self.slice(name, shape, biased, self.names.transposed)
    }

    /// One expert's gate, up and down projections, from its own tensors or from the stacked ones.
    pub fn expert(&self, layer: usize, spec: ExpertsSpec, index: usize) -> Result<[Slice<'_>; 3]> {
        let MlpNames { gate, up, gate_up, down } = self.names.experts;
        let (hidden, size) = (self.spec.hidden_size, spec.size);
        let own_name = |part: &str, index: usize| {
            let (experts, last) = part.rsplit_once('.')?;
            Some(self.in_layer(layer, &format!("{experts}.{index}.{last}")))
        };
        let has_own = |part| own_name(part, 0).is_some_and(|name| self.has(&name));
        let read = |part, (rows, columns)| {
            if let Some(name) = own_name(part, index).filter(|_| has_own(part)) {
                return self.matrix(&name, (rows, columns), spec.bias);
            }
            let name = self.in_layer(layer, part);
            let [weight, bias] = ["weight", "bias"].map(|part| format!("{name}.{part}"));
            let is_float = matches!(self.tensor(&weight)?.encoding, Encoding::Float(_));
            let transposed = self.names.interleaved_experts && is_float;
            let shape =
                if transposed { [spec.count, columns, rows] } else { [spec.count, rows, columns] };
            let bias = spec.bias.then(|| self.shaped(&bias, &[spec.count, rows])).transpose()?;
            let own_rows = index * rows..(index + 1) * rows;
            Ok(Slice {
                bias,
                transposed,
                ..Slice::new(self.shaped(&weight, &shape)?, own_rows, 0..columns)
            })
        };
        let (gate, up) = if has_own(gate_up) || self.has(&self.in_layer(layer, gate_up)) {
            let interleaved = self.names.interleaved_experts.then_some(2 * size);
            let both = Slice { interleaved, ..read(gate_up, (2 * size, hidden))? };
            let half = |start| Slice { rows: start..start + size, ..both.clone() };
            (half(both.rows.start), half(both.rows.start + size))
        } else {
            (read(gate, (size, hidden))?, read(up, (size, hidden))?)
        };
        Ok([gate, up, read(down, (hidden, size))?])
    }

    fn slice(
        &self,
        name: &str,
        (rows, columns): (usize, usize),
        biased: bool,
        transposed: bool,
    ) -> Result<Slice<'_>> {
        let shape = if transposed { [columns, rows] } else { [rows, columns] };
        let tensor = self.shaped(&format!("{name}.weight"), &shape)?;
        let bias = biased.then(|| self.shaped(&format!("{name}.bias"), &[rows])).transpose()?;
        Ok(Slice { bias, transposed, ..Slice::new(tensor, 0..rows, 0..columns) })
    }
}
