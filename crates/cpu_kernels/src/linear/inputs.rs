//! The inputs of a product. For an integer one, each row is rounded to 8 bits, group by group.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use super::Matrix;
use super::layout::{Coding, ROTATED_GROUP};
use super::tiling::Tiling;
use crate::isa::dispatch;
use crate::memory::{Scatter, filled_vec};
use crate::narrow::{self, Bounds};
use crate::quantize::{byte_scale, factor_for, rotate, to_codes};
use crate::simd::Simd;
use crate::tile::{Line, Prefetcher};
use crate::{Isa, Pool, RowOp};

thread_local! {
    static ROW: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// The rows that a product reads: those of `values`, each after `op`.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    pub isa: Isa,
    values: &'a [f32],
    op: Option<RowOp<'a>>,
    /// The length of a row after `op`.
    pub width: usize,
    /// For each of the product's rows, that of `values`. By default, its own.
    pub sources: Option<&'a [usize]>,
}

impl<'a> Inputs<'a> {
    pub fn new(matrix: &Matrix, values: &'a [f32], op: Option<RowOp<'a>>) -> Self {
        let inputs = Self { isa: matrix.isa, values, op, width: matrix.inputs, sources: None };
        assert!(values.len().is_multiple_of(inputs.row_len()));
        inputs
    }

    /// The number of the product's rows.
    pub fn rows(self) -> usize {
        self.sources.map_or(self.values.len() / self.row_len(), <[usize]>::len)
    }

    fn row_len(self) -> usize {
        self.op.map_or(self.width, |op| op.input_len(self.width))
    }

    pub fn to_floats(self, pool: &Pool) -> Cow<'a, [f32]> {
        let rows: Cow<[f32]> = match self.op {
            Some(op) => op.apply(self.isa, pool, self.values, self.width).into(),
            None => self.values.into(),
        };
        let Some(sources) = self.sources else { return rows };
        let copies: Vec<_> =
            sources.iter().map(|row| &rows[row * self.width..][..self.width]).collect();
        copies.concat().into()
    }

    /// Lends one row, filled up with zeros to `len`, and room for as much again. They never leave
    /// this core's nearest cache.
    fn with_row(self, row: usize, len: usize, change: impl FnOnce(&mut [f32], &mut [f32])) {
        let source = self.sources.map_or(row, |sources| sources[row]);
        let values = &self.values[source * self.row_len()..][..self.row_len()];
        ROW.with_borrow_mut(|scratch| {
            let (row, spare) = Line::floats(scratch, 2 * len).split_at_mut(len);
            match self.op {
                Some(op) => op.apply_to_row(self.isa, values, &mut row[..self.width]),
                None => row[..self.width].copy_from_slice(values),
            }
            row[self.width..].fill(0.0);
            change(row, spare)
        })
    }
}

/// One group of one input row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct InputGroup<const GROUP: usize> {
    pub codes: [i8; GROUP],
    /// What the integer sums start at, to cancel the bias that the weights' codes are stored with.
    ///
    /// Rotated codes in 16-bit sums have one for each run. Otherwise the first is that of the 32-bit
    /// sum, and the second the same for a byte of two 4-bit codes, whose bias is 16 + 1 times as large.
    pub starts: [i32; 4],
    pub scale: f32,
    /// The sum of the group's values, which is what a weight offset multiplies.
    pub sum: f32,
}

/// A batch in `[tile][group][row]` order, so that a tile reads its inputs as one stream.
pub(super) struct CodedInputs<const GROUP: usize> {
    groups: Vec<InputGroup<GROUP>>,
    groups_per_row: usize,
}

impl<const GROUP: usize> CodedInputs<GROUP> {
    /// Rounds each row for its matrix of the `stack`, whose `coding` the constants repeat. Meanwhile it
    /// prefetches `upcoming(row)`: an address and a length.
    pub fn new<const BITS: usize, const LEVELS: bool, const RUN: usize>(
        pool: &Pool,
        inputs: Inputs,
        (stack, coding): (&[Matrix], Coding),
        tiling: &Tiling,
        upcoming: impl Fn(usize) -> (*const u8, usize) + Sync,
    ) -> Self {
        assert_eq!(inputs.rows(), tiling.rows());
        let groups_per_row = inputs.width.div_ceil(GROUP);
        let round_row = |row: usize, out: &Scatter<InputGroup<GROUP>>| {
            let (tile, matrix) = tiling.place_of(row);
            let first = tile.start * groups_per_row + row - tile.start;
            let places = out.at(first, (groups_per_row - 1) * tile.len() + 1);
            inputs.with_row(row, groups_per_row * GROUP, |values, scales| {
                dispatch!(inputs.isa, |simd| {
                    let mut prefetcher = Prefetcher::new(upcoming(row), 2 * groups_per_row);
                    if let Some(balance) = &stack[matrix].balance {
                        balance.multiply(values);
                        rotate::<_, GROUP>(simd, values);
                    }
                    // In a pass of their own, so that no group waits for its scale.
                    let (groups, bounds) =
                        (values.as_chunks::<GROUP>().0, Bounds::of_inputs(BITS, LEVELS, RUN));
                    for (group, scale) in groups.iter().zip(&mut *scales) {
                        prefetcher.advance(simd);
                        *scale = byte_scale(simd, group, bounds);
                    }
                    for (index, (group, &scale)) in groups.iter().zip(&*scales).enumerate() {
                        prefetcher.advance(simd);
                        let group = round_group::<_, GROUP, RUN>(simd, group, scale, coding.bias);
                        // SAFETY: each (row, group) pair has a place of its own.
                        unsafe { places.add(index * tile.len()).write(group) };
                    }
                })
            });
        };
        let fill = |out: &Scatter<_>| pool.for_each(tiling.rows(), |row| round_row(row, out));
        // SAFETY: every group of every row is written, and their places cover the vector.
        let groups = unsafe { filled_vec(tiling.rows() * groups_per_row, fill) };
        Self { groups, groups_per_row }
    }

    /// The inputs of one of the tiles that `new` was given.
    #[inline(always)]
    pub fn tile<const ROWS: usize>(&self, rows: &Range<usize>) -> &[[InputGroup<GROUP>; ROWS]] {
        self.groups[rows.start * self.groups_per_row..rows.end * self.groups_per_row].as_chunks().0
    }
}

#[inline(always)]
fn round_group<S: Simd, const GROUP: usize, const RUN: usize>(
    simd: S,
    values: &[f32; GROUP],
    step: f32,
    bias: i32,
) -> InputGroup<GROUP> {
    let (codes, code_sum) = to_codes(simd, values, factor_for(step), true);
    let scale = if GROUP == ROTATED_GROUP { step / GROUP as f32 } else { step };
    if GROUP == ROTATED_GROUP && RUN > 0 {
        let mut starts = [0; 4];
        narrow::write_starts::<S, RUN>(simd, &codes, bias, &mut starts);
        return InputGroup { codes, starts, scale, sum: 0.0 };
    }
    let start = code_sum.wrapping_mul(-bias);
    InputGroup {
        codes,
        starts: [start, start.wrapping_mul(17), 0, 0],
        scale,
        sum: scale * code_sum as f32,
    }
}
