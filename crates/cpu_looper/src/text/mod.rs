//! Text to tokens, and tokens to streamed text.

mod spans;
mod stop_line;
mod stream;
mod thinking;
mod tokenizer;

pub(crate) use stop_line::StopLine;
pub(crate) use stream::TextStream;
pub use thinking::Thinking;
pub(crate) use thinking::ThinkingTracker;
pub use tokenizer::Tokenizer;
