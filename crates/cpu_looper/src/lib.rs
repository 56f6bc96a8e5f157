//! A language-model engine for CPUs, built for many requests that share most of their text.
//!
//! A [`Looper`] owns a background thread. Each turn, that thread takes in new requests, runs one
//! batch through the model and publishes a [`Step`] for every token. A shared prefix is computed
//! once, and a request's tokens and logprobs are the same, bit for bit, whatever else runs.
//!
//! ```no_run
//! use cpu_looper::{Looper, Options, SamplingParams};
//!
//! let looper = Looper::new("SmolLM2-360M-Instruct".as_ref(), &Options::default())?;
//! let prompt = looper.tokenizer().encode("The capital of France is", true)?;
//! let params = SamplingParams { max_tokens: Some(8), ..Default::default() };
//! looper.submit(vec![(prompt, params)])?;
//! loop {
//!     let steps = looper.pull_tokens(None)?;
//!     steps.iter().for_each(|step| print!("{}", step.text));
//!     if steps.iter().any(|step| step.finish.is_some()) {
//!         break;
//!     }
//! }
//! # Ok::<(), cpu_looper::Error>(())
//! ```

// Each imports only from those in the groups above it.
mod api;

mod host;

mod scheduler;
mod text;

mod checkpoint;
mod sampling;

mod model;

mod engine;

#[doc(hidden)]
pub use api::panic_message;
pub use api::{
    Communicator, Error, Finish, ModelInfo, Options, PromptReport, Quantization, Result, Stats,
    Step, TokenScore,
};
pub use checkpoint::{gguf_parts, read_settings_text, read_tokenizer, shard_files};
pub use engine::{
    Looper, MAX_UNFINISHED_SAMPLES, Request, Submission, check_before_loading, serve_rank,
};
pub use host::{default_threads, isa_name};
pub use sampling::{Grammar, SamplingParams, compact_json_schema, lark_literal};
pub use text::{Thinking, Tokenizer};
