//! Moving rows of weights into panels, and back out for embedding look-ups.

use std::io;

use super::coded_row::Slot;
use super::layout::{Coding, ROTATED_GROUP};
use super::{Balance, CodeFormat, CodedRow, FloatType, Layout, Matrix};
use crate::isa::dispatch;
use crate::narrow::Bounds;
use crate::quantize::{quantize_weights, rotate};
use crate::simd::Simd;
use crate::{Arena, Cpu, Isa};

/// How float weights are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Float(FloatType),
    /// 8.25 bits per weight.
    Q8,
    /// The same, but with none of the bounds that make it faster on AVX2 and a little less exact.
    FullQ8,
    /// 5.25 bits per weight.
    Q5,
    /// 4.25 bits per weight.
    Q4,
}

impl Precision {
    fn layout(self, isa: Isa) -> Layout {
        let bits = match self {
            Self::Float(float) => return Layout::Float(float),
            Self::Q8 | Self::FullQ8 => 8,
            Self::Q5 => 5,
            Self::Q4 => 4,
        };
        let format = CodeFormat::plain(bits, ROTATED_GROUP);
        Layout::Codes(dispatch!(isa, |simd| Coding::new(simd, format, self != Self::FullQ8)))
    }

    /// The packed size of one output's weights, on any instruction set.
    pub fn row_bytes(self, inputs: usize) -> usize {
        self.layout(Isa::portable()).row_bytes(inputs)
    }
}

impl Matrix {
    /// Packs the rows that `read_row(output, weights)` supplies, rounding them to `precision`.
    pub fn from_floats(
        cpu: &Cpu,
        arena: &mut Arena,
        precision: Precision,
        (outputs, inputs): (usize, usize),
        read_row: impl Fn(usize, &mut [f32]) + Sync,
    ) -> io::Result<Self> {
        let (layout, shape) = (precision.layout(cpu.isa), (outputs, inputs));
        let is_rounded = matches!(layout, Layout::Codes(_));
        let balance = is_rounded.then(|| Balance::of(&cpu.pool, shape, &read_row));
        let matrix = Self::pack(cpu, arena, layout, shape, |output, slot, panel| {
            let mut weights = vec![0.0; inputs];
            read_row(output, &mut weights);
            balance.iter().for_each(|balance| balance.divide(&mut weights));
            match layout {
                Layout::Float(float) => {
                    for (input, &weight) in weights.iter().enumerate() {
                        float.write(panel, input * slot.width + slot.lane, weight);
                    }
                }
                Layout::Codes(coding) => {
                    slot.write(coding.format, &quantize_row(cpu.isa, coding, &weights), panel);
                }
            }
        })?;
        Ok(Self { balance, ..matrix })
    }

    /// Packs rows that are already quantised, exactly as `read_row(output)` supplies them.
    pub fn from_codes(
        cpu: &Cpu,
        arena: &mut Arena,
        format: CodeFormat,
        (outputs, inputs): (usize, usize),
        read_row: impl Fn(usize) -> CodedRow + Sync,
    ) -> io::Result<Self> {
        let size = (format.bits, format.group);
        assert!(matches!(size, (4 | 6, 16) | (4 | 5 | 8, 32)));
        assert!(format.levels.is_none() || size == (4, 32));
        assert!(inputs.is_multiple_of(format.block()));
        let layout = Layout::Codes(dispatch!(cpu.isa, |simd| Coding::new(simd, format, true)));
        Self::pack(cpu, arena, layout, (outputs, inputs), |output, slot, panel| {
            slot.write(format, &read_row(output), panel)
        })
    }

    fn pack(
        cpu: &Cpu,
        arena: &mut Arena,
        layout: Layout,
        (outputs, inputs): (usize, usize),
        write_row: impl Fn(usize, Slot, &mut [u8]) + Sync,
    ) -> io::Result<Self> {
        assert!(outputs > 0 && inputs > 0);
        let width = slot_of(cpu.isa, layout, 0).width;
        let panel_bytes = layout.row_bytes(inputs) * width;
        let mut panels = arena.allocate(outputs.div_ceil(width) * panel_bytes)?;
        cpu.pool.for_each_chunk(&mut panels, panel_bytes, |index, panel| {
            for output in index * width..outputs.min((index + 1) * width) {
                write_row(output, slot_of(cpu.isa, layout, output), panel);
            }
        });
        Ok(Self {
            isa: cpu.isa,
            layout,
            outputs,
            inputs,
            width,
            panel_bytes,
            panels,
            balance: None,
        })
    }

    /// The weights of one output, as products see them.
    pub fn read_row(&self, output: usize, weights: &mut [f32]) {
        assert!(output < self.outputs && weights.len() == self.inputs);
        let slot = slot_of(self.isa, self.layout, output);
        let panel = self.panel(output / self.width);
        match self.layout {
            Layout::Float(float) => {
                for (input, weight) in weights.iter_mut().enumerate() {
                    *weight = float.read(panel, input * slot.width + slot.lane);
                }
            }
            Layout::Codes(coding) => {
                let row = slot.read(coding.format, self.inputs, panel);
                let mut padded = vec![0.0; row.codes.len()];
                row.to_floats(&mut padded);
                if coding.is_rotated() {
                    unrotate(self.isa, &mut padded);
                }
                weights.copy_from_slice(&padded[..self.inputs]);
                self.balance.iter().for_each(|balance| balance.multiply(weights));
            }
        }
    }
}

fn quantize_row(isa: Isa, coding: Coding, weights: &[f32]) -> CodedRow {
    let (mut row, bounds) = (
        CodedRow::new(coding.format, weights.len()),
        Bounds::of_weights(coding.format.bits, coding.run),
    );
    dispatch!(isa, |simd| {
        for (index, group) in weights.chunks(ROTATED_GROUP).enumerate() {
            (row.codes.as_chunks_mut().0[index], row.factors[index][0]) =
                quantize_weights::<_, ROTATED_GROUP>(simd, group, coding.format.bits, bounds);
        }
    });
    row
}

/// For whole groups. The rotation is its own inverse, but for a factor.
pub(super) fn unrotate(isa: Isa, weights: &mut [f32]) {
    dispatch!(isa, |simd| {
        rotate::<_, ROTATED_GROUP>(simd, weights);
        weights.iter_mut().for_each(|weight| *weight /= ROTATED_GROUP as f32);
    })
}

fn slot_of(isa: Isa, layout: Layout, output: usize) -> Slot {
    fn shape_of<S: Simd>(_simd: S) -> (usize, bool) {
        (S::WIDTH, S::PAIRS_ROWS)
    }
    let (width, is_paired) = dispatch!(isa, |simd| shape_of(simd));
    let code_bias = if let Layout::Codes(coding) = layout { coding.bias as u8 } else { 0 };
    Slot { lane: output % width, width, code_bias, is_paired }
}
