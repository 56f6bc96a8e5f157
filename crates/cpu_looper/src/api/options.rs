//! What is decided when an engine starts.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use crate::api::{fail, require};
use crate::{Communicator, Error, Result};

/// How weights are kept in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quantization {
    /// Float weights become 8-bit; quantised weights stay as stored.
    #[default]
    Auto,
    Q8,
    /// 5-bit, but for the few matrices that are worth 8.
    Q5,
    /// Likewise 4-bit.
    Q4,
    /// The stored values, with f32 arithmetic and by default an f32 KV cache.
    None,
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "auto" => Self::Auto,
            "q8" => Self::Q8,
            "q5" => Self::Q5,
            "q4" => Self::Q4,
            "none" => Self::None,
            _ => {
                fail!(
                    Request,
                    r#"quantization must be "auto", "q8", "q5", "q4" or "none", not {name:?}"#
                )
            }
        })
    }
}

#[derive(Clone)]
pub struct Options {
    pub quantization: Quantization,
    /// By default, [`default_threads`](crate::default_threads).
    pub num_threads: Option<usize>,
    /// The most samples that run at once.
    pub max_batch_size: usize,
    /// The most tokens in one step. It bounds how long a prompt can hold up the streams beside it.
    pub max_num_tokens: usize,
    /// The most tokens in a prompt and its output together. By default, the model's own limit.
    pub max_seq_len: Option<usize>,
    /// By default, a share of the memory that the weights leave.
    pub kv_cache_bytes: Option<usize>,
    /// 8 or 16. By default 8 where that is accurate enough, and f32 under [`Quantization::None`].
    pub kv_cache_bits: Option<usize>,
    pub enable_prefix_caching: bool,
    /// Whether a step computes guesses at later tokens. No output depends on it.
    pub enable_speculation: bool,
    /// A folder or GGUF file with a small model that makes such guesses.
    pub draft_model: Option<PathBuf>,
    /// A folder, `tokenizer.json` or GGUF file to take the tokenizer from instead.
    pub tokenizer: Option<PathBuf>,
    /// The processes that share the model, if there are several.
    pub communicator: Option<Arc<dyn Communicator>>,
    /// Asked on the loading thread before each layer. If it says so, the load is given up.
    pub is_interrupted: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            quantization: Quantization::Auto,
            num_threads: None,
            max_batch_size: 64,
            max_num_tokens: 128,
            max_seq_len: None,
            kv_cache_bytes: None,
            kv_cache_bits: None,
            enable_prefix_caching: true,
            enable_speculation: true,
            draft_model: None,
            tokenizer: None,
            communicator: None,
            is_interrupted: None,
        }
    }
}

impl Options {
    pub(crate) fn validate(&self) -> Result<()> {
        for (name, value, most) in [
            ("num_threads", self.num_threads, 1024),
            ("max_batch_size", Some(self.max_batch_size), 1 << 16),
            ("max_num_tokens", Some(self.max_num_tokens), 1 << 20),
            ("max_seq_len", self.max_seq_len, 1 << 30),
        ] {
            let value = value.unwrap_or(1);
            let fits = (1..=most).contains(&value);
            require!(fits, Request, "{name} must be from 1 to {most}, not {value}");
        }
        if let Some(bits) = self.kv_cache_bits {
            require!(matches!(bits, 8 | 16), Request, "kv_cache_bits must be 8 or 16, not {bits}");
        }
        let is_used = self.enable_speculation || self.draft_model.is_none();
        require!(is_used, Request, "draft_model needs speculation, which is turned off");
        Ok(())
    }
}
