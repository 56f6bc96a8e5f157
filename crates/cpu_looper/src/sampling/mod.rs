//! From a row of logits to a token.

mod choose;
mod grammar;
mod guide;
mod logits;
mod params;
mod sampler;
mod scores;
mod scout;

pub use grammar::{Grammar, compact_json_schema, lark_literal};
pub(crate) use guide::{Guide, GuideCompiler};
pub(crate) use logits::{Logits, best_tokens, make_exact};
pub use params::SamplingParams;
pub(crate) use params::check_ids;
pub(crate) use sampler::Sampler;
pub(crate) use scores::{Distribution, not_finite};
