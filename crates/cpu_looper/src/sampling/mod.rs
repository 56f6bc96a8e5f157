//! From a row of logits to a token.

mod choose;
mod guide;
mod params;
mod sampler;
mod scores;

pub use guide::Grammar;
pub(crate) use guide::{Guide, GuideCompiler};
pub use params::SamplingParams;
pub(crate) use params::check_ids;
pub(crate) use sampler::Sampler;
pub use scores::TokenScore;
pub(crate) use scores::{Distribution, NOT_FINITE};
