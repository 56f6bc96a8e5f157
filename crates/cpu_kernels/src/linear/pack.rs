//! Moving rows of weights into panels, and back out for embedding look-ups.

use std::io;

use super::quantize::{hadamard, load_group, quantize_weights};
use super::{CodeFormat, FloatType, Layout, Matrix};
use crate::isa::dispatch;
use crate::simd::{Simd, store_clipped};
use crate::{Arena, Cpu, Isa};

/// Rotation evens out a group, so ours can be twice as long as GGUF's, with half the scaling work.
const ROTATED_GROUP: usize = 64;

/// How float weights are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Float(FloatType),
    /// 8.25 bits per weight.
    Q8,
    /// 4.25 bits per weight.
    Q4,
}

impl Precision {
    fn layout(self) -> Layout {
        let bits = match self {
            Self::Float(float) => return Layout::Float(float),
            Self::Q8 => 8,
            Self::Q4 => 4,
        };
        let format =
            CodeFormat { bits, group: ROTATED_GROUP, wide_scales: false, has_offsets: false };
        Layout::Codes { format, rotated: true }
    }

    /// The packed size of one output's weights.
    pub fn row_bytes(self, inputs: usize) -> usize {
        self.layout().row_bytes(inputs)
    }
}

/// One output's weights in a [`CodeFormat`], before packing.
pub struct CodedRow {
    pub codes: Vec<i8>,
    pub scales: Vec<f32>,
    pub offsets: Vec<f32>,
}

impl CodedRow {
    /// Zeros, for `inputs` weights rounded up to whole groups.
    pub fn new(format: CodeFormat, inputs: usize) -> Self {
        let groups = inputs.div_ceil(format.group);
        let codes = vec![0; groups * format.group];
        Self { codes, scales: vec![0.0; groups], offsets: vec![0.0; groups] }
    }

    /// Writes the weights that the codes stand for.
    pub fn to_floats(&self, weights: &mut [f32]) {
        let group = self.codes.len() / self.scales.len();
        for (index, (weights, codes)) in
            weights.chunks_mut(group).zip(self.codes.chunks(group)).enumerate()
        {
            let (scale, offset) = (self.scales[index], self.offsets[index]);
            weights
                .iter_mut()
                .zip(codes)
                .for_each(|(weight, &code)| *weight = scale * f32::from(code) + offset);
        }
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
        let layout = precision.layout();
        Self::pack(cpu, arena, layout, (outputs, inputs), |output, slot, panel| {
            let mut weights = vec![0.0; inputs];
            read_row(output, &mut weights);
            match layout {
                Layout::Float(float) => {
                    for (input, &weight) in weights.iter().enumerate() {
                        float.write(panel, input * slot.width + slot.lane, weight);
                    }
                }
                Layout::Codes { format, .. } => {
                    slot.write(format, &quantize_row(cpu.isa, format, &weights), panel);
                }
            }
        })
    }

