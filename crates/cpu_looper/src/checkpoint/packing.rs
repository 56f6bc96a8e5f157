//! From stored tensors to the kernels' packed matrices.

use std::ops::Range;

use cpu_kernels::{Arena, CodeFormat, Cpu, FloatType, Matrix, Precision, Table, all_finite};

use super::tensor::{Encoding, StoredTensor};
use crate::api::require;
use crate::{Error, Quantization, Result};

/// With fewer weights, the bounds on 8-bit codes would cost accuracy and save no time.
const WORTH_BOUNDING: usize = 1 << 16;

/// Whether a head of so many tokens gets a 4-bit copy too. With few, nothing would be saved.
pub(crate) fn is_screened(quantization: Quantization, tokens: usize) -> bool {
    matches!(quantization, Quantization::Q4 | Quantization::Q5) && tokens >= 8192
}

/// How much rounding a matrix can bear, from the most to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sensitivity {
    Ordinary,
    /// Kept at 8 bits in a 5-bit model, which is chosen for accuracy, but not in a 4-bit one.
    Raised,
    /// Kept at 8 bits in a 4- or 5-bit model, because it is small or its errors cost the most.
    High,
    /// Too small for rounding to save anything.
    Exact,
}

/// The form that a matrix takes in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    FromFloats(Precision),
    AsStored(CodeFormat),
}

impl Packing {
    pub fn of(stored: Encoding, quantization: Quantization, sensitivity: Sensitivity) -> Self {
        let quantization =
            if sensitivity == Sensitivity::Exact { Quantization::None } else { quantization };
        Self::FromFloats(match (quantization, stored) {
            (Quantization::Auto, Encoding::Blocks(blocks)) => {
                return Self::AsStored(blocks.format());
            }
            (Quantization::None, Encoding::Blocks(_)) => Precision::Float(FloatType::F32),
            (Quantization::None, Encoding::Float(float)) => Precision::Float(float),
            (Quantization::Q4, _) if sensitivity < Sensitivity::High => Precision::Q4,
            (Quantization::Q5, _) if sensitivity < Sensitivity::Raised => Precision::Q5,
            _ => Precision::Q8,
        })
    }

    pub fn row_bytes(self, inputs: usize) -> usize {
        match self {
            Self::FromFloats(precision) => precision.row_bytes(inputs),
            Self::AsStored(format) => format.row_bytes(inputs),
        }
    }
}

/// A rectangle of a layer's weights. Rows are outputs, however the tensor is stored.
#[derive(Clone)]
pub(crate) struct Slice<'a> {
    pub tensor: &'a StoredTensor,
    /// For all of the tensor's rows.
    pub bias: Option<&'a StoredTensor>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub transposed: bool,
    pub sensitivity: Sensitivity,
    /// The size of a run of rows, such as a head, if the file alternates between its two halves.
    pub interleaved: Option<usize>,
}

impl<'a> Slice<'a> {
    /// The rows of a stack of matrices are numbered straight through.
    pub(super) fn new(tensor: &'a StoredTensor, rows: Range<usize>, columns: Range<usize>) -> Self {
        let sensitivity = Sensitivity::Ordinary;
        Self {
            tensor,
            bias: None,
            rows,
            columns,
            transposed: false,
            sensitivity,
            interleaved: None,
        }
    }

    pub fn with(self, sensitivity: Sensitivity) -> Self {
        Self { sensitivity, ..self }
    }

    pub fn packing(&self, quantization: Quantization) -> Packing {
        Packing::of(self.tensor.encoding, quantization, self.sensitivity)
    }

    fn stored_rows(&self) -> impl Iterator<Item = usize> {
        self.rows.clone().map(|row| match self.interleaved {
            Some(run) => {
                let (within, half) = (row % run, run / 2);
                row - within + 2 * (within % half) + within / half
            }
            None => row,
        })
    }

