//! The arithmetic of one block of queries and one KV head, page by page: scores, weights, values.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::entry::{Entry, Role, with_entry};
use super::plan::{Block, Visit};
use super::product::{Multiply, Product};
use super::softmax::{Mass, weigh};
use super::{CachedHeads, PAGE_TOKENS, PageRow, Scoring};
use crate::memory::Scatter;
use crate::narrow::RUN;
use crate::simd::Simd;
use crate::simd::ops::*;
use crate::tile::{Line, with_rows};
use crate::{Isa, Pages};

/// How many visits ahead pages are prefetched.
const AHEAD: usize = 2;

/// A run of a query's words, and the start of its sums.
type QueryRun = [i32; RUN + 1];

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Job<'a> {
    pub isa: Isa,
    pub heads: CachedHeads<'a>,
    pub pages: &'a Pages,
    pub qkv: &'a [f32],
    pub row_len: usize,
    pub scoring: Scoring<'a>,
    pub head: usize,
    pub block: &'a Block,
    /// Queries per token, and in all.
    pub group: usize,
    pub count: usize,
}

/// What a job keeps for each of its queries.
pub(super) struct Workspace<'a> {
    /// `[run][query]`, so that a tile finds all of its rows at fixed distances from one pointer.
    queries: &'a mut [QueryRun],
    /// What turns its products with the keys into powers of two.
    factors: &'a mut [f32],
    /// For the page being visited.
    weights: &'a mut [PageRow],
    pub masses: Vec<Mass>,
}

/// The keys or the values of a visit.
#[derive(Clone, Copy)]
struct Half<'a> {
    visit: &'a Visit,
    scales: &'a PageRow,
    entries: &'a [i32],
    /// The same entries of a later visit, to prefetch.
    upcoming: *const i32,
}

/// The values of a visit whose weights are worked out.
pub(super) struct Values<'a>(Half<'a>);

impl<'a> Job<'a> {
    /// Lends a workspace with the queries in it, and zeros for what they gather.
    pub fn with_workspace<R>(&self, run: impl FnOnce(&mut Workspace, &mut [f32]) -> R) -> R {
        SCRATCH.with_borrow_mut(|scratch| {
            let (count, dim) = (self.count, self.heads.shape.padded_dim());
            let words = count * (RUN + 1) * self.heads.shape.key_runs();
            let all = Line::floats(scratch, count * (PAGE_TOKENS + dim + 1) + 2 * dim + words);
            let (weights, rest) = all.split_at_mut(count * PAGE_TOKENS);
            let (gathered, rest) = rest.split_at_mut(count * dim);
            let (spare, rest) = rest.split_at_mut(2 * dim);
            let (queries, factors) = rest.split_at_mut(words);
            let work = &mut Workspace {
                queries: cast_slice_mut(queries),
                factors,
                weights: weights.as_chunks_mut().0,
                masses: vec![Mass::NONE; count],
            };
            self.encode_queries(work, spare);
            gathered.fill(0.0);
            run(work, gathered)
        })
    }

    fn encode_queries(&self, work: &mut Workspace, spare: &mut [f32]) {
        let (shape, sizes) = (self.heads.shape, self.heads.sizes_of(self.head, Role::Key));
        let (even, encoded) = spare.split_at_mut(shape.padded_dim());
        with_entry!(self.isa, shape.keys, |simd, E| {
            for index in 0..self.count {
                let query = &self.qkv[self.offset_of(index, self.row_len)..];
                even.iter_mut()
                    .zip(query)
                    .zip(sizes)
                    .for_each(|((even, x), size)| *even = x * size);
                even[shape.head_dim..].fill(0.0);
                let even = &mut even[..shape.encoded_dim()];
                let scale = E::encode(simd, Role::Query, even, cast_slice_mut(encoded));
                work.factors[index] = LOG2_E * self.scoring.scale * scale;
                let words = cast_slice::<_, i32>(encoded);
                let runs = words.as_chunks().0.iter().zip(&words[words.len() / 2..]);
                for (to, (&[a, b, c, d], &start)) in
                    work.queries[index..].iter_mut().step_by(self.count).zip(runs)
                {
                    *to = [a, b, c, d, start];
                }
            }
        })
    }

