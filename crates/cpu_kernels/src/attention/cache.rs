//! How keys and values lie in a page.
//!
//! Each head has an area of `[keys, values]`, in 32-bit words. Each part has a type of entry, and
//! starts with a scale for each token. Then keys are `[dimension][token]`, and values, in bands of
//! 32 dimensions, `[token][dimension]`, so that in both of attention's products a lane is an output.
//! With integer entries, a word holds neighbouring dimensions of a key, or one dimension of
//! neighbouring values.
//!
//! Everything there is finite. Masking multiplies stale entries by zero, so a NaN left in a page
//! by one request would otherwise reach the next.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::entry::{Entry, Role, with_entry};
use super::{EntryType, PAGE_TOKENS, Place};
use crate::narrow::{RUN, RUN_CODES};
use crate::simd::Simd;
use crate::{Area, Cpu, Pages};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub keys: EntryType,
    pub values: EntryType,
}

impl HeadShape {
    /// The size of one KV head's area.
    pub fn head_words(self) -> usize {
        self.key_words() + PAGE_TOKENS + self.values.words(PAGE_TOKENS) * self.padded_dim()
    }

    /// A head's size, rounded up to whole bands.
    pub(super) fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(PAGE_TOKENS)
    }

    /// A head's size, rounded up to whole runs.
    pub(super) fn encoded_dim(self) -> usize {
        self.head_dim.next_multiple_of(RUN_CODES)
    }

    #[inline(always)]
    pub(super) fn key_runs(self) -> usize {
        self.keys.words(self.head_dim) / RUN
    }

    pub(super) fn key_words(self) -> usize {
        PAGE_TOKENS + self.keys.words(self.head_dim) * PAGE_TOKENS
    }
}

/// One layer's keys and values.
#[derive(Clone, Copy)]
pub struct CachedHeads<'a> {
    pub shape: HeadShape,
    /// For each KV head. They do not overlap.
    pub areas: &'a [Area],
    /// How large each channel of `[keys | values]` tends to be. It is stored divided by that, so that
    /// one large channel does not round the rest of its head away.
    pub sizes: &'a [f32],
}

impl<'a> CachedHeads<'a> {
    /// The `sizes` of one head's keys or values.
    #[inline(always)]
    pub(super) fn sizes_of(self, head: usize, role: Role) -> &'a [f32] {
        let HeadShape { kv_heads, head_dim, .. } = self.shape;
        &self.sizes[(usize::from(role == Role::Value) * kv_heads + head) * head_dim..][..head_dim]
    }

    /// Stores the keys and values from each token's `[queries | keys | values]` at its place.
    pub fn store(self, cpu: &Cpu, pages: &mut Pages, places: &[Place], qkv: &[f32]) {
        let shape = self.shape;
        let row_len = (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim;
        assert_eq!(qkv.len(), places.len() * row_len);
        let runs = runs_by_page(places);
        let pages = pages.share(runs.iter().map(|(page, _)| *page));
        // A job is the keys or the values of one head in one page.
        cpu.pool.for_each(2 * shape.kv_heads * runs.len(), |item| {
            let (part, (page, tokens)) = (item / runs.len(), &runs[item % runs.len()]);
            let (head, is_values) = (part / 2, part % 2 == 1);
            let Area { member, start, words } = self.areas[head];
            let area = match is_values {
                false => Area { member, start, words: shape.key_words() },
                true => Area {
                    member,
                    start: start + shape.key_words(),
                    words: words - shape.key_words(),
                },
            };
            // SAFETY: no page has two runs, so each such area is written by one thread.
            let words = unsafe { pages.area(*page, area) };
            let column = (shape.query_heads + part % 2 * shape.kv_heads + head) * shape.head_dim;
            let (role, kind) =
                if is_values { (Role::Value, shape.values) } else { (Role::Key, shape.keys) };
            let (scratch, sizes) =
                (&mut vec![0.0; 2 * shape.padded_dim()], self.sizes_of(head, role));
            with_entry!(cpu.isa, kind, |simd, E| {
                for row in tokens.clone() {
                    let vector = &qkv[row * row_len + column..][..shape.head_dim];
                    let token = places[row].position % PAGE_TOKENS;
                    Slot { shape, words, token, role }.write::<_, E>(
                        simd,
                        (vector, sizes),
                        scratch,
                    );
                }
            });
        });
    }
}

/// Each page that is written, and its tokens, which are neighbours in `places`.
fn runs_by_page(places: &[Place]) -> Vec<(u32, Range<usize>)> {
    let (mut runs, mut start) = (Vec::new(), 0);
    for run in places.chunk_by(|a, b| a.page() == b.page()) {
        runs.push((run[0].page(), start..start + run.len()));
        start += run.len();
    }
    runs.sort_unstable_by_key(|(page, _)| *page);
    assert!(runs.windows(2).all(|pair| pair[0].0 < pair[1].0), "two sequences write one page");
    runs
}

/// One token's place among the keys or the values of one head.
struct Slot<'a> {
    shape: HeadShape,
    words: &'a mut [i32],
    token: usize,
    role: Role,
}

impl Slot<'_> {
    #[inline(always)]
    fn write<S: Simd, E: Entry>(
        self,
        simd: S,
        (vector, sizes): (&[f32], &[f32]),
        scratch: &mut [f32],
    ) {
        let Self { shape, words, token, role } = self;
        let (even, encoded) = scratch.split_at_mut(shape.padded_dim());
        even.iter_mut().zip(vector).zip(sizes).for_each(|((even, x), size)| *even = x / size);
        even[shape.head_dim..].fill(0.0);
        let scale =
            E::encode(simd, role, &mut even[..shape.encoded_dim()], cast_slice_mut(encoded));
        let (scales, lines) = words.split_at_mut(PAGE_TOKENS);
        scales[token] = if scale.is_finite() { scale.to_bits() as i32 } else { 0 };
        if role == Role::Value {
            let bands =
                lines.as_chunks_mut::<PAGE_TOKENS>().0.chunks_mut(PAGE_TOKENS / E::PER_WORD);
            for (band, entries) in
                bands.zip(cast_slice::<_, E>(encoded).as_chunks::<PAGE_TOKENS>().0)
            {
                for (word, entry) in band[token / E::PER_WORD].iter_mut().zip(entries) {
                    *word = entry.placed_in(*word, token % E::PER_WORD);
                }
            }
        } else {
            for (line, &word) in lines.chunks_exact_mut(PAGE_TOKENS).zip(cast_slice(encoded)) {
                line[token] = word;
            }
        }
    }
}
