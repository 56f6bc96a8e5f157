//! The dense feed-forward: widen, activate, narrow. Ranks share out its wide dimension.

use candle_core::Tensor;
use cpu_kernels::{Norm, RowOp};

use super::block::{Operator, Share};
use super::context::Context;
use super::loader::Loader;
use super::ops::Linear;
use crate::Result;
use crate::checkpoint::{DenseSpec, MlpNames, ModelSpec, Sensitivity};

/// Ranks split it between groups of quantised weights, never inside one.
const SHARE_UNIT: usize = 64;

pub(super) struct Dense {
    /// The gate, if there is one, and then the up projection.
    up: Linear,
    activation: RowOp<'static>,
    down: Linear,
}

pub(super) fn sensitivity_of(model: &ModelSpec, layer: usize) -> Sensitivity {
    // Little comes after the last two that could make up for their errors.
    match model.layers.len() - layer {
        1 => Sensitivity::High,
        2 => Sensitivity::Raised,
        _ => Sensitivity::Ordinary,
    }
}

pub(super) fn load(loader: &mut Loader, layer: usize, spec: DenseSpec) -> Result<Share> {
    if loader.ranks.share(spec.size, SHARE_UNIT).is_empty() {
        return Ok(Share::Absent);
    }
    Ok(Share::Present(Box::new(Dense::load(loader, layer, spec, &loader.checkpoint.names.mlp)?)))
}

impl Dense {
    pub fn load(
        loader: &mut Loader,
        layer: usize,
        spec: DenseSpec,
        names: &MlpNames,
    ) -> Result<Self> {
        let checkpoint = loader.checkpoint;
        let share = (spec.size, loader.ranks.share(spec.size, SHARE_UNIT));
        let sensitivity = sensitivity_of(&checkpoint.spec, layer);
        let parts = [(names.gate, share.clone()), (names.up, share.clone())];
        let parts = &parts[usize::from(!spec.gated)..];
        let up = loader.fused_or_separate(layer, names.gate_up, parts, spec.bias)?;
        let up: Vec<_> = up.into_iter().map(|slice| slice.with(sensitivity)).collect();
        let down = loader.narrowing(&checkpoint.in_layer(layer, names.down), share, spec.bias)?;
        Ok(Self {
            up: loader.linear(&up)?,
            activation: match spec.gated {
                true => RowOp::Gate(spec.activation),
                false => RowOp::Activate(spec.activation),
            },
            down: loader.linear(&[down.with(sensitivity)])?,
        })
    }
}

impl Operator for Dense {
    fn forward(
        &self,
        context: &mut Context,
        norm: &Norm,
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let wide = self.up.forward(context.cpu, Some(RowOp::Normalize(norm)), x, None)?;
        self.down.forward(context.cpu, Some(self.activation), &wide, residual)
    }
}
