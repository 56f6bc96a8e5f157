//! A matrix product, cut into tiles and shared among threads.

use std::ops::Range;

use half::{bf16, f16};

use super::float_tile::{Stored, float_tile};
use super::inputs::CodedInputs;
use super::int_tile::int_tile;
use super::{CodeFormat, FloatType, Layout, Matrix};
use crate::Pool;
use crate::isa::dispatch;
use crate::memory::{Scatter, filled_vec};
use crate::simd::ops::*;
use crate::simd::{Simd, load_or};
use crate::tile::{EvenSplit, FLOAT_ROWS, Tile, with_const, with_rows};

/// Rows meet the panels in blocks of about this size, so that they stay in a core's L2 cache.
const BLOCK_BYTES: usize = 256 << 10;

impl Matrix {
    /// `input × selfᵀ + bias + residual`, with one row of `input` and `residual` per token.
    pub fn multiply(
        &self,
        pool: &Pool,
        input: &[f32],
        bias: Option<&[f32]>,
        residual: Option<&[f32]>,
    ) -> Vec<f32> {
        let rows = input.len() / self.inputs;
        assert_eq!(input.len(), rows * self.inputs);
        assert!(bias.is_none_or(|bias| bias.len() == self.outputs));
        assert!(residual.is_none_or(|residual| residual.len() == rows * self.outputs));
        let fill = |out: &Scatter<f32>| {
            let product = Product { matrix: self, pool, input, rows, bias, residual, out };
            match self.layout {
                Layout::Float(FloatType::F32) => product.of_floats::<f32>(),
                Layout::Float(FloatType::F16) => product.of_floats::<f16>(),
                Layout::Float(FloatType::Bf16) => product.of_floats::<bf16>(),
                Layout::Codes { format, rotated } if format.bits == 4 => {
                    with_const!(
                        GROUP = format.group,
                        [32, 64],
                        product.of_codes::<4, GROUP>(format, rotated)
                    )
                }
                Layout::Codes { format, rotated } => {
                    with_const!(GROUP = format.group, [16, 32, 64], {
                        product.of_codes::<8, GROUP>(format, rotated)
                    })
                }
            }
        };
        // SAFETY: `for_each_tile` covers every row and panel, and each tile stores all of itself.
        unsafe { filled_vec(rows * self.outputs, fill) }
    }
}

struct Product<'a> {
    matrix: &'a Matrix,
    pool: &'a Pool,
    input: &'a [f32],
    rows: usize,
    bias: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    out: &'a Scatter<'a, f32>,
}

/// Some rows times one panel.
struct TileJob<'a> {
    rows: Range<usize>,
    first_output: usize,
    panel: &'a [u8],
    /// This tile's share of the next panel, to prefetch: its address and length.
    upcoming: (*const u8, usize),
}

impl Product<'_> {
    fn of_floats<T: Stored>(&self) {
        let depth = self.matrix.inputs;
        let tiles = EvenSplit::new(self.rows, FLOAT_ROWS);
        self.for_each_tile(tiles, FLOAT_ROWS * depth * 4, |job| {
            let inputs = &self.input[job.rows.start * depth..job.rows.end * depth];
            let panel = bytemuck::cast_slice::<u8, T>(job.panel);
            with_rows!(ROWS = job.rows.len(), {
                dispatch!(self.matrix.isa, |simd| {
                    self.store(simd, job, float_tile::<_, T, ROWS>(simd, panel, inputs))
                })
            })
        });
    }

    fn of_codes<const BITS: usize, const GROUP: usize>(&self, format: CodeFormat, rotated: bool) {
        fn int_rows<S: Simd>(_simd: S) -> usize {
            S::INT_ROWS
        }
        let Matrix { isa, inputs: depth, .. } = *self.matrix;
        let height = dispatch!(isa, |simd| int_rows(simd));
        let tiles = EvenSplit::new(self.rows, height);
        let inputs = CodedInputs::<GROUP>::new(
            (isa, self.pool),
            (format, rotated),
            (self.input, depth),
            tiles,
        );
        self.for_each_tile(tiles, height * depth, |job| {
            with_rows!(ROWS = job.rows.len(), {
                let inputs = inputs.tile::<ROWS>(&job.rows);
                dispatch!(isa, |simd| {
                    let (panel, upcoming) = (job.panel, job.upcoming);
                    let tile =
                        int_tile::<_, BITS, GROUP, ROWS>(simd, format, panel, inputs, upcoming);
                    self.store(simd, job, tile)
                })
            })
        });
    }

    /// Threads claim one panel for one block of rows at a time. The panel comes from memory for
    /// the block's first tile and from the cache for the rest.
    fn for_each_tile(&self, tiles: EvenSplit, tile_bytes: usize, run: impl Fn(&TileJob) + Sync) {
        let panels = self.matrix.outputs.div_ceil(self.matrix.width);
        let blocks = EvenSplit::new(tiles.parts, BLOCK_BYTES.div_ceil(tile_bytes));
        self.pool.for_each(blocks.parts * panels, |item| {
            let (block, index) = (blocks.range(item / panels), item % panels);
            let panel = self.matrix.panel(index);
            let share = panel.len().div_ceil(block.len());
            for (turn, tile) in block.enumerate() {
                run(&TileJob {
                    rows: tiles.range(tile),
                    first_output: index * self.matrix.width,
                    panel,
                    upcoming: (panel.as_ptr_range().end.wrapping_add(turn * share), share),
                });
            }
        });
    }

    #[inline(always)]
    fn store<S: Simd, const ROWS: usize>(&self, simd: S, job: &TileJob, mut tile: Tile<S, ROWS>) {
        let (f, outputs) = (simd.f32(), self.matrix.outputs);
        let len = S::WIDTH.min(outputs - job.first_output);
        let first = job.rows.start * outputs + job.first_output;
        for (addend, start, stride) in
            [(self.bias, job.first_output, 0), (self.residual, first, outputs)]
        {
            let Some(addend) = addend else { continue };
            for row in 0..ROWS {
                let values = &addend[start + row * stride..];
                tile[row][0] = f.add(tile[row][0], load_or(simd, values, 0.0));
                tile[row][1] =
                    f.add(tile[row][1], load_or(simd, &values[S::LANES.min(len)..], 0.0));
            }
        }
        let out = self.out.at(first, (ROWS - 1) * outputs + len);
        for row in 0..ROWS {
            // SAFETY: `len` outputs in each of its rows belong to this tile alone.
            unsafe {
                let out = out.add(row * outputs);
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
