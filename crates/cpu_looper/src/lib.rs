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

mod checkpoint;
mod cores;
mod engine;
mod error;
mod load;
mod looper;
mod machine;
mod model;
mod options;
mod ranks;
mod request;
mod sample;
mod sampling;
mod scheduler;
mod step;
mod text;

pub use checkpoint::read_tokenizer;
pub use engine::Stats;
#[doc(hidden)]
pub use error::panic_message;
pub use error::{Error, Result};
pub use load::{ModelInfo, serve_rank};
pub use looper::{Looper, MAX_UNFINISHED_SAMPLES};
pub use machine::{default_threads, isa_name};
pub use options::{Options, Quantization};
pub use ranks::Communicator;
pub use sampling::{Grammar, SamplingParams, TokenScore};
pub use step::{Finish, PromptReport, Step};
pub use text::Tokenizer;