    /// Works out the weights and masses of the queries of visit number `number`.
    #[inline(always)]
    pub fn weigh_page(&self, number: usize, work: &mut Workspace) -> Values<'a> {
        let [keys, values] = self.halves(number);
        self.score(keys, work);
        self.mask(keys.visit, work.weights);
        self.weigh(values, work);
        Values(values)
    }

    /// After the last visits come the first of the next head, which this thread is likely to get.
    #[inline(always)]
    fn halves(&self, number: usize) -> [Half<'a>; 2] {
        let (CachedHeads { shape, areas, .. }, visits) = (self.heads, &self.block.visits);
        let (later, head) = match visits.get(number + AHEAD) {
            Some(later) => (later, self.head),
            None => {
                (&visits[(number + AHEAD) % visits.len()], (self.head + 1).min(areas.len() - 1))
            }
        };
        let (visit, upcoming) = (&visits[number], self.pages.read(later.page, areas[head]));
        let words = self.pages.read(visit.page, areas[self.head]);
        [0, shape.key_words()].map(|start| {
            let (scales, entries) = words[start..].split_first_chunk().expect("a whole area");
            let scales = bytemuck::cast_ref::<[i32; PAGE_TOKENS], _>(scales);
            Half { visit, scales, entries, upcoming: upcoming[start + PAGE_TOKENS..].as_ptr() }
        })
    }

    #[inline(always)]
    fn score(&self, keys: Half, work: &mut Workspace) {
        let (shape, count) = (self.heads.shape, self.count);
        with_entry!(self.isa, shape.keys, |simd, E| {
            score::<_, <E as Entry>::ByKeys>(simd, keys, (count, shape.key_runs()), work)
        })
    }

    /// Sets the scores to -∞ wherever their query must not look.
    #[inline(always)]
    fn mask(&self, visit: &Visit, scores: &mut [PageRow]) {
        if visit.is_whole {
            return;
        }
        let within =
            |column: usize| column.saturating_sub(visit.index * PAGE_TOKENS).min(PAGE_TOKENS);
        let tokens = &self.block.visible[visit.queries.start / self.group..];
        for (rows, visible) in scores[visit.queries.clone()].chunks_mut(self.group).zip(tokens) {
            for row in rows {
                row[..within(visible.start)].fill(f32::NEG_INFINITY);
                row[within(visible.end)..].fill(f32::NEG_INFINITY);
            }
        }
    }

    #[inline(always)]
    fn weigh(&self, values: Half, work: &mut Workspace) {
        let queries = &values.visit.queries;
        let (rows, masses) =
            (&mut work.weights[queries.clone()], &mut work.masses[queries.clone()]);
        with_entry!(self.isa, self.heads.shape.values, |simd, E| {
            weigh::<_, E>(simd, rows, masses, values.scales)
        })
    }

    /// Adds to each visitor's row of `gathered` its weighted values, times the scale of its mass.
    #[inline(always)]
    pub fn gather(&self, Values(values): Values, work: &Workspace, gathered: &mut [f32]) {
        let shape = self.heads.shape;
        with_entry!(self.isa, shape.values, |simd, E| {
            gather::<_, E>(simd, values, (shape.head_dim, shape.padded_dim()), work, gathered)
        })
    }

    /// Writes a query's `gathered` values, which start at a dimension, divided by its weights' sum.
    ///
    /// # Safety
    /// Nobody else may reach those outputs.
    #[inline(always)]
    pub unsafe fn finish<S: Simd>(
        &self,
        simd: S,
        (query, mass): (usize, &Mass),
        (dimension, gathered): (usize, &mut [f32]),
        out: &Scatter<f32>,
    ) {
        let (shape, sizes) = (self.heads.shape, self.heads.sizes_of(self.head, Role::Value));
        let head = self.head * self.group + query % self.group;
        let factor = mass.total(simd, self.scoring.sinks.map(|sinks| sinks[head] * LOG2_E)).recip();
        gathered.iter_mut().zip(&sizes[dimension..]).for_each(|(sum, size)| *sum *= factor * size);
        let at = self.offset_of(query, shape.query_heads * shape.head_dim) + dimension;
        let len = gathered.len().min(shape.head_dim - dimension);
        // SAFETY: the caller's promise.
        unsafe { out.at(at, len).copy_from_nonoverlapping(gathered.as_ptr(), len) };
    }

    /// Where the block's query number `index` lies in a matrix with a row per token.
    #[inline(always)]
    fn offset_of(&self, index: usize, row_len: usize) -> usize {
        let token = self.block.tokens.start + index / self.group;
        token * row_len + (self.head * self.group + index % self.group) * self.heads.shape.head_dim
    }
}

