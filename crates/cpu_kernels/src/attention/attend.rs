//! Attention for one block of queries and one KV head: scores, softmax, weighted values.

use std::cell::RefCell;

use half::f16;

use super::plan::Block;
use super::{AttentionPlan, CacheShape, KvCache, PAGE_TOKENS};
use crate::Cpu;
use crate::isa::dispatch;
use crate::logits::exp_in_place;
use crate::memory::{Scatter, filled_vec};
use crate::simd::Simd;
use crate::simd::ops::*;
use crate::tile::{Operands, Stored, add_float_product, with_rows};

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

impl KvCache {
    /// For each token of `plan`, what its query heads gather from the cache, side by side.
    /// `qkv` has a row of `[queries | keys | values]` per token, already stored.
    pub fn attend(
        &self,
        cpu: &Cpu,
        layer: usize,
        plan: &AttentionPlan,
        qkv: &[f32],
        scale: f32,
    ) -> Vec<f32> {
        let shape = self.shape;
        assert!(layer < shape.layers && plan.group * shape.kv_heads == shape.query_heads);
        assert_eq!(qkv.len(), plan.tokens * shape.qkv_len());
        let fill = |out: &Scatter<f32>| {
            cpu.pool.for_each(shape.kv_heads * plan.blocks.len(), |item| {
                let (head, block) = (item / plan.blocks.len(), item % plan.blocks.len());
                let (block, group) = (&plan.blocks[block], plan.group);
                let job = Job { shape, layer, head, block, group, qkv, scale, out };
                SCRATCH.with_borrow_mut(|scratch| {
                    if shape.half_precision {
                        let pages = bytemuck::cast_slice::<u8, f16>(&self.pages);
                        dispatch!(cpu.isa, |simd| job.run(simd, pages, scratch))
                    } else {
                        let pages = bytemuck::cast_slice::<u8, f32>(&self.pages);
                        dispatch!(cpu.isa, |simd| job.run(simd, pages, scratch))
                    }
                })
            })
        };
        // SAFETY: the jobs cover every token and head, and each writes all of its outputs.
        unsafe { filled_vec(plan.tokens * shape.query_heads * shape.head_dim, fill) }
    }
}

struct Job<'a> {
    shape: CacheShape,
    layer: usize,
    head: usize,
    block: &'a Block,
    group: usize,
    qkv: &'a [f32],
    scale: f32,
    out: &'a Scatter<'a, f32>,
}

