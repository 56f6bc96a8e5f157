//! The one decoder that runs every family, on candle tensors.

mod decoder;
mod ops;
mod rope;
mod weights;

pub(crate) use decoder::{Decoder, Model};
pub(crate) use ops::with_values;
