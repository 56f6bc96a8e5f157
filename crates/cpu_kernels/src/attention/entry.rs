//! The number formats of attention: f32, and 16- or 8-bit integers with a scale per vector.
//!
//! 16-bit integers take no more room than f16 and are at least as precise, and CPUs multiply them
//! twice as fast as floats. 8-bit ones halve the room and the time again. In every format, the
//! operands of a product are 32-bit words.

use super::product::{Bytes, BytesByWeights, Floats, Multiply, Pairs};
use super::{PAGE_TOKENS, PageRow};
use crate::all_finite;
use crate::narrow::{self, Bounds, RUN, RUN_CODES};
use crate::quantize::{byte_scale, factor_for, rotate, to_codes};
use crate::simd::ops::*;
use crate::simd::{Simd, load_or};
use crate::tile::with_const;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryType {
    F32,
    I16,
    I8,
}

impl EntryType {
    /// The words that hold `entries` entries, in whole runs.
    #[inline(always)]
    pub(super) fn words(self, entries: usize) -> usize {
        let words = match self {
            Self::F32 => entries,
            Self::I16 => entries.div_ceil(2),
            Self::I8 => entries.div_ceil(4),
        };
        words.next_multiple_of(RUN)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Query,
    Key,
    Value,
}

pub(super) trait Entry: bytemuck::Pod + Send + Sync {
    const PER_WORD: usize = 4 / size_of::<Self>();
    type ByKeys: Multiply;
    type ByValues: Multiply;

    /// Writes `vector`, which it may overwrite, as entries, and returns their scale. The entries are
    /// finite; the scale is not if the vector is not.
    ///
    /// `vector` is padded with zeros to whole runs, and `out` has a word for each padded dimension.
    fn encode<S: Simd>(simd: S, role: Role, vector: &mut [f32], out: &mut [Self]) -> f32;

    /// Turns one page of softmax weights into entries, in place, and returns their scale.
    fn encode_weights<S: Simd>(simd: S, weights: &mut PageRow) -> f32;

    /// Its bits, at the low end of a word.
    fn bits(self) -> u32;

    /// `word` with `self` as its entry number `index`. Whole words vectorise, where writes to their
    /// parts do not.
    #[inline(always)]
    fn placed_in(self, word: i32, index: usize) -> i32 {
        let width = 32 / Self::PER_WORD;
        let mask = u32::MAX >> (32 - width) << (width * index);
        (word.cast_unsigned() & !mask | self.bits() << (width * index)).cast_signed()
    }
}

/// [`dispatch`](crate::isa::dispatch), with `$entry` as the type that `$kind` names.
macro_rules! with_entry {
    ($isa:expr, $kind:expr, |$simd:ident, $entry:ident| $body:expr) => {
        match $kind {
            super::EntryType::F32 => with_entry!(@f32, $isa, |$simd, $entry| $body),
            super::EntryType::I16 => with_entry!(@i16, $isa, |$simd, $entry| $body),
            super::EntryType::I8 => with_entry!(@i8, $isa, |$simd, $entry| $body),
        }
    };
    (@$type:ty, $isa:expr, |$simd:ident, $entry:ident| $body:expr) => {{
        type $entry = $type;
        $crate::isa::dispatch!($isa, |$simd| $body)
    }};
}
pub(super) use with_entry;

impl Entry for f32 {
    type ByKeys = Floats;
    type ByValues = Floats;

    #[inline(always)]
    fn encode<S: Simd>(_simd: S, _role: Role, vector: &mut [f32], out: &mut [f32]) -> f32 {
        if all_finite(vector) {
            out[..vector.len()].copy_from_slice(vector);
            1.0
        } else {
            out.fill(0.0);
            f32::NAN
        }
    }

    #[inline(always)]
    fn encode_weights<S: Simd>(_simd: S, _weights: &mut PageRow) -> f32 {
        1.0
    }

    #[inline(always)]
    fn bits(self) -> u32 {
        self.to_bits()
    }
}

/// Vectors are scaled to this length, and a page's weights to this sum. Either product is then
/// about 2³⁰ at most, so its 32-bit sum cannot overflow.
const FULL_SCALE: f32 = i16::MAX as f32;
/// Smaller, and a factor that scales it up would overflow.
const NEGLIGIBLE: f32 = 1e-30;

impl Entry for i16 {
    type ByKeys = Pairs;
    type ByValues = Pairs;

    #[inline(always)]
    fn encode<S: Simd>(simd: S, _role: Role, vector: &mut [f32], out: &mut [i16]) -> f32 {
        let (f, mut squares) = (simd.f32(), simd.f32().zero());
        for chunk in vector.chunks_exact(S::LANES) {
            let x = f.load(chunk);
            squares = f.mul_add(x, x, squares);
        }
        let length = f.sum(squares).sqrt();
        for (chunk, out) in vector.chunks(S::WIDTH).zip(out.chunks_mut(S::WIDTH)) {
            simd.i16().store(round_pair(simd, chunk, length), out);
        }
        length * FULL_SCALE.recip()
    }

