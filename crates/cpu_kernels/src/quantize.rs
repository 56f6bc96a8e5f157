//! Rounding one group of floats to integer codes.

use half::f16;

use crate::narrow::{self, Bounds, RUN_CODES};
use crate::simd::ops::*;
use crate::simd::{MAX_LANES, Simd};

/// Rotates each whole group of `values` by the Walsh-Hadamard transform `H`, unscaled, so that
/// `Hw · Hx = GROUP × (w · x)`.
///
/// Applied to both weights and inputs it leaves their product alone, but spreads an outlier over
/// its whole group. The outlier then no longer sets a scale that rounds its neighbours to zero.
#[inline(always)]
pub(crate) fn rotate<S: Simd, const GROUP: usize>(simd: S, values: &mut [f32]) {
    let (f, vectors) = (simd.f32(), GROUP / S::LANES);
    for values in values.as_chunks_mut::<GROUP>().0 {
        // Room for the largest group on the narrowest instruction set.
        let mut group = [f.zero(); 16];
        for vector in 0..vectors {
            let mut x = f.load(&values[vector * S::LANES..]);
            for stage in 0..S::LANES.ilog2() {
                let signs = f.load(&BUTTERFLY_SIGNS[stage as usize]);
                x = f.mul_add(x, signs, simd.swap_lanes(x, 1 << stage));
            }
            group[vector] = x;
        }
        for stage in 0..vectors.ilog2() {
            for low in 0..vectors {
                let high = low | 1 << stage;
                if high != low {
                    let (a, b) = (group[low], group[high]);
                    (group[low], group[high]) = (f.add(a, b), f.sub(a, b));
                }
            }
        }
        for vector in 0..vectors {
            f.store(group[vector], &mut values[vector * S::LANES..]);
        }
    }
}

/// For each stage, +1 in the lower lane of every pair and -1 in the upper.
const BUTTERFLY_SIGNS: [[f32; MAX_LANES]; 4] = [
    [1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1.],
    [1., 1., -1., -1., 1., 1., -1., -1., 1., 1., -1., -1., 1., 1., -1., -1.],
    [1., 1., 1., 1., -1., -1., -1., -1., 1., 1., 1., 1., -1., -1., -1., -1.],
    [1., 1., 1., 1., 1., 1., 1., 1., -1., -1., -1., -1., -1., -1., -1., -1.],
];

/// The largest magnitude among `values`, or with `pairs` among the sums of neighbours too. It is NaN
/// if one is: magnitudes order as their bits do.
#[inline(always)]
fn peak<S: Simd>(simd: S, values: &[f32], pairs: bool) -> f32 {
    let (f, mut peaks) = (simd.f32(), [0; MAX_LANES]);
    for chunk in values.chunks_exact(S::LANES) {
        let x = f.load(chunk);
        let mut sizes = f.abs(x);
        if pairs {
            // A NaN is in both operands, so it stays.
            sizes = f.max(sizes, f.abs(f.add(x, simd.swap_lanes(x, 1))));
        }
        let sizes = sizes.to_array();
        for lane in 0..S::LANES {
            peaks[lane] = peaks[lane].max(sizes[lane].to_bits().cast_signed());
        }
    }
    f32::from_bits(peaks[..S::LANES].iter().copied().fold(0, i32::max).cast_unsigned())
}

/// The least scale at which the codes of `values`, which are whole runs, fit a byte and keep the
/// `bounds`. It is not finite if a value is not.
#[inline(always)]
pub(crate) fn byte_scale<S: Simd>(simd: S, values: &[f32], bounds: Bounds) -> f32 {
    // A pair of at most 127 rounds to at most 128.
    let by_peak = peak(simd, values, S::NARROW_SUMS && bounds.pairs) * 127f32.recip();
    if !(S::NARROW_SUMS && bounds.lengths) {
        return by_peak;
    }
    // Squares that underflow would pass for no length at all.
    let (f, mut longest) = (simd.f32(), simd.f32().splat(1e-34));
    for run in values.as_chunks::<RUN_CODES>().0 {
        let mut squares = f.zero();
        for chunk in run.chunks_exact(S::LANES) {
            squares = f.mul_add(f.load(chunk), f.load(chunk), squares);
        }
        longest = f.max(longest, narrow::totals_by_sum(simd, squares));
    }
    let by_length = simd.max_lane(longest).sqrt() * narrow::UNROUNDED_LENGTH.recip();
    if by_length > by_peak { by_length } else { by_peak }
}

