//! Register tiles: how rows are cut into them, and the float product that fills one.

use std::ops::Range;

use half::{bf16, f16};

use crate::simd::Simd;
use crate::simd::ops::*;

/// The most rows in a float tile: twelve sums and three operands fit AVX2's sixteen registers.
pub(crate) const FLOAT_ROWS: usize = 6;

/// `ROWS` rows of `S::WIDTH` floats, held in registers.
pub(crate) type Tile<S, const ROWS: usize> = [[<S as rten_simd::Isa>::F32; 2]; ROWS];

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
    lines_per_turn: usize,
}

impl Prefetcher {
    const CACHE_LINE: usize = 64;

    #[inline(always)]
    pub fn new((start, len): (*const u8, usize), turns: usize) -> Self {
        Self { next: start, lines_per_turn: len.div_ceil(Self::CACHE_LINE * turns) }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        let end = self.next.wrapping_add(self.lines_per_turn * Self::CACHE_LINE);
        while self.next < end {
            simd.prefetch(self.next);
            self.next = self.next.wrapping_add(Self::CACHE_LINE);
        }
    }
}

/// A type in which floats are stored. Arithmetic is always in f32.
pub(crate) trait Stored: bytemuck::Pod + Send + Sync {
    /// # Safety
    /// `S::WIDTH` values must be readable at `values`.
    unsafe fn load_pair<S: Simd>(simd: S, values: *const Self) -> [S::F32; 2];
}

impl Stored for f32 {
    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, values: *const f32) -> [S::F32; 2] {
        // SAFETY: the caller's promise.
        unsafe { [simd.f32().load_ptr(values), simd.f32().load_ptr(values.add(S::LANES))] }
    }
}

impl Stored for f16 {
    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, values: *const f16) -> [S::F32; 2] {
        // SAFETY: the caller's promise; both `f16` types are a transparent `u16`.
        let halves = unsafe { simd.f16().load_ptr(values.cast()) };
        [simd.f16().extend_low(halves), simd.f16().extend_high(halves)]
    }
}

impl Stored for bf16 {
    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, values: *const bf16) -> [S::F32; 2] {
        // SAFETY: the caller's promise.
        let halves = unsafe { simd.i16().load_ptr(values.cast()) };
        // A bf16 is the upper half of an f32.
        let low = simd.i32().shift_left::<16>(simd.i16().extend_low(halves));
        let high = simd.i32().shift_left::<16>(simd.i16().extend_high(halves));
        [low.reinterpret_cast(), high.reinterpret_cast()]
    }
}

/// The two sides of a float product: `left[row][k]` and `right[k][column]`, for `k < depth`.
#[derive(Clone, Copy)]
pub(crate) struct Operands<T> {
    pub left: *const f32,
    /// From one row to the next, and from one `k` to the next.
    pub left_strides: (usize, usize),
    pub right: *const T,
    pub right_stride: usize,
    pub depth: usize,
    /// The `right` of a product to come, which is prefetched in step with this one.
    pub upcoming: *const T,
}

/// Adds `left × right` to `tile`, in order of `k`.
///
/// # Safety
/// `left` must hold `ROWS` rows of `depth` values, and `right` `depth` rows of `S::WIDTH`.
#[inline(always)]
pub(crate) unsafe fn add_float_product<S: Simd, T: Stored, const ROWS: usize>(
    simd: S,
    mut tile: Tile<S, ROWS>,
    operands: Operands<T>,
) -> Tile<S, ROWS> {
    let Operands {
        left,
        left_strides: (row_stride, k_stride),
        right,
        right_stride,
        depth,
        upcoming,
    } = operands;
    let f = simd.f32();
    for k in 0..depth {
        simd.prefetch(upcoming.wrapping_add(k * right_stride).cast());
        // SAFETY: the caller's promise.
        let columns = unsafe { T::load_pair(simd, right.add(k * right_stride)) };
        for row in 0..ROWS {
            // SAFETY: the caller's promise.
            let factor = f.splat(unsafe { *left.add(row * row_stride + k * k_stride) });
            for half in 0..2 {
                tile[row][half] = f.mul_add(factor, columns[half], tile[row][half]);
            }
        }
    }
    tile
}
