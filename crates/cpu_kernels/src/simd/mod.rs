//! The few vector operations that differ by instruction set and that `rten-simd` lacks.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod avx_vnni;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod vectors;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
use vectors::Token;
pub(crate) use vectors::Vectors;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx_vnni::AvxVnni, avx2::Avx2, avx512::Avx512};

/// `rten-simd`'s operations, for kernels to import at once.
pub(crate) mod ops {
    pub(crate) use rten_simd::Simd as _;
    pub(crate) use rten_simd::ops::*;
}
use ops::*;

/// An instruction set. Each one's only constructor detects it, so holding a value proves that the
/// CPU has every feature that `dispatch!` enables for it.
pub(crate) trait Simd: Vectors {
    /// 32-bit lanes in a vector.
    const LANES: usize = size_of::<Self::F32>() / 4;
    /// The outputs in one tile: two vectors, one output per lane, so nothing sums across lanes.
    const WIDTH: usize = 2 * Self::LANES;
    /// The most rows in an integer tile; more would spill its sums out of the registers.
    const INT_ROWS: usize;
    /// Added to 8-bit weight codes at packing, where `dot_bytes` takes them unsigned.
    const BYTE_BIAS: i32 = 0;
    /// Whether products of bytes are quicker in [16-bit sums](crate::narrow).
    const NARROW_SUMS: bool = false;
    /// Whether linear layers multiply two rows at once, with [`Self::dot_two_by_two`].
    const PAIRS_ROWS: bool = false;

    /// Word number `step` of sixteen input bytes, in the form that `dot_bytes` takes. By default
    /// that is the word in every lane.
    ///
    /// # Safety
    /// Sixteen bytes must be readable at `inputs`, and `step` must be below 4.
    #[inline(always)]
    unsafe fn load_inputs(self, inputs: *const i8, step: usize) -> Self::I32 {
        // SAFETY: the caller's promise.
        self.i32().splat(unsafe { inputs.cast::<i32>().add(step).read_unaligned() })
    }

    /// Adds to each lane the dot product of its four weight bytes and the four input bytes that
    /// were loaded for `step`. Inputs lie within ±127.
    fn dot_bytes(
        self,
        sums: Self::I32,
        weights: Self::I32,
        inputs: Self::I32,
        step: usize,
    ) -> Self::I32;

    /// Adds to each 16-bit half of a lane the dot product of its two bytes in `unsigned` and in
    /// `signed`. That product saturates, and the sum wraps. Only with `NARROW_SUMS`.
    #[inline(always)]
    fn dot_narrow(self, _sums: Self::I32, _unsigned: Self::I32, _signed: Self::I32) -> Self::I32 {
        unreachable!("no 16-bit sums")
    }

    /// Adds to lane `2 * a + b` the dot product of the signed bytes in half `a` of `left` and in half
    /// `b` of `right`. Only with `PAIRS_ROWS`.
    #[inline(always)]
    fn dot_two_by_two(self, _sums: Self::I32, _left: Self::I32, _right: Self::I32) -> Self::I32 {
        unreachable!("no product of matrices")
    }

    /// The lower halves of two vectors, and their upper halves. Only with `PAIRS_ROWS`.
    #[inline(always)]
    fn transpose_halves(self, _vectors: [Self::I32; 2]) -> [Self::I32; 2] {
        unreachable!("no product of matrices")
    }

    /// Adds to each lane of `sums` its two halves in `narrow`.
    #[inline(always)]
    fn add_narrow(self, sums: Self::I32, narrow: Self::I32) -> Self::I32 {
        self.dot_pairs(sums, narrow, self.i32().splat(0x0001_0001))
    }

    /// The lanes of four vectors, in order, as bytes. They must fit `signed` ones, or unsigned ones.
    #[inline(always)]
    fn pack_bytes(self, vectors: [Self::I32; 4], _signed: bool) -> Self::I32 {
        let mut words = [0; MAX_LANES];
        let bytes = bytemuck::cast_slice_mut::<i32, i8>(&mut words);
        for vector in 0..4 {
            let lanes = vectors[vector].to_array();
            for lane in 0..Self::LANES {
                bytes[vector * Self::LANES + lane] = lanes[lane] as i8;
            }
        }
        self.i32().load(&words)
    }

    /// Replaces each byte of `indices`, which is below 16, by that byte of `table`. The table's
    /// sixteen bytes are repeated to fill the vector.
    fn look_up(self, table: Self::I32, indices: Self::I32) -> Self::I32;

    /// Adds to each lane the dot product of its two 16-bit halves in `left` and in `right`.
    fn dot_pairs(self, sums: Self::I32, left: Self::I32, right: Self::I32) -> Self::I32;

    /// Exchanges each lane `i` with lane `i ^ distance`, for a power of two below `LANES`.
    #[inline(always)]
    fn swap_lanes(self, x: Self::F32, distance: usize) -> Self::F32 {
        let (lanes, mut swapped) = (x.to_array(), [0.0; MAX_LANES]);
        for lane in 0..Self::LANES {
            swapped[lane] = lanes[lane ^ distance];
        }
        self.f32().load(&swapped)
    }

    /// The largest lane. Unspecified if one is NaN.
    #[inline(always)]
    fn max_lane(self, mut x: Self::F32) -> f32 {
        for stage in 0..Self::LANES.ilog2() {
            x = self.f32().max(x, self.swap_lanes(x, 1 << stage));
        }
        x.to_array()[0]
    }

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}
}

/// Defines a VNNI dot product as assembly, which stays whole and in its place. Given the intrinsics,
/// the compiler splits one in two, and loads the other's operands so early that they spill.
#[cfg(target_arch = "x86_64")]
macro_rules! dot_product {
    ($name:ident, $encoding:literal, $features:literal, $vector:ty, $register:ident) => {
        #[inline]
        #[target_feature(enable = $features)]
        fn $name(mut sums: $vector, left: $vector, right: $vector) -> $vector {
            // SAFETY: the instruction touches only these registers.
            unsafe {
                std::arch::asm!(
                    concat!($encoding, stringify!($name), " {}, {}, {}"),
                    inout($register) sums,
                    in($register) left,
                    in($register) right,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}
#[cfg(target_arch = "x86_64")]
use dot_product;

pub(crate) const MAX_LANES: usize = 16;

/// The vector at the start of `values`, filled up with `fill` if they run out.
#[inline(always)]
pub(crate) fn load_or<S: Simd>(simd: S, values: &[f32], fill: f32) -> S::F32 {
    let f = simd.f32();
    if values.len() >= S::LANES {
        return f.load(values);
    }
    if values.is_empty() {
        // A masked load from a dangling pointer is legal, but very slow.
        return f.splat(fill);
    }
    let (head, mask) = f.load_pad(values);
    f.select(head, f.splat(fill), mask)
}

/// Stores as much of `x` as `out` has room for.
#[inline(always)]
pub(crate) fn store_clipped<S: Simd>(simd: S, x: S::F32, out: &mut [f32]) {
    if out.len() >= S::LANES {
        simd.f32().store(x, out);
    } else {
        let room = out.len();
        out.copy_from_slice(&x.to_array().as_ref()[..room]);
    }
}
