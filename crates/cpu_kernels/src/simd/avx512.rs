//! AVX-512 with VNNI: 32 registers of 16 lanes, and a dot product of bytes in one instruction.

use std::arch::x86_64::*;

use rten_simd::isa::Avx512Isa;

use super::{Simd, Token, dot_product};

dot_product!(vpdpbusd, "", "avx512f,avx512vnni", __m512i, zmm_reg);
dot_product!(vpdpwssd, "", "avx512f,avx512vnni", __m512i, zmm_reg);

#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx512Isa);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let has_rest = is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("f16c");
        Avx512Isa::new().filter(|_| has_rest).map(Self)
    }
}

impl Token for Avx512 {
    type Inner = Avx512Isa;

    #[inline(always)]
    fn inner(self) -> Avx512Isa {
        self.0
    }
}

impl Simd for Avx512 {
    const INT_ROWS: usize = 6;
    const BYTE_BIAS: i32 = 128;

    #[inline(always)]
    fn dot_bytes(
        self,
        sums: Self::I32,
        weights: Self::I32,
        inputs: Self::I32,
        _step: usize,
    ) -> Self::I32 {
        // SAFETY: `self` proves VNNI.
        unsafe { vpdpbusd(sums.0, weights.0, inputs.0) }.into()
    }

    #[inline(always)]
    fn look_up(self, table: Self::I32, indices: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX-512BW.
        unsafe { _mm512_shuffle_epi8(table.0, indices.0) }.into()
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Self::I32, left: Self::I32, right: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves VNNI.
        unsafe { vpdpwssd(sums.0, left.0, right.0) }.into()
    }

    #[inline(always)]
    fn swap_lanes(self, x: Self::F32, distance: usize) -> Self::F32 {
        // SAFETY: `self` proves AVX-512F.
        unsafe {
            match distance {
                1 => _mm512_permute_ps::<0b10_11_00_01>(x.0),
                2 => _mm512_permute_ps::<0b01_00_11_10>(x.0),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(x.0, x.0),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(x.0, x.0),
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
