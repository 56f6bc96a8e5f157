//! A softmax that is taken a page at a time.
//!
//! A page's weights are relative to a power of two near its own largest, so they depend on no other
//! page, and can be worked out on any thread. Only adding the pages up has an order.

use super::entry::Entry;
use super::{PAGE_TOKENS, PageRow};
use crate::logits::exp2_up_to_half;
use crate::simd::ops::*;
use crate::simd::{MAX_LANES, Simd};

/// One query's weights over one page or several.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Mass {
    /// Their sum, by lane. Lanes line up with positions, so it does not depend on the batch.
    totals: [f32; MAX_LANES],
    /// The power of two that they are relative to. A whole number.
    exponent: f32,
    /// For one page: what the products of its entries are to be multiplied by.
    pub scale: f32,
}

impl Mass {
    pub const NONE: Self = Self { totals: [0.0; MAX_LANES], exponent: f32::MIN, scale: 0.0 };
    pub const SPOILT: Self = Self { totals: [f32::NAN; MAX_LANES], ..Self::NONE };

    /// Adds `page` to this, and returns the factor with which its products join those `gathered`.
    #[inline(always)]
    pub fn add<S: Simd>(&mut self, simd: S, page: &Self, gathered: &mut [f32]) -> f32 {
        if page.exponent > self.exponent {
            let factor = power_of_two(self.exponent - page.exponent);
            self.totals.iter_mut().for_each(|total| *total *= factor);
            gathered.iter_mut().for_each(|sum| *sum *= factor);
            self.exponent = page.exponent;
        }
        let (f, factor) = (simd.f32(), power_of_two(page.exponent - self.exponent));
        let totals = f.mul_add(f.load(&page.totals), f.splat(factor), f.load(&self.totals));
        f.store(totals, &mut self.totals);
        factor * page.scale
    }

    /// The sum of the weights, with that of a `sink`, which is in powers of two.
    #[inline(always)]
    pub fn total<S: Simd>(&self, simd: S, sink: Option<f32>) -> f32 {
        let of_sink = sink.map_or(0.0, |sink| libm::exp2f(sink - self.exponent));
        simd.f32().sum(simd.f32().load(&self.totals)) + of_sink
    }
}

/// For a whole `exponent` up to zero. A result too small to count is zero: subnormal numbers are slow.
#[inline(always)]
fn power_of_two(exponent: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    if exponent > -64.0 { f32::from_bits((exponent + ROUNDER).to_bits() << 23) } else { 0.0 }
}

/// Turns some queries' scores for one page, in powers of two, into the weights of its values' entries.
///
/// The steps have loops of their own: together they are too long a chain for the CPU to overlap rows.
#[inline(always)]
pub(super) fn weigh<S: Simd, E: Entry>(
    simd: S,
    rows: &mut [PageRow],
    masses: &mut [Mass],
    value_scales: &PageRow,
) {
    let f = simd.f32();
    for (row, mass) in rows.iter().zip(&mut *masses) {
        let mut max = f.load(row);
        for at in (S::LANES..PAGE_TOKENS).step_by(S::LANES) {
            max = f.max(max, f.load(&row[at..]));
        }
        mass.exponent = simd.max_lane(f.round_ties_even(max));
    }
    for (row, mass) in rows.iter_mut().zip(&mut *masses) {
        let (exponent, mut totals) = (f.splat(mass.exponent), f.zero());
        for at in (0..PAGE_TOKENS).step_by(S::LANES) {
            let is_rough = size_of::<E>() == 1;
            let weights = exp2_up_to_half(simd, f.sub(f.load(&row[at..]), exponent), is_rough);
            totals = if at == 0 { weights } else { f.add(totals, weights) };
            f.store(f.mul(weights, f.load(&value_scales[at..])), &mut row[at..]);
        }
        f.store(totals, &mut mass.totals);
    }
    for (row, mass) in rows.iter_mut().zip(masses) {
        mass.scale = E::encode_weights(simd, row);
    }
}