    /// Packs rows that are already quantised, exactly as `read_row(output, row)` supplies them.
    pub fn from_codes(
        cpu: &Cpu,
        arena: &mut Arena,
        format: CodeFormat,
        (outputs, inputs): (usize, usize),
        read_row: impl Fn(usize, &mut CodedRow) + Sync,
    ) -> io::Result<Self> {
        assert!(matches!((format.bits, format.group), (4 | 8, 32 | 64) | (8, 16)));
        let layout = Layout::Codes { format, rotated: false };
        Self::pack(cpu, arena, layout, (outputs, inputs), |output, slot, panel| {
            let mut row = CodedRow::new(format, inputs);
            read_row(output, &mut row);
            slot.write(format, &row, panel);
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
        let width = Slot::of(cpu.isa, layout, 0).width;
        let panel_bytes = layout.row_bytes(inputs) * width;
        let mut panels = arena.allocate(outputs.div_ceil(width) * panel_bytes)?;
        cpu.pool.for_each_chunk(&mut panels, panel_bytes, |index, panel| {
            for output in index * width..outputs.min((index + 1) * width) {
                write_row(output, Slot::of(cpu.isa, layout, output), panel);
            }
        });
        Ok(Self { isa: cpu.isa, layout, outputs, inputs, width, panels })
    }

    /// The weights of one output, as products see them.
    pub fn read_row(&self, output: usize, weights: &mut [f32]) {
        assert!(output < self.outputs && weights.len() == self.inputs);
        let slot = Slot::of(self.isa, self.layout, output);
        let panel = self.panel(output / self.width);
        match self.layout {
            Layout::Float(float) => {
                for (input, weight) in weights.iter_mut().enumerate() {
                    *weight = float.read(panel, input * slot.width + slot.lane);
                }
            }
            Layout::Codes { format, rotated } => {
                let row = slot.read(format, self.inputs, panel);
                let mut padded = vec![0.0; row.codes.len()];
                row.to_floats(&mut padded);
                if rotated {
                    dispatch!(self.isa, |simd| unrotate::<_, ROTATED_GROUP>(simd, &mut padded));
                }
                weights.copy_from_slice(&padded[..self.inputs]);
            }
        }
    }
}

fn quantize_row(isa: Isa, format: CodeFormat, weights: &[f32]) -> CodedRow {
    let mut row = CodedRow::new(format, weights.len());
    dispatch!(isa, |simd| {
        for (index, group) in weights.chunks(ROTATED_GROUP).enumerate() {
            (row.codes.as_chunks_mut().0[index], row.scales[index]) =
                quantize_weights::<_, ROTATED_GROUP>(simd, group, format.bits);
        }
    });
    row
}

#[inline(always)]
fn unrotate<S: Simd, const GROUP: usize>(simd: S, weights: &mut [f32]) {
    for chunk in weights.chunks_mut(GROUP) {
        let mut group = load_group::<S, GROUP>(simd, chunk);
        hadamard::<S, GROUP>(simd, &mut group);
        for (vector, out) in chunk.chunks_mut(S::LANES).enumerate() {
            store_clipped(simd, group[vector], out);
        }
        chunk.iter_mut().for_each(|weight| *weight /= GROUP as f32);
    }
}

/// One output's place in its panel.
#[derive(Clone, Copy)]
struct Slot {
    lane: usize,
    width: usize,
    code_bias: u8,
}

impl Slot {
    fn of(isa: Isa, layout: Layout, output: usize) -> Self {
        fn on<S: Simd>(simd: S, layout: Layout, output: usize) -> Slot {
            let code_bias = match layout {
                Layout::Float(_) => 0,
                Layout::Codes { format, .. } => format.bias(simd) as u8,
            };
            Slot { lane: output % S::WIDTH, width: S::WIDTH, code_bias }
        }
        dispatch!(isa, |simd| on(simd, layout, output))
    }

    /// Its first word in a group, the distance between its words, and its shift within a byte.
    fn words(self, format: CodeFormat) -> (usize, usize, usize) {
        let stride = self.width * format.bits / 8;
        (self.lane % stride, stride, self.lane / stride * 4)
    }

    /// The panel must start as zeros, since two outputs may share a byte.
    fn write(self, format: CodeFormat, row: &CodedRow, panel: &mut [u8]) {
        let (first, stride, shift) = self.words(format);
        let biased: Vec<u8> = row
            .codes
            .iter()
            .map(|&code| (code as u8).wrapping_add(self.code_bias) << shift)
            .collect();
        let blocks = panel.chunks_exact_mut(format.group_bytes() * self.width);
        for (index, (block, codes)) in blocks.zip(biased.chunks(format.group)).enumerate() {
            let (header, words) = block.split_at_mut(format.header_bytes() * self.width);
            format.scale_type().write(header, self.lane, row.scales[index]);
            if format.has_offsets {
                format.scale_type().write(header, self.width + self.lane, row.offsets[index]);
            }
            let words: &mut [u32] = bytemuck::cast_slice_mut(words);
            for (word, &four) in codes.as_chunks().0.iter().enumerate() {
                words[first + word * stride] |= u32::from_ne_bytes(four);
            }
        }
    }

    fn read(self, format: CodeFormat, inputs: usize, panel: &[u8]) -> CodedRow {
        let ((first, stride, shift), mask) = (self.words(format), u8::MAX >> (8 - format.bits));
        let mut row = CodedRow::new(format, inputs);
        let blocks = panel.chunks_exact(format.group_bytes() * self.width);
        for (index, (block, codes)) in blocks.zip(row.codes.chunks_mut(format.group)).enumerate() {
            let (header, words) = block.split_at(format.header_bytes() * self.width);
            row.scales[index] = format.scale_type().read(header, self.lane);
            if format.has_offsets {
                row.offsets[index] = format.scale_type().read(header, self.width + self.lane);
            }
            let words = words.as_chunks::<4>().0[first..].iter().step_by(stride);
            for (word, four) in words.zip(codes.as_chunks_mut().0) {
                *four = word.map(|byte| (byte >> shift & mask).wrapping_sub(self.code_bias) as i8);
            }
        }
        row
    }
}
