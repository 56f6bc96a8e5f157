//! Attention for one block of queries and one KV head: scores, softmax, weighted values.

use std::cell::RefCell;

use half::f16;
use rten_simd::SimdUnaryOp;
use rten_vecmath::Exp;

use super::plan::Block;
use super::{AttentionPlan, CacheShape, KvCache, PAGE_TOKENS};
use crate::Cpu;
use crate::isa::dispatch;
use crate::memory::{Scatter, filled_vec};
use crate::simd::Simd;
use crate::simd::ops::*;
use crate::tile::{Operands, Stored, add_float_product, with_rows};

/// How many visits ahead pages are prefetched.
const AHEAD: usize = 2;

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
        let count = self.query_count();
        // Sixteen spare floats let the scores start on a cache line.
        let len = count * (self.block.columns + stride + head_dim + 1) + 16;
        if scratch.len() < len {
            scratch.resize(len, 0.0);
        }
        // Scores are `[page][query][token]` and queries `[dimension][query]`, so that a tile
        // finds all of its rows at fixed distances from one pointer.
        let aligned = scratch.as_ptr().align_offset(64);
        let (scores, rest) = scratch[aligned..].split_at_mut(count * self.block.columns);
        let (gathered, rest) = rest.split_at_mut(count * stride);
        let (queries, totals) = rest.split_at_mut(count * head_dim);

        for index in 0..count {
            let query = &self.qkv[self.offset_of(index, self.shape.qkv_len())..][..head_dim];
            for (dimension, value) in query.iter().enumerate() {
                queries[dimension * count + index] = value * self.scale;
            }
        }
        self.score(simd, pages, queries, scores);
        for index in 0..count {
            totals[index] = self.soften(simd, index, scores.as_chunks_mut().0);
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

    #[inline(always)]
    fn query_count(&self) -> usize {
        self.block.tokens.len() * self.group
    }

    /// Where the block's query number `index` lies in a matrix with a row per token.
    #[inline(always)]
    fn offset_of(&self, index: usize, row_len: usize) -> usize {
        let token = self.block.tokens.start + index / self.group;
        token * row_len + (self.head * self.group + index % self.group) * self.shape.head_dim
    }

    /// What the job reads in turn number `turn`: the keys of each visit, then the values of each.
    /// Past the end come the next head's keys, which this thread is likely to want next.
    #[inline(always)]
    fn entries<'p, T>(&self, pages: &'p [T], turn: usize) -> &'p [T] {
        let (visits, shape) = (&self.block.visits, self.shape);
        let (pass, page) = (turn / visits.len(), visits[turn % visits.len()].page);
        let head = (self.head + pass / 2).min(shape.kv_heads - 1);
        let entries = &pages[shape.head_start(page, self.layer, head)..][..shape.head_len()];
        &entries[pass % 2 * shape.keys_len()..]
    }

    #[inline(always)]
    fn score<S: Simd, T: Stored>(&self, simd: S, pages: &[T], queries: &[f32], scores: &mut [f32]) {
        let count = self.query_count();
        for (turn, visit) in self.block.visits.iter().enumerate() {
            let (keys, upcoming) = (self.entries(pages, turn), self.entries(pages, turn + AHEAD));
            for tile in &visit.tiles {
                for slot in (0..visit.depth).step_by(S::WIDTH) {
                    let operands = Operands {
                        left: queries[tile.start..].as_ptr(),
                        left_strides: (1, count),
                        right: keys[slot..].as_ptr(),
                        right_stride: PAGE_TOKENS,
                        depth: self.shape.head_dim,
                        upcoming: upcoming[slot..].as_ptr(),
                    };
                    let out = &mut scores[visit.column * count + tile.start * PAGE_TOKENS + slot..];
                    // SAFETY: the tile's rows are among the queries; a page is whole tiles wide.
                    with_rows!(ROWS = tile.len(), unsafe {
                        product_into::<S, T, ROWS, false>(simd, operands, out, PAGE_TOKENS)
                    });
                }
            }
        }
    }

    /// Turns one query's scores into unnormalised weights, zero wherever it must not look, and
    /// returns their total. Lanes line up with positions, so that does not depend on the block.
    #[inline(always)]
    fn soften<S: Simd>(&self, simd: S, index: usize, scores: &mut [[f32; PAGE_TOKENS]]) -> f32 {
        let (f, count) = (simd.f32(), self.query_count());
        let visible = &self.block.visible[index / self.group];
        let (first, last) = (visible.start, visible.end - 1);
        let scores =
            &mut scores[first / PAGE_TOKENS * count + index..=last / PAGE_TOKENS * count + index];
        scores[0][..first % PAGE_TOKENS].fill(f32::NEG_INFINITY);
        scores[scores.len() - 1][last % PAGE_TOKENS + 1..].fill(f32::NEG_INFINITY);

        let mut max = f.splat(f32::NEG_INFINITY);
        for page in scores.iter().step_by(count) {
            for chunk in page.chunks_exact(S::LANES) {
                max = f.max(max, f.load(chunk));
            }
        }
        let (max, mut totals) = (f.splat(simd.max_lane(max)), f.zero());
        for page in scores.iter_mut().step_by(count) {
            for chunk in page.chunks_exact_mut(S::LANES) {
                let weights = Exp::apply(simd, f.sub(f.load(chunk), max));
                totals = f.add(totals, weights);
                f.store(weights, chunk);
            }
        }
        f.sum(totals)
    }

    #[inline(always)]
    fn gather<S: Simd, T: Stored>(&self, simd: S, pages: &[T], weights: &[f32], sums: &mut [f32]) {
        let (stride, count) = (self.shape.value_stride(), self.query_count());
        for (visit, turn) in self.block.visits.iter().zip(self.block.visits.len()..) {
            let (values, upcoming) = (self.entries(pages, turn), self.entries(pages, turn + AHEAD));
            for tile in &visit.tiles {
                let weights = &weights[visit.column * count + tile.start * PAGE_TOKENS..];
                for dimension in (0..self.shape.head_dim).step_by(S::WIDTH) {
                    let operands = Operands {
                        left: weights[..tile.len() * PAGE_TOKENS].as_ptr(),
                        left_strides: (PAGE_TOKENS, 1),
                        right: values[dimension..].as_ptr(),
                        right_stride: stride,
                        depth: visit.depth,
                        upcoming: upcoming[dimension..].as_ptr(),
                    };
                    let out = &mut sums[tile.start * stride + dimension..];
                    // SAFETY: `left` is the tile's weights; values are padded to whole tiles.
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
