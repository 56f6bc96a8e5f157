//! AVX2 with VNNI's dot products, as in Intel's laptops.

use std::arch::x86_64::__m256i;

use rten_simd::isa::Avx2Isa;

use super::{Avx2, Simd, Token, dot_product};

// Without the prefix they would be encoded for AVX-512.
dot_product!(vpdpbusd, "{{vex}} ", "avx2,avxvnni", __m256i, ymm_reg);
dot_product!(vpdpwssd, "{{vex}} ", "avx2,avxvnni", __m256i, ymm_reg);

#[derive(Clone, Copy)]
pub(crate) struct AvxVnni(Avx2);

impl AvxVnni {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avxvnni")).map(Self)
    }
}

impl Token for AvxVnni {
    type Inner = Avx2Isa;

    #[inline(always)]
    fn inner(self) -> Avx2Isa {
        self.0.inner()
    }
}

impl Simd for AvxVnni {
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
        // SAFETY: `self` proves AVX-VNNI.
        unsafe { vpdpbusd(sums.0, weights.0, inputs.0) }.into()
    }

    #[inline(always)]
    fn pack_bytes(self, vectors: [Self::I32; 4], signed: bool) -> Self::I32 {
        self.0.pack_bytes(vectors, signed)
    }

    #[inline(always)]
    fn look_up(self, table: Self::I32, indices: Self::I32) -> Self::I32 {
        self.0.look_up(table, indices)
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Self::I32, left: Self::I32, right: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX-VNNI.
        unsafe { vpdpwssd(sums.0, left.0, right.0) }.into()
    }

    #[inline(always)]
    fn swap_lanes(self, x: Self::F32, distance: usize) -> Self::F32 {
        self.0.swap_lanes(x, distance)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address)
    }
}