impl Job<'_> {
    #[inline(always)]
    fn run<S: Simd, T: Stored>(&self, simd: S, pages: &[T], scratch: &mut Vec<f32>) {
        let (head_dim, stride) = (self.shape.head_dim, self.shape.value_stride());
        let count = self.block.tokens.len() * self.group;
        // Sixteen spare floats let every part start on a cache line.
        let len = count * (self.block.columns + stride + head_dim + 1) + 16;
        if scratch.len() < len {
            scratch.resize(len, 0.0);
        }
        let aligned = scratch.as_ptr().align_offset(64);
        let (scores, rest) = scratch[aligned..].split_at_mut(count * self.block.columns);
        let (gathered, rest) = rest.split_at_mut(count * stride);
        let (queries, totals) = rest.split_at_mut(count * head_dim);

        for (index, query) in queries.chunks_mut(head_dim).enumerate() {
            let source = &self.qkv[self.offset_of(index, self.shape.qkv_len())..];
            query.iter_mut().zip(source).for_each(|(query, value)| *query = value * self.scale);
        }
        self.score(simd, pages, queries, scores);
        for (index, row) in scores.chunks_mut(self.block.columns).enumerate() {
            totals[index] = self.soften(simd, index, row);
        }
        gathered.fill(0.0);
        self.gather(simd, pages, scores, gathered);

        for (index, row) in gathered.chunks_mut(stride).enumerate() {
            let factor = totals[index].recip();
            row.iter_mut().for_each(|value| *value *= factor);
            let at = self.offset_of(index, self.shape.query_heads * head_dim);
            // SAFETY: this query's output belongs to this job alone.
            unsafe { self.out.at(at, head_dim).copy_from_nonoverlapping(row.as_ptr(), head_dim) };
        }
    }

    /// Where the block's query number `index` lies in a matrix with a row per token.
    #[inline(always)]
    fn offset_of(&self, index: usize, row_len: usize) -> usize {
        let token = self.block.tokens.start + index / self.group;
        token * row_len + (self.head * self.group + index % self.group) * self.shape.head_dim
    }

    /// The keys and the values that visit number `index` reads.
    #[inline(always)]
    fn entries<'p, T>(&self, pages: &'p [T], index: usize) -> (&'p [T], &'p [T]) {
        let start = self.shape.head_start(self.block.visits[index].page, self.layer, self.head);
        pages[start..][..self.shape.head_len()].split_at(self.shape.keys_len())
    }

    #[inline(always)]
    fn score<S: Simd, T: Stored>(&self, simd: S, pages: &[T], queries: &[f32], scores: &mut [f32]) {
        let (head_dim, columns) = (self.shape.head_dim, self.block.columns);
        for (index, visit) in self.block.visits.iter().enumerate() {
            let keys = self.entries(pages, index).0;
            let upcoming = if index + 1 < self.block.visits.len() {
                self.entries(pages, index + 1).0
            } else {
                self.entries(pages, 0).1
            };
            for tile in &visit.tiles {
                for slot in (0..visit.depth).step_by(S::WIDTH) {
                    let operands = Operands {
                        left: queries[tile.start * head_dim..tile.end * head_dim].as_ptr(),
                        left_stride: head_dim,
                        right: keys[slot..].as_ptr(),
                        right_stride: PAGE_TOKENS,
                        depth: head_dim,
                        upcoming: upcoming[slot..].as_ptr(),
                    };
                    let out = &mut scores[tile.start * columns + visit.column + slot..];
                    // SAFETY: `left` is the tile's queries; a page is whole tiles wide.
                    with_rows!(ROWS = tile.len(), unsafe {
                        product_into::<S, T, ROWS, false>(simd, operands, out, columns)
                    });
                }
            }
        }
    }

    /// Turns one query's scores into unnormalised weights, zero wherever it must not look.
    /// Lanes line up with positions, so the total does not depend on the rest of the block.
    #[inline(always)]
    fn soften<S: Simd>(&self, simd: S, index: usize, scores: &mut [f32]) -> f32 {
        let visible = &self.block.visible[index / self.group];
        let start = visible.start / PAGE_TOKENS * PAGE_TOKENS;
        let end = visible.end.next_multiple_of(PAGE_TOKENS);
        scores[start..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..end].fill(f32::NEG_INFINITY);
        exp_in_place(simd, &mut scores[start..end], 1.0)
    }

    #[inline(always)]
    fn gather<S: Simd, T: Stored>(&self, simd: S, pages: &[T], weights: &[f32], sums: &mut [f32]) {
        let (stride, columns) = (self.shape.value_stride(), self.block.columns);
        for (index, visit) in self.block.visits.iter().enumerate() {
            let values = self.entries(pages, index).1;
            let upcoming = self.entries(pages, (index + 1).min(self.block.visits.len() - 1)).1;
            for tile in &visit.tiles {
                let weights = &weights[tile.start * columns + visit.column..tile.end * columns];
                for dimension in (0..self.shape.head_dim).step_by(S::WIDTH) {
                    let operands = Operands {
                        left: weights.as_ptr(),
                        left_stride: columns,
                        right: values[dimension..].as_ptr(),
                        right_stride: stride,
                        depth: visit.depth,
                        upcoming: upcoming[dimension..].as_ptr(),
                    };
                    let out = &mut sums[tile.start * stride + dimension..];
                    // SAFETY: the page's columns lie within each row of `weights`; values are
                    // padded to whole tiles.
                    with_rows!(ROWS = tile.len(), unsafe {
                        product_into::<S, T, ROWS, true>(simd, operands, out, stride)
                    });
                }
            }
        }
    }
}

/// Writes a tile's product to `out`, or continues the sums there if `ADD`.
///
/// # Safety
/// As for [`add_float_product`].
#[inline(always)]
unsafe fn product_into<S: Simd, T: Stored, const ROWS: usize, const ADD: bool>(
    simd: S,
    operands: Operands<T>,
    out: &mut [f32],
    stride: usize,
) {
    let out = out[..(ROWS - 1) * stride + S::WIDTH].as_mut_ptr();
    let mut tile = [[simd.f32().zero(); 2]; ROWS];
    // SAFETY: the slicing above covers the tile; the operands are the caller's promise.
    unsafe {
        if ADD {
            for row in 0..ROWS {
                tile[row] = f32::load_pair(simd, out.add(row * stride));
            }
        }
        let tile = add_float_product::<S, T, ROWS>(simd, tile, operands);
        for row in 0..ROWS {
            for half in 0..2 {
                simd.f32().store_ptr(tile[row][half], out.add(row * stride + half * S::LANES));
            }
        }
    }
}
