//! Qwen3.5's mixer: a recurrent state of fixed size, written by the gated delta rule.

use candle_core::Tensor;
use cpu_kernels::{DeltaRule, DeltaShape, Norm, RowOp};

use super::block::{Operator, Share};
use super::context::Context;
use super::layout::CacheSpec;
use super::loader::Loader;
use super::ops::Linear;
use crate::Result;
use crate::checkpoint::Sensitivity;
use crate::scheduler::Role;

struct DeltaNet {
    layer: usize,
    input: Linear,
    rule: DeltaRule,
    out: Linear,
}

pub(super) fn load(
    loader: &mut Loader,
    layer: usize,
    shape: DeltaShape,
) -> Result<(Share, CacheSpec)> {
    let checkpoint = loader.checkpoint;
    let (names, heads) = (&checkpoint.names.delta_net, shape.value_heads);
    let at = |part| checkpoint.in_layer(layer, part);
    let (whole, values) = (|size| (size, 0..size), heads * shape.value_dim);

    let parts = [(names.qkv, whole(shape.channels())), (names.gate, whole(values))];
    let mut input = loader.fused_or_separate(layer, names.qkv_gate, &parts, false)?;
    let parts = [(names.b, whole(heads)), (names.a, whole(heads))];
    let scalars = loader.fused_or_separate(layer, names.b_a, &parts, false)?;
    // An error in how much is forgotten stays in the state.
    input.extend(scalars.into_iter().map(|slice| slice.with(Sensitivity::High)));
    let out = loader.narrowing(&at(names.out), whole(values), false)?;

    let mut decay_rates = checkpoint.vector(&at(names.decay_rates), heads)?;
    if !checkpoint.is_converted {
        decay_rates.iter_mut().for_each(|rate| *rate = -libm::expf(*rate));
    }
    let rule = DeltaRule {
        shape,
        tiled: checkpoint.is_converted,
        convolution: checkpoint.taps(&at(names.taps), shape.channels(), shape.taps)?,
        decay_rates,
        decay_biases: checkpoint.vector(&at(names.decay_biases), heads)?,
        // Unlike the family's other norms, it is not stored less one.
        norm: loader.plain_norm(checkpoint.vector(&(at(names.norm) + ".weight"), shape.value_dim)?),
    };
    let (input, out) = (loader.linear(&input)?, loader.linear(&[out])?);
    let areas: Vec<_> = shape.area_words().collect();
    let cache_spec = CacheSpec { role: Role::State, lookback: 0, own: areas.len(), areas };
    Ok((Share::Present(Box::new(DeltaNet { layer, input, rule, out })), cache_spec))
}

impl Operator for DeltaNet {
    fn forward(
        &self,
        context: &mut Context,
        norm: &Norm,
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let wide = self.input.forward(context.cpu, Some(RowOp::Normalize(norm)), x, None)?;
        let mixed = context.scan(self.layer, &self.rule, &wide)?;
        context.project_wanted(&self.out, &mixed, residual)
    }
}
