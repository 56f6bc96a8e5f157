//! Text to tokens, and tokens to streamed text.

mod stream;
mod tokenizer;

pub(crate) use stream::TextStream;
pub use tokenizer::Tokenizer;
