//! 8-bit weights that lie row by row, for when only a few rows are wanted.

use std::io;

use super::Balance;
use super::layout::ROTATED_GROUP;
use super::pack::unrotate;
use crate::isa::dispatch;
use crate::memory::Buffer;
use crate::narrow::Bounds;
use crate::quantize::quantize_weights;
use crate::simd::Simd;
use crate::simd::ops::*;
use crate::{Arena, Cpu, Isa};

/// Balanced and rotated as a [`Matrix`](super::Matrix) is. There, one row is spread over its panel.
pub struct Table {
    isa: Isa,
    inputs: usize,
    balance: Balance,
    groups: Buffer,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Group {
    codes: [i8; ROTATED_GROUP],
    scale: f32,
}

impl Table {
    /// Rounds the rows that `read_row(output, weights)` supplies.
    pub fn from_floats(
        cpu: &Cpu,
        arena: &mut Arena,
        (outputs, inputs): (usize, usize),
        read_row: impl Fn(usize, &mut [f32]) + Sync,
    ) -> io::Result<Self> {
        let balance = Balance::of(&cpu.pool, (outputs, inputs), &read_row);
        let row_len = inputs.div_ceil(ROTATED_GROUP);
        let mut groups = arena.allocate(outputs * row_len * size_of::<Group>())?;
        cpu.pool.for_each_chunk(bytemuck::cast_slice_mut(&mut groups), row_len, |output, row| {
            let mut weights = vec![0.0; inputs];
            read_row(output, &mut weights);
            balance.divide(&mut weights);
            dispatch!(cpu.isa, |simd| {
                for (group, weights) in row.iter_mut().zip(weights.chunks(ROTATED_GROUP)) {
                    let (codes, scale) = quantize_weights(simd, weights, 8, Bounds::default());
                    *group = Group { codes, scale };
                }
            })
        });
        Ok(Self { isa: cpu.isa, inputs, balance, groups })
    }

    pub fn read_row(&self, output: usize, weights: &mut [f32]) {
        let scaled = |group: &Group| group.codes.map(|code| f32::from(code) * group.scale);
        let mut padded: Vec<f32> = self.row(output).iter().flat_map(scaled).collect();
        unrotate(self.isa, &mut padded);
        weights.copy_from_slice(&padded[..self.inputs]);
        self.balance.multiply(weights);
    }

    /// The products of `input`, which is not rounded, with the rows of `outputs`.
    pub fn products(&self, input: &[f32], outputs: &[u32]) -> Vec<f32> {
        /// Rows lie anywhere, so each is asked for this many before its turn.
        const AHEAD: usize = 2;
        assert_eq!(input.len(), self.inputs);
        let (mut input, mut products) = (input.to_vec(), Vec::with_capacity(outputs.len()));
        self.balance.multiply(&mut input);
        input.resize(self.inputs.next_multiple_of(ROTATED_GROUP), 0.0);
        unrotate(self.isa, &mut input);
        dispatch!(self.isa, |simd| {
            for (at, &output) in outputs.iter().enumerate() {
                let upcoming = self.row(*outputs.get(at + AHEAD).unwrap_or(&output) as usize);
                products.push(dot(simd, self.row(output as usize), &input, upcoming));
            }
        });
        products
    }

    #[inline(always)]
    fn row(&self, output: usize) -> &[Group] {
        let len = self.inputs.div_ceil(ROTATED_GROUP);
        &bytemuck::cast_slice(&self.groups)[output * len..][..len]
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, row: &[Group], input: &[f32], upcoming: &[Group]) -> f32 {
    let (f, mut total) = (simd.f32(), simd.f32().zero());
    for ((group, input), next) in row.iter().zip(input.as_chunks::<ROTATED_GROUP>().0).zip(upcoming)
    {
        simd.prefetch(next.codes.as_ptr().cast());
        let (weights, mut sums) = (group.codes.map(f32::from), f.zero());
        for at in (0..ROTATED_GROUP).step_by(S::LANES) {
            sums = f.mul_add(f.load(&weights[at..]), f.load(&input[at..]), sums);
        }
        total = f.mul_add(sums, f.splat(group.scale), total);
    }
    f.sum(total)
}
