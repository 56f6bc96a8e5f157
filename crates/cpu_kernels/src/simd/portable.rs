//! Plain Rust on arrays of four lanes, for any CPU. Its bytes are VNNI's, so that any machine
//! tests the paths that those take.

use rten_simd::isa::GenericIsa;

use super::ops::*;
use super::{Simd, Token, Vectors};

#[derive(Clone, Copy)]
pub(crate) struct Portable(GenericIsa);

impl Portable {
    pub fn new() -> Self {
        Self(GenericIsa::new())
    }
}

impl Token for Portable {
    type Inner = GenericIsa;

    #[inline(always)]
    fn inner(self) -> GenericIsa {
        self.0
    }
}

impl Simd for Portable {
    const INT_ROWS: usize = 2;
    const BYTE_BIAS: i32 = 128;

    #[inline(always)]
    fn dot_bytes(
        self,
        sums: Self::I32,
        weights: Self::I32,
        inputs: Self::I32,
        _step: usize,
    ) -> Self::I32 {
        let weights = weights.reinterpret_cast::<<GenericIsa as rten_simd::Isa>::U8>().to_array();
        let inputs = inputs.reinterpret_cast::<<GenericIsa as rten_simd::Isa>::I8>().to_array();
        let mut sums = sums.to_array();
        for byte in 0..weights.len() {
            sums[byte / 4] += i32::from(weights[byte]) * i32::from(inputs[byte]);
        }
        self.i32().load(&sums)
    }

    #[inline(always)]
    fn look_up(self, table: Self::I32, indices: Self::I32) -> Self::I32 {
        let table: [u8; 16] = bytemuck::cast(table.to_array());
        let indices: [u8; 16] = bytemuck::cast(indices.to_array());
        let found: [i32; 4] = bytemuck::cast(indices.map(|index| table[usize::from(index & 15)]));
        self.i32().load(&found)
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Self::I32, left: Self::I32, right: Self::I32) -> Self::I32 {
        let left = left.reinterpret_cast::<Self::I16>().to_array();
        let right = right.reinterpret_cast::<Self::I16>().to_array();
        let mut sums = sums.to_array();
        for half in 0..left.len() {
            sums[half / 2] =
                sums[half / 2].wrapping_add(i32::from(left[half]) * i32::from(right[half]));
        }
        self.i32().load(&sums)
    }
}
