//! The adapter between candle's tensors and our kernels' slices.
//!
//! Every tensor here is f32 and has one row per token.

use candle_core::{CpuStorage, Device, Storage, Tensor};
use cpu_kernels::{Activation, Cpu, Matrix, Norm, Product, RowOp};

use crate::Result;
use crate::api::fail;

/// Lends a tensor's values, without a copy.
pub(super) fn with_values<R>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> R) -> Result<R> {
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
    map_rows(x, |x| RowOp::Normalize(norm).apply(cpu.isa, &cpu.pool, x, norm.weight.len()))
}

pub(super) fn map_each(cpu: &Cpu, activation: Activation, x: &Tensor) -> Result<Tensor> {
    let width = x.dim(1)?;
    map_rows(x, |x| RowOp::Activate(activation).apply(cpu.isa, &cpu.pool, x, width))
}

/// The rows of `table` at `indices`.
pub(super) fn look_up(cpu: &Cpu, table: &Matrix, indices: &[usize]) -> Result<Tensor> {
    look_up_with(cpu, table.inputs(), indices, |index, out| table.read_row(index, out))
}

pub(super) fn look_up_with(
    cpu: &Cpu,
    width: usize,
    indices: &[usize],
    read_row: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<Tensor> {
    let mut rows = vec![0.0; indices.len() * width];
    cpu.pool.for_each_chunk(&mut rows, width, |row, out| read_row(indices[row], out));
    Ok(Tensor::from_vec(rows, (indices.len(), width), &Device::Cpu)?)
}

/// One layer, or several on one input with their outputs side by side.
pub(super) struct Linear {
    /// A single matrix, unless the layers are quantised in different formats.
    pub matrices: Vec<Matrix>,
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn outputs(&self) -> usize {
        self.matrices.iter().map(Matrix::outputs).sum()
    }

    /// The layer's outputs for `before(x)`, plus `residual`, in one pass.
    pub fn forward(
        &self,
        cpu: &Cpu,
        before: Option<RowOp>,
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let compute = |residual: Option<&[f32]>| {
            let product =
                Product { before, matrices: &self.matrices, bias: self.bias.as_deref(), residual };
            map_rows(x, |x| product.compute(&cpu.pool, x))
        };
        match residual {
            Some(residual) => with_values(residual, |residual| compute(Some(residual)))?,
            None => compute(None),
        }
    }
}
