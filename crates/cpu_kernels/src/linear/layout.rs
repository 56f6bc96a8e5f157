//! Where each weight lies in a panel.
//!
//! A float panel is `[input][output]`. A coded panel is a run of blocks, each a header and then the
//! codes of its groups. A header is `[scale per output] [offset per output, if any]`, and then
//! the same for each group's multipliers, if there are any.
//!
//! The codes are 32-bit words in `[word][output]` order, and four words make a *stripe*. A word
//! holds one output's codes for four consecutive inputs, a byte each. Below 8 bits there are half
//! as many words: the second half of the panel's outputs live in the upper nibbles of the first
//! half's. Fifth and sixth bits are packed into one or two more words at the end of each stripe.
//!
//! Where rows are multiplied in pairs, the words of a stripe are in the order of [`paired`].

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::narrow;
use crate::simd::Simd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatType {
    F32,
    F16,
    Bf16,
}

impl FloatType {
    #[inline(always)]
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Value number `index` of an array of this type.
    #[inline]
    pub fn read(self, array: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(array.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(array.as_chunks().0[index]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(array.as_chunks().0[index]).to_f32(),
        }
    }

    /// Every value of an array of this type.
    pub fn read_all(self, array: &[u8]) -> Vec<f32> {
        // A loop for each type, so that each vectorises.
        match self {
            Self::F32 => array.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
            Self::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(array).to_f32_vec(),
            Self::Bf16 => {
                array.as_chunks().0.iter().map(|&[a, b]| f32::from_le_bytes([0, 0, a, b])).collect()
            }
        }
    }

    #[inline]
    pub(super) fn write(self, array: &mut [u8], index: usize, value: f32) {
        match self {
            Self::F32 => array.as_chunks_mut().0[index] = value.to_le_bytes(),
            Self::F16 => array.as_chunks_mut().0[index] = f16::from_f32(value).to_le_bytes(),
            Self::Bf16 => array.as_chunks_mut().0[index] = bf16::from_f32(value).to_le_bytes(),
        }
    }
}

/// The words of one output in a stripe, and the inputs that they cover.
pub(super) const STRIPE: usize = 4;
pub(super) const STRIPE_INPUTS: usize = 4 * STRIPE;

/// Weights as `scale × code + offset`, with a code per weight and the rest per group.
///
/// Codes are signed, except that those below 8 bits start from zero if there are offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodeFormat {
    /// 4, 5, 6 or 8.
    pub bits: usize,
    /// Weights per group: 16 at 4 or 6 bits, or 32 at 4, 5 or 8.
    pub group: usize,
    /// The type of scales and offsets.
    pub scales: FloatType,
    pub has_offsets: bool,
    /// Whether [`Self::LONG_BLOCK`] weights share a scale and an offset, of which each of their
    /// groups takes whole multiples.
    pub has_multipliers: bool,
    /// The only values that codes take, if they are kept as 4-bit indices, in groups of 32.
    pub levels: Option<&'static [i8; 16]>,
}

impl CodeFormat {
    pub const LONG_BLOCK: usize = 256;

    /// An f16 scale for each group, and no more.
    #[inline(always)]
    pub const fn plain(bits: usize, group: usize) -> Self {
        let (has_offsets, has_multipliers) = (false, false);
        Self { bits, group, scales: FloatType::F16, has_offsets, has_multipliers, levels: None }
    }

    /// A format that holds the same weights, and can be cut after any group.
    pub fn in_short_blocks(self) -> Self {
        let scales = if self.has_multipliers { FloatType::F32 } else { self.scales };
        Self { scales, has_multipliers: false, ..self }
    }

    /// The weights of one output in a block.
    #[inline(always)]
    pub fn block(self) -> usize {
        if self.has_multipliers { Self::LONG_BLOCK } else { self.group }
    }

    /// A scale, or a scale and an offset.
    #[inline(always)]
    pub(super) fn factors(self) -> usize {
        1 + usize::from(self.has_offsets)
    }

