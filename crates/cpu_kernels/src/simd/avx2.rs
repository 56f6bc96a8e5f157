//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

use std::arch::asm;
use std::arch::x86_64::*;

use rten_simd::isa::Avx2Isa;

use super::{Simd, Token};

/// Hides a running sum from the optimiser, which would otherwise turn each chain of integer
/// additions into a tree and spill its branches.
#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut sums: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

#[derive(Clone, Copy)]
pub(crate) struct Avx2(Avx2Isa);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let has_rest = is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        Avx2Isa::new().filter(|_| has_rest).map(Self)
    }
}

impl Token for Avx2 {
    type Inner = Avx2Isa;

    #[inline(always)]
    fn inner(self) -> Avx2Isa {
        self.0
    }
}

impl Simd for Avx2 {
    const INT_ROWS: usize = 4;
    const NARROW_SUMS: bool = true;

    #[inline(always)]
    fn dot_bytes(
        self,
        sums: Self::I32,
        weights: Self::I32,
        inputs: Self::I32,
        _step: usize,
    ) -> Self::I32 {
        // The multiply is unsigned by signed and saturates at 16 bits. With the weights' signs
        // moved onto the inputs, a pair of products is at most 2 × 128 × 127, which fits.
        // SAFETY: `self` proves AVX2.
        let pairs = unsafe {
            _mm256_maddubs_epi16(_mm256_abs_epi8(weights.0), _mm256_sign_epi8(inputs.0, weights.0))
        };
        self.add_narrow(sums, pairs.into())
    }

    #[inline(always)]
    fn dot_narrow(self, sums: Self::I32, unsigned: Self::I32, signed: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX2.
        unsafe { pin(_mm256_add_epi16(sums.0, _mm256_maddubs_epi16(unsigned.0, signed.0))) }.into()
    }

    #[inline(always)]
    fn pack_bytes(self, [a, b, c, d]: [Self::I32; 4], signed: bool) -> Self::I32 {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let (low, high) = (_mm256_packs_epi32(a.0, b.0), _mm256_packs_epi32(c.0, d.0));
            let bytes =
                if signed { _mm256_packs_epi16(low, high) } else { _mm256_packus_epi16(low, high) };
            // Packing keeps the vectors' halves apart.
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
        .into()
    }

    #[inline(always)]
    fn look_up(self, table: Self::I32, indices: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX2.
        unsafe { _mm256_shuffle_epi8(table.0, indices.0) }.into()
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Self::I32, left: Self::I32, right: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX2.
        unsafe { pin(_mm256_add_epi32(sums.0, _mm256_madd_epi16(left.0, right.0))) }.into()
    }

    #[inline(always)]
    fn swap_lanes(self, x: Self::F32, distance: usize) -> Self::F32 {
        // SAFETY: `self` proves AVX.
        unsafe {
            match distance {
                1 => _mm256_permute_ps::<0b10_11_00_01>(x.0),
                2 => _mm256_permute_ps::<0b01_00_11_10>(x.0),
                _ => _mm256_permute2f128_ps::<1>(x.0, x.0),
            }
        }
        .into()
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
