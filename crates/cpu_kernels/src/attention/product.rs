//! The innermost loop of both of attention's products.

use super::PAGE_TOKENS;
use crate::narrow::RUN;
use crate::simd::Simd;
use crate::simd::ops::*;
use crate::tile::{FLOAT_ROWS, Tile, add_narrow, load_words};

/// How the words of a product are multiplied.
pub(super) trait Multiply {
    /// Whether they are bytes, which some instruction sets add in 16-bit sums, a run at a time.
    const ARE_BYTES: bool = false;
    /// Whether a run of `left` is followed by the start of its 16-bit sums, or the first by that of all.
    const HAS_STARTS: bool = false;

    fn multiply_add<S: Simd>(simd: S, sums: S::I32, left: S::I32, right: S::I32) -> S::I32;

    #[inline(always)]
    fn to_float<S: Simd>(simd: S, sums: S::I32) -> S::F32 {
        simd.i32().to_float(sums)
    }

    /// The most rows in a tile. Sums of two widths take twice the registers.
    #[inline(always)]
    fn height<S: Simd>() -> usize {
        if Self::ARE_BYTES && S::NARROW_SUMS { FLOAT_ROWS / 2 } else { FLOAT_ROWS }
    }
}

pub(super) struct Floats;
pub(super) struct Pairs;
/// Signed on the left, and biased on the right.
pub(super) struct Bytes;
/// Unsigned on the left, and signed on the right.
pub(super) struct BytesByWeights;

impl Multiply for Floats {
    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, sums: S::I32, left: S::I32, right: S::I32) -> S::I32 {
        let (left, right) = (left.reinterpret_cast(), right.reinterpret_cast());
        simd.f32().mul_add(left, right, sums.reinterpret_cast()).reinterpret_cast()
    }

    #[inline(always)]
    fn to_float<S: Simd>(_simd: S, sums: S::I32) -> S::F32 {
        sums.reinterpret_cast()
    }
}

impl Multiply for Pairs {
    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, sums: S::I32, left: S::I32, right: S::I32) -> S::I32 {
        simd.dot_pairs(sums, left, right)
    }
}

impl Multiply for Bytes {
    const ARE_BYTES: bool = true;
    const HAS_STARTS: bool = true;

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, sums: S::I32, left: S::I32, right: S::I32) -> S::I32 {
        match S::NARROW_SUMS {
            true => simd.dot_narrow(sums, right, left),
            false => simd.dot_bytes(sums, right, left, 0),
        }
    }
}

impl Multiply for BytesByWeights {
    const ARE_BYTES: bool = true;

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, sums: S::I32, left: S::I32, right: S::I32) -> S::I32 {
        match (S::NARROW_SUMS, S::BYTE_BIAS) {
            (true, _) => simd.dot_narrow(sums, left, right),
            // Both operands are signed there, and it is the second that has one word in every lane.
            (false, 0) => simd.dot_bytes(sums, right, left, 0),
            (false, _) => simd.dot_bytes(sums, left, right, 0),
        }
    }
}

/// `left[row][k] × right[k][lane]`, summed over `k` in order, a run at a time. The rows of `left`
/// are `ROW` words apart, and the lines of `right` a page's width.
pub(super) struct Product<'a, const ROW: usize> {
    /// With the distance between its runs.
    pub left: (&'a [i32], usize),
    pub right: &'a [i32],
    pub runs: usize,
    /// Meanwhile, as many words as it reads of `right` are prefetched from here on.
    pub upcoming: Option<*const i32>,
}

impl<const ROW: usize> Product<'_, ROW> {
    #[inline(always)]
    pub fn compute<S: Simd, M: Multiply, const ROWS: usize>(&self, simd: S) -> Tile<S, ROWS> {
        let Self { left: (left, stride), right, runs, upcoming } = *self;
        let (i, is_narrow) = (simd.i32(), M::ARE_BYTES && S::NARROW_SUMS);
        assert!(ROWS <= M::height::<S>() && runs > 0);
        assert!(
            (runs - 1) * stride + (ROWS - 1) * ROW + RUN + usize::from(M::HAS_STARTS) <= left.len()
        );
        assert!((runs * RUN - 1) * PAGE_TOKENS + S::WIDTH <= right.len());
        let zeros = [[i.zero(); 2]; ROWS];
        let mut sums = zeros;
        for run in 0..runs {
            let (left, first) = (left.as_ptr().wrapping_add(run * stride), run * RUN * PAGE_TOKENS);
            if let Some(upcoming) = upcoming {
                for line in 0..RUN * S::WIDTH / 16 {
                    simd.prefetch(upcoming.wrapping_add(run * RUN * S::WIDTH + line * 16).cast());
                }
            }
            let mut own = if is_narrow { zeros } else { sums };
            if M::HAS_STARTS && (is_narrow || run == 0) {
                for row in 0..ROWS {
                    // SAFETY: the assertions above.
                    own[row] = [i.splat(unsafe { *left.add(row * ROW + RUN) }); 2];
                }
            }
            for k in 0..RUN {
                // SAFETY: the assertions above.
                let columns =
                    unsafe { load_words(simd, right.as_ptr().add(first + k * PAGE_TOKENS)) };
                for row in 0..ROWS {
                    // SAFETY: the assertions above.
                    let factor = i.splat(unsafe { *left.add(row * ROW + k) });
                    for half in 0..2 {
                        own[row][half] =
                            M::multiply_add(simd, own[row][half], factor, columns[half]);
                    }
                }
            }
            sums = if is_narrow { add_narrow(simd, sums, own) } else { own };
        }
        let mut tile = [[simd.f32().zero(); 2]; ROWS];
        for row in 0..ROWS {
            tile[row] = [M::to_float(simd, sums[row][0]), M::to_float(simd, sums[row][1])];
        }
        tile
    }
}
