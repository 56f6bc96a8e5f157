//! The passes of a softmax.

use std::f32::consts::LN_2;

use rten_simd::SimdUnaryOp;
use rten_vecmath::Exp;

use crate::Isa;
use crate::isa::dispatch;
use crate::simd::ops::*;
use crate::simd::{Simd, load_or, store_clipped};

/// Has no early exit, so that it vectorises.
#[inline(always)]
pub fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// The largest of `logits`. Unspecified if one is NaN.
pub fn max_logit(isa: Isa, logits: &[f32]) -> f32 {
    dispatch!(isa, |simd| maximum(simd, logits))
}

/// `ln Σ exp(logit)`. Not finite if a logit is NaN or +∞, or if all are -∞.
pub fn log_sum_exp(isa: Isa, logits: &[f32]) -> f32 {
    #[inline(always)]
    fn on<S: Simd>(simd: S, logits: &[f32]) -> f32 {
        let (f, max) = (simd.f32(), maximum(simd, logits));
        let mut sums = f.zero();
        for chunk in logits.chunks(S::LANES) {
            sums = f.add(sums, shifted_exp(simd, chunk, max, 1.0));
        }
        max + libm::logf(f.sum(sums))
    }
    dispatch!(isa, |simd| on(simd, logits))
}

/// Replaces each logit by `exp((logit - max) × factor)` and returns their sum.
pub fn scaled_exp(isa: Isa, logits: &mut [f32], factor: f32) -> f32 {
    dispatch!(isa, |simd| exp_in_place(simd, logits, factor))
}

#[inline(always)]
fn exp_in_place<S: Simd>(simd: S, logits: &mut [f32], factor: f32) -> f32 {
    let (f, max) = (simd.f32(), maximum(simd, logits));
    let mut sums = f.zero();
    for chunk in logits.chunks_mut(S::LANES) {
        let weights = shifted_exp(simd, chunk, max, factor);
        sums = f.add(sums, weights);
        store_clipped(simd, weights, chunk);
    }
    f.sum(sums)
}

#[inline(always)]
fn shifted_exp<S: Simd>(simd: S, logits: &[f32], max: f32, factor: f32) -> S::F32 {
    let f = simd.f32();
    let shifted = f.sub(load_or(simd, logits, f32::NEG_INFINITY), f.splat(max));
    Exp::apply(simd.base(), f.mul(shifted, f.splat(factor)))
}

#[inline(always)]
fn maximum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut max = simd.f32().splat(f32::NEG_INFINITY);
    for chunk in values.chunks(S::LANES) {
        max = simd.f32().max(max, load_or(simd, chunk, f32::NEG_INFINITY));
    }
    simd.max_lane(max)
}

/// `2^x` for `x ≤ ½`, and exactly zero from -127 down. It is within three parts in ten million, or if
/// `is_rough` one in ten thousand. The library's `exp` is slower, for the cases left out here.
#[inline(always)]
pub(crate) fn exp2_up_to_half<S: Simd>(simd: S, x: S::F32, is_rough: bool) -> S::F32 {
    /// The Taylor series of `2^fraction`, from its last term: ln(2)^n / n!
    const SERIES: [f32; 7] =
        [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, LN_2, 1.0];
    /// The cubic with the least relative error.
    const CUBIC: [f32; 4] = [0.055_171_67, 0.242_611_1, 0.693_261, 0.999_928_1];
    /// Adding it rounds to a whole number, and leaves that number's f32 exponent in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let f = simd.f32();
    let x = f.max(x, f.splat(-127.0));
    let shifted = f.add(x, f.splat(ROUNDER));
    let fraction = f.sub(x, f.sub(shifted, f.splat(ROUNDER)));
    let terms: &[f32] = if is_rough { &CUBIC } else { &SERIES };
    let mut series = f.splat(terms[0]);
    for &term in &terms[1..] {
        series = f.mul_add(series, fraction, f.splat(term));
    }
    f.mul(series, simd.i32().shift_left::<23>(shifted.reinterpret_cast()).reinterpret_cast())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn powers_of_two_are_as_close_as_promised() {
        #[inline(always)]
        fn power<S: Simd>(simd: S, x: f32, is_rough: bool) -> f64 {
            exp2_up_to_half(simd, simd.f32().splat(x), is_rough).to_array()[0].into()
        }
        for isa in Isa::available() {
            for (is_rough, tolerance) in [(false, 3e-7), (true, 1e-4)] {
                let power = |x| dispatch!(isa, |simd| power(simd, x, is_rough));
                for x in (-3000..=50).map(|step| step as f32 / 100.0) {
                    assert!((power(x) / f64::from(x).exp2() - 1.0).abs() < tolerance, "{x}");
                }
                assert_eq!([power(-127.0), power(f32::NEG_INFINITY)], [0.0; 2]);
            }
        }
    }
}