impl Workspace<'_> {
    /// What a query's mass starts as. One that is not finite spoils its output, whatever it meets.
    #[inline(always)]
    pub fn no_mass(&self, query: usize) -> Mass {
        if self.factors[query].is_finite() { Mass::NONE } else { Mass::SPOILT }
    }
}

impl Half<'_> {
    /// The first tile of a visit prefetches for a later one, and starts with its scales.
    #[inline(always)]
    fn upcoming_for<S: Simd>(self, simd: S, tile: &Range<usize>) -> Option<*const i32> {
        if tile.start != self.visit.queries.start {
            return None;
        }
        simd.prefetch(self.upcoming.wrapping_sub(PAGE_TOKENS).cast());
        simd.prefetch(self.upcoming.wrapping_sub(PAGE_TOKENS / 2).cast());
        Some(self.upcoming)
    }
}

#[inline(always)]
fn score<S: Simd, M: Multiply>(
    simd: S,
    keys: Half,
    (count, runs): (usize, usize),
    work: &mut Workspace,
) {
    let f = simd.f32();
    for tile in keys.visit.tiles(M::height::<S>()) {
        let upcoming = keys.upcoming_for(simd, &tile);
        with_rows!(ROWS = tile.len(), {
            let (rows, factors) =
                (&mut work.weights[tile.start..][..ROWS], &work.factors[tile.start..][..ROWS]);
            for slot in (0..PAGE_TOKENS).step_by(S::WIDTH) {
                if slot >= keys.visit.depth {
                    break;
                }
                let product = Product::<{ RUN + 1 }> {
                    left: (work.queries[tile.start..].as_flattened(), count * (RUN + 1)),
                    right: &keys.entries[slot..],
                    runs,
                    upcoming: upcoming.map(|entries| entries.wrapping_add(slot * runs * RUN)),
                };
                let sums = product.compute::<S, M, ROWS>(simd);
                let scales = f.load_many::<2>(&keys.scales[slot..]);
                for row in 0..ROWS {
                    for half in 0..2 {
                        let scores =
                            f.mul(f.mul(sums[row][half], scales[half]), f.splat(factors[row]));
                        f.store(scores, &mut rows[row][slot + half * S::LANES..]);
                    }
                }
            }
        });
    }
}

#[inline(always)]
fn gather<S: Simd, E: Entry>(
    simd: S,
    values: Half,
    (head_dim, stride): (usize, usize),
    work: &Workspace,
    gathered: &mut [f32],
) {
    let (f, lines) = (simd.f32(), PAGE_TOKENS / E::PER_WORD);
    // A page of bytes is so short that a constant saves more than its empty part costs.
    let runs =
        if E::ByValues::ARE_BYTES { lines } else { values.visit.depth.div_ceil(E::PER_WORD) }
            .div_ceil(RUN);
    assert!(head_dim.next_multiple_of(S::WIDTH) <= stride);
    for tile in values.visit.tiles(E::ByValues::height::<S>()) {
        let upcoming = values.upcoming_for(simd, &tile);
        with_rows!(ROWS = tile.len(), {
            let (weights, masses) =
                (&work.weights[tile.start..][..ROWS], &work.masses[tile.start..][..ROWS]);
            let out = gathered[tile.start * stride..][..ROWS * stride].as_mut_ptr();
            for dimension in (0..head_dim).step_by(S::WIDTH) {
                let first = dimension / PAGE_TOKENS * lines * PAGE_TOKENS + dimension % PAGE_TOKENS;
                let product = Product::<PAGE_TOKENS> {
                    left: (cast_slice(weights), RUN),
                    right: &values.entries[first..],
                    runs,
                    upcoming: upcoming.map(|entries| entries.wrapping_add(dimension * lines)),
                };
                let sums = product.compute::<S, E::ByValues, ROWS>(simd);
                for row in 0..ROWS {
                    let scale = f.splat(masses[row].scale);
                    for half in 0..2 {
                        // SAFETY: by the assertion, the tile's width lies within its row.
                        unsafe {
                            let out = out.add(row * stride + dimension + half * S::LANES);
                            f.store_ptr(f.mul_add(sums[row][half], scale, f.load_ptr(out)), out);
                        }
                    }
                }
            }
        });
    }
}