    #[inline(always)]
    fn encode_weights<S: Simd>(simd: S, weights: &mut PageRow) -> f32 {
        let (f, mut sums) = (simd.f32(), simd.f32().zero());
        for chunk in weights.chunks_exact(S::LANES) {
            sums = f.add(sums, f.load(chunk));
        }
        let sum = f.sum(sums);
        for pair in 0..PAGE_TOKENS / S::WIDTH {
            let entries = round_pair(simd, &weights[pair * S::WIDTH..], sum);
            simd.i16().store(entries, &mut bytemuck::cast_slice_mut(weights)[pair * S::WIDTH..]);
        }
        sum * FULL_SCALE.recip()
    }

    #[inline(always)]
    fn bits(self) -> u32 {
        self.cast_unsigned().into()
    }
}

/// The first two vectors of `values`, rounded so that `full` becomes [`FULL_SCALE`].
#[inline(always)]
fn round_pair<S: Simd>(simd: S, values: &[f32], full: f32) -> S::I16 {
    let (f, factor) = (simd.f32(), simd.f32().splat(FULL_SCALE / full.max(NEGLIGIBLE)));
    let low = f.mul(load_or(simd, values, 0.0), factor);
    let high = f.mul(load_or(simd, values.get(S::LANES..).unwrap_or(&[]), 0.0), factor);
    simd.i32().narrow_saturate(f.to_int_round(low), f.to_int_round(high))
}

/// Keys are a product's weights and queries its inputs, as in a linear layer: both are rotated, and
/// keep the [bounds](crate::narrow). The second half of `out` gets the starts of a query's sums.
///
/// Values are signed, and softmax weights unsigned.
impl Entry for i8 {
    type ByKeys = Bytes;
    type ByValues = BytesByWeights;

    #[inline(always)]
    fn encode<S: Simd>(simd: S, role: Role, vector: &mut [f32], out: &mut [i8]) -> f32 {
        let rotated = 1 << vector.len().trailing_zeros().min(6);
        if role != Role::Value {
            with_const!(GROUP = rotated, [16, 32, 64], rotate::<S, GROUP>(simd, vector));
        }
        let scale = match role {
            Role::Query => byte_scale(simd, vector, Bounds::of_inputs(8, false, RUN)),
            Role::Key => byte_scale(simd, vector, Bounds::of_weights(8, RUN)),
            Role::Value => byte_scale(simd, vector, Bounds::default()),
        };
        let (codes, starts) = out.split_at_mut(out.len() / 2);
        let (factor, mut total) = (factor_for(scale), 0i32);
        for (run, codes) in vector.as_chunks::<RUN_CODES>().0.iter().zip(codes.as_chunks_mut().0) {
            let sum;
            (*codes, sum) = to_codes(simd, run, factor, true);
            total = total.wrapping_add(sum);
        }
        let bias = if S::NARROW_SUMS { narrow::BIAS } else { S::BYTE_BIAS };
        let (codes, starts) =
            (&mut codes[..vector.len().next_multiple_of(32)], bytemuck::cast_slice_mut(starts));
        match role {
            Role::Query if S::NARROW_SUMS => {
                narrow::write_starts::<S, RUN>(simd, codes, bias, starts)
            }
            Role::Query => starts[0] = total.wrapping_mul(-bias),
            Role::Key => codes.iter_mut().for_each(|code| *code = code.wrapping_add(bias as i8)),
            Role::Value => {}
        }
        if role == Role::Query { scale / rotated as f32 } else { scale }
    }

    #[inline(always)]
    fn encode_weights<S: Simd>(simd: S, weights: &mut PageRow) -> f32 {
        let (f, mut reach) = (simd.f32(), simd.f32().splat(NEGLIGIBLE));
        for run in weights.as_chunks::<RUN_CODES>().0 {
            let mut own = f.load(run);
            for at in (S::LANES..RUN_CODES).step_by(S::LANES) {
                let next = f.load(&run[at..]);
                own = if S::NARROW_SUMS { f.add(own, next) } else { f.max(own, next) };
            }
            reach =
                f.max(reach, if S::NARROW_SUMS { narrow::totals_by_sum(simd, own) } else { own });
        }
        // The eight weights of a 16-bit sum round to at most 254 + 4, and 258 × 127 is below 2¹⁵.
        let limit = if S::NARROW_SUMS || S::BYTE_BIAS != 0 { 254.0 } else { 127.0 };
        let reach = simd.max_lane(reach);
        let codes = to_codes(simd, weights, limit / reach, false).0;
        bytemuck::cast_slice_mut(weights)[..PAGE_TOKENS].copy_from_slice(&codes);
        reach * (1.0 / limit)
    }

    #[inline(always)]
    fn bits(self) -> u32 {
        self.cast_unsigned().into()
    }
}
