//! The pages that hold keys and values.
//!
//! A page is `[layer][head][keys, values]`. Keys are `[dimension][token]` and values are
//! `[token][dimension]`, so that in both of attention's products a lane is an output.

use std::io;

use half::f16;

use super::{PAGE_TOKENS, Place};
use crate::Cpu;
use crate::isa::dispatch;
use crate::memory::{Arena, Buffer, Scatter};
use crate::simd::ops::*;
use crate::simd::{MAX_LANES, Simd, load_or};
use crate::tile::Stored;

#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub layers: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Whether entries are f16 rather than f32.
    pub half_precision: bool,
}

impl CacheShape {
    pub fn page_bytes(self) -> usize {
        self.layers * self.kv_heads * self.head_len() * if self.half_precision { 2 } else { 4 }
    }

    /// The length of one token's `[queries | keys | values]`.
    pub(super) fn qkv_len(self) -> usize {
        (self.query_heads + 2 * self.kv_heads) * self.head_dim
    }

    /// Values are padded to whole tiles.
    pub(super) fn value_stride(self) -> usize {
        self.head_dim.next_multiple_of(2 * MAX_LANES)
    }

    pub(super) fn keys_len(self) -> usize {
        self.head_dim * PAGE_TOKENS
    }

    /// The entries of one head in one layer of one page.
    pub(super) fn head_len(self) -> usize {
        self.keys_len() + PAGE_TOKENS * self.value_stride()
    }

    pub(super) fn head_start(self, page: u32, layer: usize, head: usize) -> usize {
        ((page as usize * self.layers + layer) * self.kv_heads + head) * self.head_len()
    }
}

/// Keys and values for a fixed number of pages. A page takes memory once it is first written.
///
/// Every entry is finite. Masking multiplies stale entries by zero, so a NaN left in a page by
/// one request would otherwise reach the next.
pub struct KvCache {
    pub(super) shape: CacheShape,
    pub(super) pages: Buffer,
}

impl KvCache {
    pub fn new(shape: CacheShape, pages: usize) -> io::Result<Self> {
        Ok(Self { shape, pages: Arena::default().allocate(pages * shape.page_bytes())? })
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        let len = self.shape.page_bytes();
        self.pages.copy_within(from as usize * len..(from as usize + 1) * len, to as usize * len);
    }

    /// Stores the keys and values from each token's `[queries | keys | values]` at its place.
    pub fn store(&mut self, cpu: &Cpu, layer: usize, places: &[Place], qkv: &[f32]) {
        assert!(layer < self.shape.layers && qkv.len() == places.len() * self.shape.qkv_len());
        if self.shape.half_precision {
            self.store_as::<f16>(cpu, layer, places, qkv);
        } else {
            self.store_as::<f32>(cpu, layer, places, qkv);
        }
    }

    fn store_as<T: Entry>(&mut self, cpu: &Cpu, layer: usize, places: &[Place], qkv: &[f32]) {
        let shape = self.shape;
        let entries = Scatter::new(bytemuck::cast_slice_mut::<u8, T>(&mut self.pages));
        cpu.pool.for_each(shape.kv_heads, |head| {
            for (place, row) in places.iter().zip(qkv.chunks(shape.qkv_len())) {
                let part = |index: usize| &row[index * shape.head_dim..][..shape.head_dim];
                let key = part(shape.query_heads + head);
                let value = part(shape.query_heads + shape.kv_heads + head);
                let page = place.pages[place.position / PAGE_TOKENS];
                let start = entries.at(shape.head_start(page, layer, head), shape.head_len());
                // SAFETY: each head's entries are written by one thread.
                let block = unsafe { std::slice::from_raw_parts_mut(start, shape.head_len()) };
                let (keys, values) = block.split_at_mut(shape.keys_len());
                let slot = place.position % PAGE_TOKENS;
                dispatch!(cpu.isa, |simd| {
                    write_entries(simd, key, &mut keys[slot..], PAGE_TOKENS);
                    write_entries(simd, value, &mut values[slot * shape.value_stride()..], 1);
                });
            }
        });
    }
}

/// Writes `values` to every `stride`-th entry of `out`, saturated, with zero for NaN.
#[inline(always)]
fn write_entries<S: Simd, T: Entry>(simd: S, values: &[f32], out: &mut [T], stride: usize) {
    let f = simd.f32();
    for (index, chunk) in values.chunks(S::LANES).enumerate() {
        let x = load_or(simd, chunk, 0.0);
        let x = f.clamp(f.select(x, f.zero(), f.eq(x, x)), f.splat(-T::MAX), f.splat(T::MAX));
        let entries = T::narrow(simd, x);
        for lane in 0..chunk.len() {
            out[(index * S::LANES + lane) * stride] = entries[lane];
        }
    }
}

trait Entry: Stored {
    const MAX: f32;

    fn narrow<S: Simd>(simd: S, x: S::F32) -> [Self; MAX_LANES];
}

impl Entry for f32 {
    const MAX: f32 = f32::MAX;

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, x: S::F32) -> [f32; MAX_LANES] {
        let mut entries = [0.0; MAX_LANES];
        simd.f32().store(x, &mut entries);
        entries
    }
}

impl Entry for f16 {
    const MAX: f32 = f16::MAX.to_f32_const();

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, x: S::F32) -> [f16; MAX_LANES] {
        let halves = simd.f32().narrow_saturate(x, x).to_array();
        let mut entries = [f16::ZERO; MAX_LANES];
        for lane in 0..S::LANES {
            entries[lane] = f16::from_bits(halves[lane].to_bits());
        }
        entries
    }
}
