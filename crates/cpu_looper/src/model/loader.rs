//! What every layer needs to load its weights: this rank's rows and columns, packed.

use std::ops::Range;

use cpu_kernels::{Arena, Cpu, Matrix, Norm};

use super::ops::Linear;
use crate::checkpoint::{Checkpoint, NormKind, Slice, pack};
use crate::host::Ranks;
use crate::{Quantization, Result};

pub(super) struct Loader<'a> {
    pub cpu: &'a Cpu,
    pub checkpoint: &'a Checkpoint,
    pub quantization: Quantization,
    pub kv_cache_bits: Option<usize>,
    pub max_seq_len: usize,
    pub ranks: &'a Ranks,
    pub arena: Arena,
}

impl<'a> Loader<'a> {
    /// This rank's rows of each of `parts`, which are (name, (all rows, this rank's)). The file
    /// has either a tensor for each or one, named `fused`, with all of them.
    pub fn fused_or_separate(
        &self,
        layer: usize,
        fused: &str,
        parts: &[(&str, (usize, Range<usize>))],
        biased: bool,
    ) -> Result<Vec<Slice<'a>>> {
        let (checkpoint, hidden) = (self.checkpoint, self.checkpoint.spec.hidden_size);
        let at = |part| checkpoint.in_layer(layer, part);
        let is_fused = !checkpoint.has(&at(parts[0].0)) && checkpoint.has(&at(fused));
        let total = parts.iter().map(|(_, (all, _))| all).sum();
        let (mut slices, mut start) = (Vec::new(), 0);
        for (name, (all, mine)) in parts {
            let (name, rows, offset) =
                if is_fused { (fused, total, start) } else { (*name, *all, 0) };
            let whole = checkpoint.layer_matrix(&at(name), (rows, hidden), biased)?;
            slices.push(Slice { rows: offset + mine.start..offset + mine.end, ..whole });
            start += all;
        }
        Ok(slices)
    }

    /// A layer back to the hidden size, of which this rank has some columns.
    pub fn narrowing(
        &self,
        name: &str,
        (all, mine): (usize, Range<usize>),
        biased: bool,
    ) -> Result<Slice<'a>> {
        let hidden = self.checkpoint.spec.hidden_size;
        // The ranks' outputs are added, so only one of them may add the bias.
        let whole = self.checkpoint.layer_matrix(name, (hidden, all), biased && mine.start == 0)?;
        Ok(Slice { columns: mine, ..whole })
    }

    pub fn linear(&mut self, slices: &[Slice]) -> Result<Linear> {
        let quantization = self.quantization;
        let runs = slices.chunk_by(|a, b| a.packing(quantization) == b.packing(quantization));
        let matrices = runs.map(|run| self.matrix(run)).collect::<Result<_>>()?;
        let biases: Option<Vec<Vec<f32>>> = slices.iter().map(Slice::bias_values).collect();
        Ok(Linear { matrices, bias: biases.map(|biases| biases.concat()) })
    }

    pub fn matrix(&mut self, slices: &[Slice]) -> Result<Matrix> {
        pack(self.cpu, &mut self.arena, slices[0].packing(self.quantization), slices)
    }

    /// A norm that reads the residual.
    ///
    /// The decoder keeps the residual divided by `residual_scale`, so that layers can add to it
    /// unscaled. Only norms read it, and to them its scale shows in nothing but their epsilon.
    pub fn residual_norm(&self, name: &str) -> Result<Norm> {
        let spec = &self.checkpoint.spec;
        let epsilon = (spec.norm_epsilon / (spec.residual_scale * spec.residual_scale)) as f32;
        Ok(Norm { epsilon, ..self.norm(name, spec.hidden_size)? })
    }

    /// An RMS norm with just these weights.
    pub fn plain_norm(&self, weight: Vec<f32>) -> Norm {
        Norm {
            weight,
            bias: None,
            centered: false,
            epsilon: self.checkpoint.spec.norm_epsilon as f32,
        }
    }

    pub fn norm(&self, name: &str, len: usize) -> Result<Norm> {
        let Checkpoint { spec, norm_offset, .. } = self.checkpoint;
        let centered = spec.family.norm == NormKind::Layer;
        let mut weight = self.checkpoint.vector(&format!("{name}.weight"), len)?;
        weight.iter_mut().for_each(|weight| *weight += norm_offset);
        let bias =
            centered.then(|| self.checkpoint.vector(&format!("{name}.bias"), len)).transpose()?;
        Ok(Norm { weight, bias, centered, epsilon: spec.norm_epsilon as f32 })
    }
}
