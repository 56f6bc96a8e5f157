//! The adapter between candle's tensors and our kernels' slices.
//!
//! Every tensor here is f32 and has one row per token.

use candle_core::{CpuStorage, Device, Storage, Tensor};
use cpu_kernels::{Activation, Cpu, Matrix, Norm};

use crate::Result;
use crate::error::fail;

/// Lends a tensor's values, without a copy.
pub(crate) fn with_values<R>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> R) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    match (&*storage, layout.contiguous_offsets()) {
        (Storage::Cpu(CpuStorage::F32(values)), Some((start, end))) => {
            Ok(read(&values[start..end]))
        }
        _ => fail!(Engine, "a kernel was given a tensor that is not contiguous f32"),
    }
}

/// Runs a kernel that gives one row for each row of `input`.
pub(super) fn map_rows(input: &Tensor, kernel: impl FnOnce(&[f32]) -> Vec<f32>) -> Result<Tensor> {
    Ok(Tensor::from_vec(with_values(input, kernel)?, (input.dim(0)?, ()), &Device::Cpu)?)
}

pub(super) fn normalize(cpu: &Cpu, norm: &Norm, x: &Tensor) -> Result<Tensor> {
    map_rows(x, |x| norm.apply(cpu, x))
}

pub(super) fn activate(
    cpu: &Cpu,
    activation: Activation,
    gated: bool,
    x: &Tensor,
) -> Result<Tensor> {
    let width = x.dim(1)? / if gated { 2 } else { 1 };
    map_rows(x, |x| cpu_kernels::activate(cpu, activation, x, width, gated))
}

/// The rows of `table` at `indices`.
pub(super) fn look_up(cpu: &Cpu, table: &Matrix, indices: &[usize]) -> Result<Tensor> {
    let mut rows = vec![0.0; indices.len() * table.inputs()];
    cpu.pool
        .for_each_chunk(&mut rows, table.inputs(), |row, out| table.read_row(indices[row], out));
    Ok(Tensor::from_vec(rows, (indices.len(), table.inputs()), &Device::Cpu)?)
}

/// One matrix with its bias.
pub(super) struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn forward(&self, cpu: &Cpu, x: &Tensor) -> Result<Tensor> {
        map_rows(x, |x| self.matrix.multiply(&cpu.pool, x, self.bias.as_deref(), None))
    }

    /// `residual + forward(x)`, in one pass.
    pub fn forward_onto(&self, cpu: &Cpu, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        with_values(residual, |residual| {
            map_rows(x, |x| {
                self.matrix.multiply(&cpu.pool, x, self.bias.as_deref(), Some(residual))
            })
        })?
    }
}

/// Several layers on one input, with their outputs side by side. They are a single matrix unless
/// the checkpoint quantised them in different formats.
pub(super) struct Stacked(pub Vec<Linear>);

impl Stacked {
    pub fn forward(&self, cpu: &Cpu, x: &Tensor) -> Result<Tensor> {
        let parts = self.0.iter().map(|part| part.forward(cpu, x)).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::cat(&parts, 1)?)
    }
}
