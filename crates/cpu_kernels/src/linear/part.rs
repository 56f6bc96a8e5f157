//! A matrix product, cut into tiles and shared among threads.

use std::ops::Range;

use half::{bf16, f16};

use super::float_tile::{Stored, float_tile};
use super::inputs::{CodedInputs, Inputs};
use super::int_tile::int_tile;
use super::layout::{Coding, run_of};
use super::tiling::{BLOCK_BYTES, Run, Tiling};
use super::unpack::with_bytes;
use super::{CodeFormat, FloatType, Layout, Matrix};
use crate::Pool;
use crate::isa::dispatch;
use crate::memory::{Scatter, filled_vec};
use crate::simd::ops::*;
use crate::simd::{Simd, load_or};
use crate::tile::{FLOAT_ROWS, Tile, with_rows};

/// From this many tiles on, it is quicker to unpack a panel once for all of them.
const UNPACKED_FROM_TILES: usize = 3;

/// The outputs of all `stacks`, plus a bias and a residual. Each of the `runs` takes one matrix
/// from each stack.
pub(super) fn side_by_side<'a>(
    pool: &Pool,
    inputs: Inputs,
    stacks: impl Iterator<Item = &'a [Matrix]> + Clone,
    runs: &[Run],
    [bias, residual]: [Option<&[f32]>; 2],
) -> Vec<f32> {
    let rows = runs.last().map_or(0, |run| run.rows.end);
    let row_len: usize = stacks.clone().map(|stack| stack[0].outputs).sum();
    assert_eq!(inputs.rows(), rows);
    assert!(bias.is_none_or(|bias| bias.len() == row_len));
    assert!(residual.is_none_or(|residual| residual.len() == rows * row_len));
    let fill = |out: &Scatter<f32>| {
        let mut first_column = 0;
        for stack in stacks {
            let first = &stack[0];
            for matrix in runs.iter().map(|run| &stack[run.matrix]) {
                // Each instruction set packs its codes in its own way.
                assert!(matrix.isa == inputs.isa, "mixed instruction sets");
                assert!(matrix.inputs == inputs.width && matrix.outputs == first.outputs);
                assert!(matrix.layout == first.layout, "mixed formats in a stack");
            }
            Part { stack, runs, bias, residual, pool, inputs, out, row_len, first_column }
                .compute();
            first_column += first.outputs;
        }
    };
    // SAFETY: the parts cover every column, `for_each_panel` covers every row and panel of a part,
    // and each tile stores all of itself.
    unsafe { filled_vec(rows * row_len, fill) }
}

/// The columns of a product that one stack of matrices gives.
struct Part<'a> {
    stack: &'a [Matrix],
    runs: &'a [Run],
    bias: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    pool: &'a Pool,
    inputs: Inputs<'a>,
    out: &'a Scatter<'a, f32>,
    row_len: usize,
    first_column: usize,
}

/// A block of rows times one panel.
#[derive(Clone, Copy)]
struct PanelJob<'a> {
    /// The rows of each tile.
    tiles: &'a [Range<usize>],
    first_output: usize,
    panel: &'a [u8],
    /// The next panel, to prefetch: its address and length.
    upcoming: (*const u8, usize),
}

