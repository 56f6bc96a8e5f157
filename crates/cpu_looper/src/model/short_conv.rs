//! LFM2's mixer: a gated convolution over the last few tokens.

use candle_core::Tensor;
use cpu_kernels::{Norm, RowOp, ShortConv};

use super::block::{Operator, Share};
use super::context::Context;
use super::layout::CacheSpec;
use super::loader::Loader;
use super::ops::Linear;
use crate::Result;
use crate::checkpoint::ShortConvSpec;
use crate::scheduler::Role;

struct Convolution {
    layer: usize,
    input: Linear,
    kernel: ShortConv,
    out: Linear,
}

pub(super) fn load(
    loader: &mut Loader,
    layer: usize,
    spec: ShortConvSpec,
) -> Result<(Share, CacheSpec)> {
    let checkpoint = loader.checkpoint;
    let (names, channels) = (&checkpoint.names.short_conv, checkpoint.spec.hidden_size);
    let at = |part| checkpoint.in_layer(layer, part);
    let mut linear = |part, outputs| {
        loader.linear(&[checkpoint.matrix(&at(part), (outputs, channels), spec.bias)?])
    };
    let (input, out) = (linear(names.input, 3 * channels)?, linear(names.out, channels)?);
    let weights = checkpoint.taps(&at(names.taps), channels, spec.taps)?;
    let bias = match spec.bias {
        true => checkpoint.vector(&(at(names.taps) + ".bias"), channels)?,
        false => vec![0.0; channels],
    };
    let kernel = ShortConv { channels, weights, bias };
    let areas: Vec<_> = ShortConv::area_words(channels).collect();
    let cache_spec =
        CacheSpec { role: Role::Window, lookback: spec.taps - 1, own: areas.len(), areas };
    Ok((Share::Present(Box::new(Convolution { layer, input, kernel, out })), cache_spec))
}

impl Operator for Convolution {
    fn forward(
        &self,
        context: &mut Context,
        norm: &Norm,
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let wide = self.input.forward(context.cpu, Some(RowOp::Normalize(norm)), x, None)?;
        let mixed = context.convolve(self.layer, &self.kernel, &wide)?;
        context.project_wanted(&self.out, &mixed, residual)
    }
}
