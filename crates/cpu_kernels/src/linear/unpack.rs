//! From a panel's bytes to the vectors that a tile multiplies. `layout` says where they lie.

use std::cell::RefCell;

use half::{bf16, f16};

use super::float_tile::Stored;
use super::layout::{Coding, STRIPE, STRIPE_INPUTS, high_bits_at};
use super::{CodeFormat, FloatType};
use crate::Isa;
use crate::isa::dispatch;
use crate::simd::ops::*;
use crate::simd::{MAX_LANES, Simd};
use crate::tile::{Line, load_words};

thread_local! {
    static BYTES: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// Reads codes of `BITS` bits, which with `LEVELS` are indices into a table.
#[derive(Clone, Copy)]
pub(super) struct Codes<S: Simd, const BITS: usize, const LEVELS: bool> {
    simd: S,
    table: S::I32,
}

impl<S: Simd, const BITS: usize, const LEVELS: bool> Codes<S, BITS, LEVELS> {
    /// Where the dot product takes whole unsigned bytes, upper nibbles are left unpacked: their
    /// sum is that of the bytes less that of the lower nibbles, which the tile works out per group.
    pub const STAY_PACKED: bool = BITS == 4 && !LEVELS && S::BYTE_BIAS != 0;
    /// The size of a stripe, for all outputs.
    pub const STRIPE_WORDS: usize = STRIPE * S::WIDTH * BITS / 8;

    #[inline(always)]
    pub fn new(simd: S, coding: Coding) -> Self {
        let mut table = [0; MAX_LANES];
        if let Some(levels) = coding.format.levels.filter(|_| LEVELS) {
            let biased = levels.map(|level| (i32::from(level) + coding.bias) as u8);
            table = bytemuck::cast([biased; MAX_LANES / 4]);
        }
        Self { simd, table: simd.i32().load(&table) }
    }

    /// Word number `step` of a stripe, for the two halves of the outputs.
    ///
    /// # Safety
    /// A whole stripe must be readable at `stripe`, and `step` must lie within it.
    #[inline(always)]
    pub unsafe fn load(self, stripe: *const i32, step: usize) -> [S::I32; 2] {
        let (simd, i) = (self.simd, self.simd.i32());
        if BITS == 8 {
            // SAFETY: the caller's promise.
            return unsafe { load_words(simd, stripe.add(step * S::WIDTH)) };
        }
        // SAFETY: the caller's promise.
        let packed = unsafe { i.load_ptr(stripe.add(step * S::LANES)) };
        let nibble = i.splat(0x0f0f_0f0f);
        let upper =
            if Self::STAY_PACKED { packed } else { i.and(i.shift_right::<4>(packed), nibble) };
        let mut codes = [i.and(packed, nibble), upper];
        for half in 0..2 {
            if LEVELS {
                codes[half] = simd.look_up(self.table, codes[half]);
            } else if BITS > 4 {
                let (word, shift) = high_bits_at(BITS, step, half);
                // SAFETY: the caller's promise.
                let high = unsafe { i.load_ptr(stripe.add((STRIPE + word) * S::LANES)) };
                let mask = i.splat(0x1010_1010 * ((1 << (BITS - 4)) - 1));
                codes[half] = i.or(codes[half], i.and(move_to_bit_four(simd, high, shift), mask));
            }
        }
        codes
    }
}

/// Lends a copy of `panel` with a byte for each code. The headers and the bias are as they were.
pub(super) fn with_bytes<const BITS: usize, const LEVELS: bool, const GROUP: usize>(
    isa: Isa,
    coding: Coding,
    panel: &[u8],
    read: impl FnOnce(&[u8]),
) {
    let format = coding.format;
    let len = panel.len() / format.block_bytes() * (format.header_bytes() + format.block());
    BYTES.with_borrow_mut(|lines| {
        let bytes = bytemuck::cast_slice_mut(Line::floats(lines, len / 4));
        dispatch!(isa, |simd| unpack::<_, BITS, LEVELS, GROUP>(simd, coding, panel, bytes));
        read(bytes)
    })
}

#[inline(always)]
fn unpack<S: Simd, const BITS: usize, const LEVELS: bool, const GROUP: usize>(
    simd: S,
    coding: Coding,
    panel: &[u8],
    bytes: &mut [u8],
) {
    assert!(!Codes::<S, BITS, LEVELS>::STAY_PACKED);
    let (format, codes) =
        (coding.constant::<BITS, GROUP>(), Codes::<S, BITS, LEVELS>::new(simd, coding));
    let header = format.header_bytes() * S::WIDTH;
    let blocks = panel.chunks_exact(format.block_bytes() * S::WIDTH);
    for (from, to) in blocks.zip(bytes.chunks_exact_mut(header + format.block() * S::WIDTH)) {
        to[..header].copy_from_slice(&from[..header]);
        let stripes = from[header..].chunks_exact(4 * Codes::<S, BITS, LEVELS>::STRIPE_WORDS);
        for (from, to) in stripes.zip(to[header..].chunks_exact_mut(STRIPE_INPUTS * S::WIDTH)) {
            for step in 0..STRIPE {
                // SAFETY: each chunk is a whole stripe, before and after.
                unsafe {
                    let (words, to) = (codes.load(from.as_ptr().cast(), step), to.as_mut_ptr());
                    simd.i32().store_ptr(words[0], to.cast::<i32>().add(step * S::WIDTH));
                    simd.i32()
                        .store_ptr(words[1], to.cast::<i32>().add(step * S::WIDTH + S::LANES));
                }
            }
        }
    }
}

/// `bit` is a constant once the tile's loops are unrolled.
#[inline(always)]
fn move_to_bit_four<S: Simd>(simd: S, words: S::I32, bit: usize) -> S::I32 {
    let i = simd.i32();
    match bit {
        0 => i.shift_left::<4>(words),
        1 => i.shift_left::<3>(words),
        2 => i.shift_left::<2>(words),
        3 => i.shift_left::<1>(words),
        4 => words,
        5 => i.shift_right::<1>(words),
        6 => i.shift_right::<2>(words),
        _ => i.shift_right::<3>(words),
    }
}

/// The scales (`factor` 0) or offsets (1) of a block's group number `group`.
///
/// # Safety
/// A block's header must be readable at `header`, and have that group and that factor.
#[inline(always)]
pub(super) unsafe fn load_factors<S: Simd>(
    simd: S,
    format: CodeFormat,
    header: *const u8,
    (group, factor): (usize, usize),
) -> [S::F32; 2] {
    let first = factor * S::WIDTH;
    // SAFETY: the caller's promise.
    unsafe {
        let factors = match format.scales {
            FloatType::F16 => f16::load_pair(simd, header.cast::<f16>().add(first)),
            FloatType::Bf16 => bf16::load_pair(simd, header.cast::<bf16>().add(first)),
            FloatType::F32 => f32::load_pair(simd, header.cast::<f32>().add(first)),
        };
        if !format.has_multipliers {
            return factors;
        }
        let at = header.add(format.multiplier_at(group, factor) * S::WIDTH);
        let multipliers = i8::load_pair(simd, at.cast());
        [simd.f32().mul(factors[0], multipliers[0]), simd.f32().mul(factors[1], multipliers[1])]
    }
}