#[inline(always)]
fn round_within<S: Simd>(simd: S, x: S::F32, factor: f32, limits: (f32, f32)) -> S::F32 {
    let f = simd.f32();
    f.round_ties_even(f.clamp(f.mul(x, f.splat(factor)), f.splat(limits.0), f.splat(limits.1)))
}

/// What values are multiplied by to round them at `scale`.
#[inline(always)]
pub(crate) fn factor_for(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// The codes nearest to `values × factor`, and their sum. They must lie from -128 to 127, or if not
/// `signed` from 0 to 255.
#[inline(always)]
pub(crate) fn to_codes<S: Simd, const GROUP: usize>(
    simd: S,
    values: &[f32; GROUP],
    factor: f32,
    signed: bool,
) -> ([i8; GROUP], i32) {
    let (f, i) = (simd.f32(), simd.i32());
    let (mut codes, mut sums) = ([0; GROUP], i.zero());
    for (values, codes) in values.chunks(4 * S::LANES).zip(codes.chunks_mut(4 * S::LANES)) {
        let mut rounded = [i.zero(); 4];
        for vector in 0..4.min(GROUP / S::LANES) {
            let x = f.load(&values[vector * S::LANES..]);
            rounded[vector] = f.to_int_round(f.mul(x, f.splat(factor)));
            sums = i.add(sums, rounded[vector]);
        }
        let words = simd.pack_bytes(rounded, signed).to_array();
        codes.copy_from_slice(&bytemuck::cast_slice(words.as_ref())[..codes.len()]);
    }
    (codes, sums.to_array().into_iter().fold(0, i32::wrapping_add))
}

/// Rotates a group of weights and rounds it to `bits` bits. The scale is exact in f16.
#[inline(always)]
pub(crate) fn quantize_weights<S: Simd, const GROUP: usize>(
    simd: S,
    weights: &[f32],
    bits: usize,
    bounds: Bounds,
) -> ([i8; GROUP], f32) {
    let mut group = [0.0; GROUP];
    group[..weights.len()].copy_from_slice(weights);
    rotate::<S, GROUP>(simd, &mut group);
    if bits == 8 {
        let scale = up_to_f16(byte_scale(simd, &group, bounds));
        return (to_codes(simd, &group, factor_for(scale), true).0, scale);
    }
    let half = (1 << (bits - 1)) as f32;
    let limits = (-half, half - 1.0);
    let scale = f16::from_f32(best_scale(simd, &group, limits)).to_f32();
    for chunk in group.chunks_exact_mut(S::LANES) {
        simd.f32()
            .store(round_within(simd, simd.f32().load(chunk), factor_for(scale), limits), chunk);
    }
    (to_codes(simd, &group, 1.0, true).0, scale)
}

/// Rounded down, a scale would let the codes pass their bounds.
#[inline(always)]
fn up_to_f16(scale: f32) -> f32 {
    let nearest = f16::from_f32(scale);
    f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < scale)).to_f32()
}

/// The scale with the least squared error among a few ways of rounding. With so few levels it
/// often pays to clip the peak, or to flip the sign so that the peak gets the longer side.
#[inline(always)]
fn best_scale<S: Simd, const GROUP: usize>(
    simd: S,
    group: &[f32; GROUP],
    limits: (f32, f32),
) -> f32 {
    // Where the peak may land if the largest code is 7.
    const PEAK_LEVELS: [f32; 8] = [7.0, 7.35, 7.7, 8.0, 8.3, 8.6, 9.0, 9.5];
    let (f, peak) = (simd.f32(), peak(simd, group, false));
    let (mut best_scale, mut best_gain) = (peak / limits.1, 0.0);
    for level in PEAK_LEVELS {
        let level = level + (limits.1 - 7.0);
        for factor in [level / peak, -level / peak] {
            let (mut cross, mut square) = (f.zero(), f.zero());
            for chunk in group.chunks_exact(S::LANES) {
                let codes = round_within(simd, f.load(chunk), factor, limits);
                cross = f.mul_add(codes, f.load(chunk), cross);
                square = f.mul_add(codes, codes, square);
            }
            // Least squares: for these codes, this scale removes `gain` from the error.
            let cross = f.sum(cross);
            let scale = cross / f.sum(square);
            let gain = scale * cross;
            if gain > best_gain {
                (best_scale, best_gain) = (scale, gain);
            }
        }
    }
    best_scale
}