impl Part<'_> {
    fn compute(&self) {
        match self.stack[0].layout {
            Layout::Float(FloatType::F32) => self.of_floats::<f32>(),
            Layout::Float(FloatType::F16) => self.of_floats::<f16>(),
            Layout::Float(FloatType::Bf16) => self.of_floats::<bf16>(),
            Layout::Codes(coding @ Coding { format, .. }) => {
                macro_rules! kernels {
                    ($(($bits:literal, $levels:literal, $group:literal)),+) => {
                        match (format.bits, format.levels.is_some(), format.group, coding.run) {
                            $(($bits, $levels, $group, 0) => {
                                self.of_codes::<$bits, $levels, $group, 0>(coding)
                            }
                            ($bits, $levels, $group, _) => {
                                const RUN: usize = run_of($bits, $levels, $group);
                                self.of_codes::<$bits, $levels, $group, RUN>(coding)
                            })+
                            _ => unreachable!("no kernel for {format:?}"),
                        }
                    };
                }
                kernels!(
                    (4, false, 16),
                    (4, false, 32),
                    (4, false, 64),
                    (4, true, 32),
                    (5, false, 32),
                    (5, false, 64),
                    (6, false, 16),
                    (8, false, 32),
                    (8, false, 64)
                )
            }
        }
    }

    fn of_floats<T: Stored>(&self) {
        let (depth, inputs) = (self.inputs.width, self.inputs.to_floats(self.pool));
        self.for_each_panel(&self.tiling(FLOAT_ROWS, depth * 4), |job| {
            let panel = bytemuck::cast_slice::<u8, T>(job.panel);
            for rows in job.tiles {
                let inputs = &inputs[rows.start * depth..rows.end * depth];
                with_rows!(ROWS = rows.len(), {
                    dispatch!(self.inputs.isa, |simd| {
                        let tile = float_tile::<_, T, ROWS>(simd, panel, inputs);
                        self.store(simd, (rows.start, job.first_output), tile)
                    })
                })
            }
        });
    }

    fn of_codes<const BITS: usize, const LEVELS: bool, const GROUP: usize, const RUN: usize>(
        &self,
        coding: Coding,
    ) {
        fn int_rows<S: Simd>(_simd: S) -> usize {
            S::INT_ROWS
        }
        let (isa, format) = (self.inputs.isa, coding.format);
        let height = dispatch!(isa, |simd| int_rows(simd));
        let tiling = self.tiling(height, self.inputs.width);
        let upcoming = |row| self.first_weights(&tiling, row);
        let inputs = &CodedInputs::new::<BITS, LEVELS, RUN>(
            self.pool,
            self.inputs,
            (self.stack, coding),
            &tiling,
            upcoming,
        );
        self.for_each_panel(&tiling, |job| {
            // Nibbles alone are unpacked in registers for less than a copy costs.
            if const { BITS != 5 && BITS != 6 } || job.tiles.len() < UNPACKED_FROM_TILES {
                return self.multiply_panel::<BITS, LEVELS, GROUP, RUN>(coding, inputs, job);
            }
            with_bytes::<BITS, LEVELS, GROUP>(isa, coding, job.panel, |panel| {
                let format = CodeFormat { bits: 8, levels: None, ..format };
                let (coding, job) = (Coding { format, ..coding }, PanelJob { panel, ..job });
                self.multiply_panel::<8, false, GROUP, RUN>(coding, inputs, job)
            })
        });
    }

    /// Each tile prefetches its share of the next panel.
    fn multiply_panel<
        const BITS: usize,
        const LEVELS: bool,
        const GROUP: usize,
        const RUN: usize,
    >(
        &self,
        coding: Coding,
        inputs: &CodedInputs<GROUP>,
        job: PanelJob,
    ) {
        let (next, share) = (job.upcoming.0, job.upcoming.1.div_ceil(job.tiles.len()));
        for (turn, rows) in job.tiles.iter().enumerate() {
            let upcoming = (next.wrapping_add(turn * share), share);
            with_rows!(ROWS = rows.len(), {
                let inputs = inputs.tile::<ROWS>(rows);
                dispatch!(self.inputs.isa, |simd| {
                    self.prefetch_outputs(simd, rows, job.first_output);
                    let tile = int_tile::<_, BITS, LEVELS, GROUP, RUN, ROWS>(
                        simd, coding, job.panel, inputs, upcoming,
                    );
                    self.store(simd, (rows.start, job.first_output), tile)
                })
            })
        }
    }

    fn tiling(&self, height: usize, row_bytes: usize) -> Tiling {
        // Where panels are scarce, threads share them by rows.
        let blocks = (2 * self.pool.threads()).div_ceil(self.panels() * self.runs.len().max(1));
        Tiling::new(self.runs, height, row_bytes, blocks)
    }

    fn panels(&self) -> usize {
        self.stack[0].outputs.div_ceil(self.stack[0].width)
    }

    /// The panel of a work item. Items go through each block's panels in turn.
    fn panel_of(&self, tiling: &Tiling, item: usize) -> Option<&[u8]> {
        let block = tiling.blocks.get(item / self.panels())?;
        Some(self.stack[block.matrix].panel(item % self.panels()))
    }

    /// A part of the weights that the thread with this input row will start on. Memory is idle
    /// while inputs are rounded, and otherwise each thread's first panel would find a cold cache.
    fn first_weights(&self, tiling: &Tiling, row: usize) -> (*const u8, usize) {
        let rows = self.pool.shares(tiling.rows());
        let items = self.pool.shares(tiling.blocks.len() * self.panels());
        let thread = rows.part_of(row);
        let (own_rows, first) = (rows.range(thread), items.range(thread % items.parts).start);
        let panel = self.panel_of(tiling, first).expect("a share's start");
        // About what memory delivers in the time that a row takes.
        let len = (3 * self.inputs.width).min(BLOCK_BYTES / own_rows.len());
        (panel.as_ptr().wrapping_add((row - own_rows.start) * len), len)
    }

    /// Threads claim one panel for one block of rows at a time. The panel comes from memory for
    /// the block's first tile and from the cache for the rest.
    fn for_each_panel(&self, tiling: &Tiling, run: impl Fn(PanelJob) + Sync) {
        let panels = self.panels();
        self.pool.for_each(tiling.blocks.len() * panels, |item| {
            let (block, index) = (&tiling.blocks[item / panels], item % panels);
            let matrix = &self.stack[block.matrix];
            let panel = matrix.panel(index);
            // Past the last panel lies, most often, the matrix of the next product.
            let next =
                self.panel_of(tiling, item + 1).map_or(panel.as_ptr_range().end, <[u8]>::as_ptr);
            run(PanelJob {
                tiles: &tiling.tiles[block.tiles.clone()],
                first_output: index * matrix.width,
                panel,
                upcoming: (next, panel.len()),
            });
        });
    }

    /// A tile's rows lie far apart, where the CPU does not foresee them.
    #[inline(always)]
    fn prefetch_outputs<S: Simd>(&self, simd: S, rows: &Range<usize>, first_output: usize) {
        for row in rows.clone() {
            let at = row * self.row_len + self.first_column + first_output;
            simd.prefetch(self.out.at(at, 0).cast());
            if let Some(residual) = self.residual {
                simd.prefetch(residual.as_ptr().wrapping_add(at).cast());
            }
        }
    }

    #[inline(always)]
    fn store<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        (first_row, first_output): (usize, usize),
        mut tile: Tile<S, ROWS>,
    ) {
        let (f, row_len) = (simd.f32(), self.row_len);
        let len = S::WIDTH.min(self.stack[0].outputs - first_output);
        let column = self.first_column + first_output;
        let first = first_row * row_len + column;
        for (addend, start, stride) in [(self.bias, column, 0), (self.residual, first, row_len)] {
            let Some(addend) = addend else { continue };
            for row in 0..ROWS {
                let values = &addend[start + row * stride..];
                tile[row][0] = f.add(tile[row][0], load_or(simd, values, 0.0));
                tile[row][1] =
                    f.add(tile[row][1], load_or(simd, &values[S::LANES.min(len)..], 0.0));
            }
        }
        let out = self.out.at(first, (ROWS - 1) * row_len + len);
        for row in 0..ROWS {
            // SAFETY: `len` outputs in each of its rows belong to this tile alone.
            unsafe {
                let out = out.add(row * row_len);
                if len == S::WIDTH {
                    f.store_ptr(tile[row][0], out);
                    f.store_ptr(tile[row][1], out.add(S::LANES));
                } else {
                    f.store_ptr_mask(tile[row][0], out, f.first_n_mask(len.min(S::LANES)));
                    let rest = f.first_n_mask(len.saturating_sub(S::LANES));
                    f.store_ptr_mask(tile[row][1], out.wrapping_add(S::LANES), rest);
                }
            }
        }
    }
}