    /// In a header, for one output: where the multiplier of a group's `factor` lies.
    #[inline(always)]
    pub(super) fn multiplier_at(self, group: usize, factor: usize) -> usize {
        (self.scales.bytes() + group) * self.factors() + factor
    }

    /// Of one block of one output.
    #[inline(always)]
    pub(super) fn header_bytes(self) -> usize {
        self.multiplier_at(if self.has_multipliers { self.block() / self.group } else { 0 }, 0)
    }

    #[inline(always)]
    pub(super) fn block_bytes(self) -> usize {
        self.header_bytes() + self.block() * self.bits / 8
    }

    /// The packed size of one output's weights.
    pub fn row_bytes(self, inputs: usize) -> usize {
        inputs.div_ceil(self.block()) * self.block_bytes()
    }
}

/// Where the bits past the fourth lie for word `step` of a stripe and one `half` of the outputs:
/// in which of the stripe's further words, and from which bit of each byte.
#[inline(always)]
pub(super) const fn high_bits_at(bits: usize, step: usize, half: usize) -> (usize, usize) {
    let first = (2 * step + half) * (bits - 4);
    (first / 8, first % 8)
}

/// Where word `step` of the output in `lane` goes, as a step and a lane, so that each vector holds
/// eight consecutive codes of two outputs: first outputs 0 and 1, then 2 and 3.
pub(super) const fn paired(step: usize, lane: usize) -> (usize, usize) {
    (step / 2 * 2 + lane / 2, lane % 2 * 2 + step % 2)
}

/// Rotation evens out a group, so ours can be twice as long as GGUF's, with half the scaling work.
pub(super) const ROTATED_GROUP: usize = 64;

/// How many words a [16-bit sum](crate::narrow) takes.
///
/// A file's codes may be of any length and have offsets, so their sums start at zero, and take as
/// many words as fit unsigned. For bytes that is one, given the bound on pairs.
pub(super) const fn run_of(bits: usize, has_levels: bool, group: usize) -> usize {
    match (bits, group) {
        (4, ROTATED_GROUP) => 16,
        (5, ROTATED_GROUP) => 8,
        (8, ROTATED_GROUP) => narrow::RUN,
        _ if bits == 8 || has_levels => 1,
        (4, 16) => 4,
        _ => 128 >> bits,
    }
}

/// A format, and how one instruction set multiplies it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Coding {
    pub format: CodeFormat,
    /// See [`run_of`]. Zero if every product goes straight to a 32-bit sum.
    pub run: usize,
    /// What is added to a code, where the multiplier takes it unsigned.
    pub bias: i32,
}

impl Coding {
    #[inline(always)]
    pub fn new<S: Simd>(_simd: S, format: CodeFormat, may_be_narrow: bool) -> Self {
        let (CodeFormat { bits, group, .. }, has_levels) = (format, format.levels.is_some());
        let run = if S::NARROW_SUMS && may_be_narrow { run_of(bits, has_levels, group) } else { 0 };
        let bias = match bits == 8 || has_levels {
            true if run > 0 => narrow::BIAS,
            true => S::BYTE_BIAS,
            false if format.has_offsets => 0,
            false => 1 << (bits - 1),
        };
        Self { format, run, bias }
    }

    /// Its format, with constants where they are known, so that a loop pays for no choice among them.
    #[inline(always)]
    pub fn constant<const BITS: usize, const GROUP: usize>(self) -> CodeFormat {
        match GROUP {
            ROTATED_GROUP => CodeFormat::plain(BITS, GROUP),
            _ => CodeFormat { bits: BITS, group: GROUP, ..self.format },
        }
    }

    /// Whether each group went through [`rotate`](crate::quantize::rotate) first.
    #[inline(always)]
    pub fn is_rotated(self) -> bool {
        self.format.group == ROTATED_GROUP
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Float(FloatType),
    Codes(Coding),
}

impl Layout {
    pub fn row_bytes(self, inputs: usize) -> usize {
        match self {
            Self::Float(float) => inputs * float.bytes(),
            Self::Codes(coding) => coding.format.row_bytes(inputs),
        }
    }
}
