//! Products of 8-bit codes that are summed exactly in 16 bits, for AVX2.
//!
//! Its one instruction for bytes multiplies unsigned ones by signed ones, and adds each neighbouring
//! pair of products into 16 bits, where it saturates. Widening every result would take as long as
//! the multiplying. So a 16-bit sum takes a *run* of words, two products from each, and is then
//! widened once. Weights `w` are stored as `w + 128`, inputs `x` as they are, and two bounds on the
//! codes make the result exact:
//!
//! 1. **Pairs:** `|x₀ + x₁| ≤ 128`, beside `|x| ≤ 127`. If the two have one sign, their products
//!    add up to at most 255 × 128 in magnitude. If not, to at most 255 × 127. Neither saturates.
//! 2. **Lengths:** in a run of four words, the eight codes of a sum have a Euclidean length of at
//!    most 181, among the weights and among the inputs. By the Cauchy-Schwarz inequality,
//!    `|Σ w x| ≤ 181² < 2¹⁵`.
//!
//! The sum starts at `-128 Σ x`, and so ends at `Σ w x` modulo 2¹⁶, however often it wraps on the
//! way. By the second bound, that is `Σ w x` itself.
//!
//! Codes of 4 and 5 bits need no bounds. With the same start, they allow runs of 16 and 8 words:
//! 32 × 8 × 127 and 16 × 16 × 127 are below 2¹⁵.

use crate::simd::Simd;
use crate::simd::ops::*;

/// The words in a run of bounded codes, and the codes in them.
pub(crate) const RUN: usize = 4;
pub(crate) const RUN_CODES: usize = 4 * RUN;
pub(crate) const BIAS: i32 = 128;

/// Rounding moves each of eight codes by up to a half, and so their length by up to √2.
pub(crate) const UNROUNDED_LENGTH: f32 = 179.5;

/// Which of the bounds some codes must keep.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bounds {
    pub pairs: bool,
    pub lengths: bool,
}

impl Bounds {
    /// For a product with weights of `bits` bits, in sums of `run` words. Zero means 32-bit sums.
    #[inline(always)]
    pub const fn of_inputs(bits: usize, has_levels: bool, run: usize) -> Self {
        let pairs = (bits == 8 || has_levels) && run > 0;
        Self { pairs, lengths: pairs && run > 1 }
    }

    pub const fn of_weights(bits: usize, run: usize) -> Self {
        Self { pairs: false, ..Self::of_inputs(bits, false, run) }
    }
}

/// Given the lane-wise sum of a run's vectors: for each lane, the total of the values that meet its
/// own in a 16-bit sum.
#[inline(always)]
pub(crate) fn totals_by_sum<S: Simd>(simd: S, mut totals: S::F32) -> S::F32 {
    for distance in [1, 4, 8] {
        if distance < S::LANES {
            totals = simd.f32().add(totals, simd.swap_lanes(totals, distance));
        }
    }
    totals
}

/// For each run of `WORDS` words of `inputs`, the word that starts its two sums, given weights that
/// are stored with `bias`. `inputs` must be whole vectors and whole runs.
#[inline(always)]
pub(crate) fn write_starts<S: Simd, const WORDS: usize>(
    simd: S,
    inputs: &[i8],
    bias: i32,
    starts: &mut [i32],
) {
    let (i, halves, biases) =
        (simd.i32(), simd.i16(), simd.i32().splat(bias.wrapping_mul(0x0101_0101)));
    let words = WORDS.max(S::LANES);
    for (inputs, starts) in inputs.chunks_exact(4 * words).zip(starts.chunks_mut(words / WORDS)) {
        let mut sums = i.zero();
        for vector in inputs.chunks_exact(4 * S::LANES) {
            // SAFETY: the chunk is as long as a vector, which needs no alignment.
            sums = simd.dot_narrow(sums, biases, unsafe { i.load_ptr(vector.as_ptr().cast()) });
        }
        let mut sums = halves.neg(sums.reinterpret_cast());
        for stage in 0..WORDS.min(S::LANES).ilog2() {
            let swapped = simd.swap_lanes(sums.reinterpret_cast(), 1 << stage);
            sums = halves.add(sums, swapped.reinterpret_cast());
        }
        let lanes = sums.reinterpret_cast::<S::I32>().to_array();
        starts.iter_mut().enumerate().for_each(|(run, start)| *start = lanes[run * WORDS]);
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::quantize::{byte_scale, factor_for, to_codes};
    use crate::simd::{Avx2, Vectors};

    type Codes = [i8; 2 * RUN_CODES];

    fn rounded(simd: Avx2, values: &[f32; 2 * RUN_CODES], bounds: Bounds) -> Codes {
        to_codes(simd, values, factor_for(byte_scale(simd, values, bounds)), true).0
    }

    /// As a tile sums them, for one output.
    fn narrow_product(simd: Avx2, weights: Codes, inputs: Codes) -> i32 {
        let (i, mut starts) = (simd.i32(), [0; 2]);
        write_starts::<_, RUN>(simd, &inputs, BIAS, &mut starts);
        let weights: [i32; 2 * RUN] = bytemuck::cast(weights.map(|w| w.wrapping_add(BIAS as i8)));
        let (inputs, mut total): ([i32; 2 * RUN], _) = (bytemuck::cast(inputs), i.zero());
        for (run, start) in starts.into_iter().enumerate() {
            let add =
                |sums, k: usize| simd.dot_narrow(sums, i.splat(weights[k]), i.splat(inputs[k]));
            total = simd.add_narrow(total, (run * RUN..(run + 1) * RUN).fold(i.splat(start), add));
        }
        total.to_array()[0]
    }

    #[test]
    fn the_worst_codes_within_the_bounds_give_the_exact_sum() {
        let Some(simd) = Avx2::detect() else { return };
        let (mut rng, mut largest) = (rand_chacha::ChaCha8Rng::seed_from_u64(0), 0);
        for case in 0..20_000 {
            // Few sizes and many zeros, so that lengths and pairs lie on their bounds.
            let (density, size) = (rng.random_range(0.05..=1.0), [1.0, 1e-21, 1e15][case % 3]);
            let (jitter, negatives) = (case % 4, (case % 5) as f64 / 4.0);
            let values = std::array::from_fn(|_| {
                let sign = if rng.random_bool(negatives) { -size } else { size };
                let value = sign * (1.0 + 0.02 * jitter as f32 * rng.random::<f32>());
                if rng.random_bool(density) { value } else { 0.0 }
            });
            let inputs = rounded(simd, &values, Bounds::of_inputs(8, false, RUN));
            for aligned in [values, values.map(|x| -x), values.map(f32::abs)] {
                let weights = rounded(simd, &aligned, Bounds::of_weights(8, RUN));
                let exact =
                    weights.iter().zip(inputs).map(|(&w, x)| i32::from(w) * i32::from(x)).sum();
                assert_eq!(narrow_product(simd, weights, inputs), exact, "{weights:?} {inputs:?}");
                largest = exact.abs().max(largest);
            }
        }
        // All four sums came within 3% of overflowing at once.
        assert!(largest > 4 * 31_800, "{largest}");
    }
}
