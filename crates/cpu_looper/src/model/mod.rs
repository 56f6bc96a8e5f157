//! The one decoder that runs every family, on candle tensors.
//!
//! A new kind of layer is a file with an [`Operator`](block::Operator) that loads its own weights.
//! A variant of `MixerSpec` or `FeedForwardSpec` describes it, and `decoder.rs` names its loader.

mod attention;
mod block;
mod branches;
mod context;
mod decoder;
mod delta_net;
mod experts;
mod feed_forward;
mod head;
mod layer_inputs;
mod layout;
mod loader;
mod ops;
#[cfg(test)]
mod reference;
mod rope;
mod router;
mod screen;
mod short_conv;
#[cfg(test)]
mod tests;

pub(crate) use decoder::{Decoder, HiddenStates, Model};
pub(crate) use layout::Layout;