    pub fn check_finite(&self) -> Result<()> {
        let Self { tensor, bias, .. } = self;
        let finite = (0..tensor.rows()).all(|row| all_finite(&tensor.row(row)))
            && bias.is_none_or(|bias| all_finite(&bias.to_floats()));
        require!(finite, Load, "{} holds NaN or infinite values", tensor.name);
        Ok(())
    }

    pub fn bias_values(&self) -> Option<Vec<f32>> {
        let all = self.bias?.to_floats();
        Some(self.stored_rows().map(|row| all[row]).collect())
    }

    /// The root mean square of each output, for independent inputs of these `sizes`.
    pub fn output_sizes(&self, cpu: &Cpu, sizes: &[f32]) -> Vec<f32> {
        let (rows, biases) = (self.stored_rows().collect::<Vec<_>>(), self.bias_values());
        cpu.pool.map(rows.len(), |output| {
            let weights = &self.stored_row(rows[output])[self.columns.clone()];
            let terms = weights.iter().zip(sizes).map(|(weight, size)| weight * size);
            let bias = biases.as_ref().map(|all| all[output]);
            terms.chain(bias).map(|term| term * term).sum::<f32>().sqrt()
        })
    }

    /// All of it, row by row.
    pub fn to_table(&self, cpu: &Cpu, arena: &mut Arena) -> Result<Table> {
        let read_row = |row, out: &mut [f32]| out.copy_from_slice(&self.stored_row(row));
        Table::from_floats(cpu, arena, (self.rows.len(), self.columns.len()), read_row)
            .map_err(|error| Error::Load(format!("no memory for {}: {error}", self.tensor.name)))
    }

    /// Its weights as `[output][input]`.
    #[cfg(test)]
    pub fn to_floats(&self) -> Vec<f32> {
        self.stored_rows()
            .flat_map(|row| self.stored_row(row)[self.columns.clone()].to_vec())
            .collect()
    }

    fn stored_row(&self, row: usize) -> Vec<f32> {
        if self.transposed { self.tensor.column(row) } else { self.tensor.row(row) }
    }
}

/// One matrix with the rows of all `slices`, which have the same columns.
pub(crate) fn pack(
    cpu: &Cpu,
    arena: &mut Arena,
    packing: Packing,
    slices: &[Slice],
) -> Result<Matrix> {
    let rows = slices.iter().flat_map(|slice| slice.stored_rows().map(move |row| (slice, row)));
    let rows: Vec<(&Slice, usize)> = rows.collect();
    let (name, columns) = (&slices[0].tensor.name, &slices[0].columns);
    let shape = (rows.len(), columns.len());
    let packed = match packing {
        Packing::FromFloats(precision) => {
            let is_full = precision == Precision::Q8 && shape.0 * shape.1 < WORTH_BOUNDING;
            let precision = if is_full { Precision::FullQ8 } else { precision };
            Matrix::from_floats(cpu, arena, precision, shape, |output, out| {
                let (slice, row) = rows[output];
                out.copy_from_slice(&slice.stored_row(row)[columns.clone()]);
            })
        }
        Packing::AsStored(format) => {
            let is_cut_at =
                |len| columns.start.is_multiple_of(len) && columns.end.is_multiple_of(len);
            require!(
                is_cut_at(format.group),
                Load,
                r#"{name} cannot be split among ranks inside its blocks; set quantization="q8""#
            );
            let format = if is_cut_at(format.block()) { format } else { format.in_short_blocks() };
            Matrix::from_codes(cpu, arena, format, shape, |output| {
                let (Slice { tensor, .. }, row) = rows[output];
                let Encoding::Blocks(blocks) = tensor.encoding else {
                    unreachable!("a coded tensor")
                };
                tensor.coded_row(blocks, row).cut(columns.clone())
            })
        }
    };
    packed.map_err(|error| Error::Load(format!("no memory for {name}: {error}")))
}
