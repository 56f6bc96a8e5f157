//! NEON with the dot-product extension, and optionally that for matrices: 32 registers of 4 lanes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use rten_simd::isa::ArmNeonIsa;

use super::{Simd, Token};

/// Each lane of `left` times lane `LANE` of `right`. Assembly, since the intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const LANE: usize>(mut sums: int32x4_t, left: int32x4_t, right: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sums,
            in(vreg) left,
            in(vreg) right,
            const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, left: int32x4_t, right: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums,
            in(vreg) left,
            in(vreg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[derive(Clone, Copy)]
pub(crate) struct Neon<const I8MM: bool>(ArmNeonIsa);

impl<const I8MM: bool> Neon<I8MM> {
    pub fn detect() -> Option<Self> {
        let is_present = is_aarch64_feature_detected!("dotprod")
            && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        ArmNeonIsa::new().filter(|_| is_present).map(Self)
    }
}

impl<const I8MM: bool> Token for Neon<I8MM> {
    type Inner = ArmNeonIsa;

    #[inline(always)]
    fn inner(self) -> ArmNeonIsa {
        self.0
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    const INT_ROWS: usize = 6;
    const PAIRS_ROWS: bool = I8MM;

    /// All four words, which one load brings and the compiler keeps for the other steps.
    #[inline(always)]
    unsafe fn load_inputs(self, inputs: *const i8, _step: usize) -> int32x4_t {
        // SAFETY: the caller's promise.
        unsafe { vreinterpretq_s32_s8(vld1q_s8(inputs)) }
    }

    #[inline(always)]
    fn dot_bytes(
        self,
        sums: int32x4_t,
        weights: int32x4_t,
        inputs: int32x4_t,
        step: usize,
    ) -> int32x4_t {
        // SAFETY: `self` proves the extension.
        unsafe {
            match step {
                0 => sdot::<0>(sums, weights, inputs),
                1 => sdot::<1>(sums, weights, inputs),
                2 => sdot::<2>(sums, weights, inputs),
                _ => sdot::<3>(sums, weights, inputs),
            }
        }
    }

    #[inline(always)]
    fn dot_two_by_two(self, sums: int32x4_t, left: int32x4_t, right: int32x4_t) -> int32x4_t {
        assert!(I8MM);
        // SAFETY: `self` proves the extension.
        unsafe { smmla(sums, left, right) }
    }

    #[inline(always)]
    fn transpose_halves(self, vectors: [int32x4_t; 2]) -> [int32x4_t; 2] {
        // SAFETY: every AArch64 CPU has NEON.
        unsafe {
            let (a, b) = (vreinterpretq_s64_s32(vectors[0]), vreinterpretq_s64_s32(vectors[1]));
            [vreinterpretq_s32_s64(vzip1q_s64(a, b)), vreinterpretq_s32_s64(vzip2q_s64(a, b))]
        }
    }

    #[inline(always)]
    fn look_up(self, table: int32x4_t, indices: int32x4_t) -> int32x4_t {
        // SAFETY: every AArch64 CPU has NEON.
        unsafe {
            vreinterpretq_s32_u8(vqtbl1q_u8(
                vreinterpretq_u8_s32(table),
                vreinterpretq_u8_s32(indices),
            ))
        }
    }

    #[inline(always)]
    fn swap_lanes(self, x: float32x4_t, distance: usize) -> float32x4_t {
        // SAFETY: every AArch64 CPU has NEON.
        unsafe { if distance == 1 { vrev64q_f32(x) } else { vextq_f32::<2>(x, x) } }
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Self::I32, left: Self::I32, right: Self::I32) -> Self::I32 {
        // SAFETY: every AArch64 CPU has NEON.
        unsafe {
            let low = vmlal_s16(sums, vmovn_s32(left), vmovn_s32(right));
            vmlal_s16(low, vshrn_n_s32::<16>(left), vshrn_n_s32::<16>(right))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }
}
