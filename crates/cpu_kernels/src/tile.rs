//! Register tiles: how rows are cut into them, and what their loops have in common.

use std::ops::Range;

use crate::simd::ops::*;
use crate::simd::{Simd, Vectors};

/// The most rows in a float tile: twelve sums and three operands fit AVX2's sixteen registers.
pub(crate) const FLOAT_ROWS: usize = 6;

/// `ROWS` rows of `S::WIDTH` floats, held in registers.
pub(crate) type Tile<S, const ROWS: usize> = [[<S as Vectors>::F32; 2]; ROWS];

/// Scratch memory comes in these, so that no vector in it straddles two cache lines.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([f32; 16]);

impl Line {
    /// The start of `scratch`, which grows if need be. It holds whatever was left there.
    pub fn floats(scratch: &mut Vec<Self>, len: usize) -> &mut [f32] {
        scratch.resize(scratch.len().max(len.div_ceil(16)), Self::default());
        &mut bytemuck::cast_slice_mut(scratch)[..len]
    }
}

/// The same in integers.
pub(crate) type Sums<S, const ROWS: usize> = [[<S as Vectors>::I32; 2]; ROWS];

/// Rows cut into the fewest parts of a bounded size, as evenly as possible: 16 rows make tiles of
/// 5, 5 and 6, since a last tile of one or two rows would leave the multipliers waiting.
#[derive(Clone, Copy)]
pub(crate) struct EvenSplit {
    rows: usize,
    pub parts: usize,
}

impl EvenSplit {
    #[inline(always)]
    pub fn new(rows: usize, most: usize) -> Self {
        Self { rows, parts: rows.div_ceil(most) }
    }

    pub fn with_parts(rows: usize, parts: usize) -> Self {
        Self { rows, parts }
    }

    /// With this many parts if it has fewer, as far as its rows allow.
    pub fn at_least(self, parts: usize) -> Self {
        Self { parts: self.parts.max(parts.min(self.rows)), ..self }
    }

    #[inline(always)]
    pub fn range(self, part: usize) -> Range<usize> {
        part * self.rows / self.parts..(part + 1) * self.rows / self.parts
    }

    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.parts).map(move |part| self.range(part))
    }

    #[inline(always)]
    pub fn part_of(self, row: usize) -> usize {
        ((row + 1) * self.parts - 1) / self.rows
    }
}

/// Evaluates `$body` with the constant `$name` equal to `$value`, which must be one of `$case`.
macro_rules! with_const {
    ($name:ident = $value:expr, [$($case:literal),+], $body:expr) => {
        match $value {
            $($case => {
                const $name: usize = $case;
                $body
            })+
            other => unreachable!("no kernel for {} = {other}", stringify!($name)),
        }
    };
}
pub(crate) use with_const;

/// [`with_const`] for the height of a tile.
macro_rules! with_rows {
    ($name:ident = $value:expr, $body:expr) => {
        $crate::tile::with_const!($name = $value, [1, 2, 3, 4, 5, 6], $body)
    };
}
pub(crate) use with_rows;

/// Asks for a range of memory a little at a time. Asked for in a burst, much of it is dropped.
pub(crate) struct Prefetcher {
    next: *const u8,
    bytes_per_turn: usize,
}

impl Prefetcher {
    const CACHE_LINE: usize = 64;

    #[inline(always)]
    pub fn new((start, len): (*const u8, usize), turns: usize) -> Self {
        Self { next: start, bytes_per_turn: len.div_ceil(turns) }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        simd.prefetch(self.next);
        let mut offset = Self::CACHE_LINE;
        while offset < self.bytes_per_turn {
            simd.prefetch(self.next.wrapping_add(offset));
            offset += Self::CACHE_LINE;
        }
        self.next = self.next.wrapping_add(self.bytes_per_turn);
    }
}

/// `sums` plus the 16-bit sums of `narrow`.
#[inline(always)]
pub(crate) fn add_narrow<S: Simd, const ROWS: usize>(
    simd: S,
    mut sums: Sums<S, ROWS>,
    narrow: Sums<S, ROWS>,
) -> Sums<S, ROWS> {
    for row in 0..ROWS {
        for half in 0..2 {
            sums[row][half] = simd.add_narrow(sums[row][half], narrow[row][half]);
        }
    }
    sums
}

/// # Safety
/// `S::WIDTH` words must be readable at `words`.
#[inline(always)]
pub(crate) unsafe fn load_words<S: Simd>(simd: S, words: *const i32) -> [S::I32; 2] {
    // SAFETY: the caller's promise.
    unsafe { [simd.i32().load_ptr(words), simd.i32().load_ptr(words.add(S::LANES))] }
}
