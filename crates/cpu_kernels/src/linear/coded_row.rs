//! One output's quantised weights, and how they get into their place in a panel and out of it.

use std::ops::Range;

use super::CodeFormat;
use super::layout::{STRIPE, STRIPE_INPUTS, high_bits_at, paired};

/// One output's weights in a [`CodeFormat`], before packing.
pub struct CodedRow {
    pub codes: Vec<i8>,
    /// For each group, its scale and offset. With multipliers, those of a block are all equal.
    pub factors: Vec<[f32; 2]>,
    /// For each group, what those two are multiplied by.
    pub multipliers: Vec<[i8; 2]>,
}

impl CodedRow {
    /// Zeros, for `inputs` weights rounded up to whole groups.
    pub fn new(format: CodeFormat, inputs: usize) -> Self {
        let groups = inputs.div_ceil(format.group);
        let codes = vec![0; groups * format.group];
        Self { codes, factors: vec![[0.0; 2]; groups], multipliers: vec![[1; 2]; groups] }
    }

    /// The weights in `columns`, which are whole groups.
    pub fn cut(&self, columns: Range<usize>) -> Self {
        let groups = columns.start / self.group()..columns.end / self.group();
        Self {
            codes: self.codes[columns].to_vec(),
            factors: self.factors[groups.clone()].to_vec(),
            multipliers: self.multipliers[groups].to_vec(),
        }
    }

    /// Writes the weights that the codes stand for.
    pub fn to_floats(&self, weights: &mut [f32]) {
        let groups = weights.chunks_mut(self.group()).zip(self.codes.chunks(self.group()));
        for (index, (weights, codes)) in groups.enumerate() {
            let [scale, offset] = self.multiplied(index);
            weights
                .iter_mut()
                .zip(codes)
                .for_each(|(weight, &code)| *weight = scale * f32::from(code) + offset);
        }
    }

    fn group(&self) -> usize {
        self.codes.len() / self.factors.len()
    }

    fn multiplied(&self, group: usize) -> [f32; 2] {
        [0, 1]
            .map(|factor| self.factors[group][factor] * f32::from(self.multipliers[group][factor]))
    }
}

/// The lowest bit of each byte of a word.
const EACH_BYTE: u32 = 0x0101_0101;

/// One output's place in its panel.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub lane: usize,
    pub width: usize,
    pub code_bias: u8,
    pub is_paired: bool,
}

impl Slot {
    /// The panel must start as zeros, since two outputs may share a byte.
    pub fn write(self, format: CodeFormat, row: &CodedRow, panel: &mut [u8]) {
        let (stored, groups) = (self.stored(format, &row.codes), format.block() / format.group);
        let fields = self.fields(format);
        let blocks = panel.chunks_exact_mut(format.block_bytes() * self.width);
        for (index, (block, codes)) in blocks.zip(stored.chunks(format.block())).enumerate() {
            let (header, words) = block.split_at_mut(format.header_bytes() * self.width);
            self.write_header(format, row, index * groups..(index + 1) * groups, header);
            let stripes = bytemuck::cast_slice_mut::<_, u32>(words)
                .chunks_exact_mut(self.stripe_words(format));
            for (stripe, codes) in stripes.zip(codes.as_chunks::<STRIPE_INPUTS>().0) {
                for &Field { step, word, shift, from_bit, mask } in &fields {
                    let four = u32::from_ne_bytes(codes.as_chunks().0[step]);
                    stripe[word] |= (four >> from_bit & mask) << shift;
                }
            }
        }
    }

    pub fn read(self, format: CodeFormat, inputs: usize, panel: &[u8]) -> CodedRow {
        let (mut row, groups) = (CodedRow::new(format, inputs), format.block() / format.group);
        let fields = self.fields(format);
        let blocks = panel.chunks_exact(format.block_bytes() * self.width);
        for (index, block) in blocks.enumerate() {
            let (header, words) = block.split_at(format.header_bytes() * self.width);
            self.read_header(format, &mut row, index * groups..(index + 1) * groups, header);
            let stripes =
                bytemuck::cast_slice::<_, u32>(words).chunks_exact(self.stripe_words(format));
            let codes = row.codes[index * format.block()..].as_chunks_mut::<STRIPE_INPUTS>().0;
            for (stripe, codes) in stripes.zip(codes) {
                let mut stored = [0; STRIPE];
                for &Field { step, word, shift, from_bit, mask } in &fields {
                    stored[step] |= (stripe[word] >> shift & mask) << from_bit;
                }
                let stored: [u8; STRIPE_INPUTS] = bytemuck::cast(stored);
                *codes = match format.levels {
                    Some(levels) => stored.map(|index| levels[usize::from(index)]),
                    None => stored.map(|byte| byte.wrapping_sub(self.code_bias) as i8),
                };
            }
        }
        row
    }

    /// The bits that are kept for each code.
    fn stored(self, format: CodeFormat, codes: &[i8]) -> Vec<u8> {
        let Some(levels) = format.levels else {
            return codes.iter().map(|&code| (code as u8).wrapping_add(self.code_bias)).collect();
        };
        let mut index_of = [0; 256];
        (0..).zip(levels).for_each(|(index, &level)| index_of[usize::from(level as u8)] = index);
        codes.iter().map(|&code| index_of[usize::from(code as u8)]).collect()
    }

    fn write_header(self, format: CodeFormat, row: &CodedRow, groups: Range<usize>, to: &mut [u8]) {
        for factor in 0..format.factors() {
            let at = factor * self.width + self.lane;
            if !format.has_multipliers {
                format.scales.write(to, at, row.multiplied(groups.start)[factor]);
                continue;
            }
            format.scales.write(to, at, row.factors[groups.start][factor]);
            for (group, multipliers) in row.multipliers[groups.clone()].iter().enumerate() {
                let at = format.multiplier_at(group, factor) * self.width + self.lane;
                to[at] = multipliers[factor] as u8;
            }
        }
    }

    fn read_header(self, format: CodeFormat, row: &mut CodedRow, groups: Range<usize>, at: &[u8]) {
        for factor in 0..format.factors() {
            for (within, group) in groups.clone().enumerate() {
                row.factors[group][factor] =
                    format.scales.read(at, factor * self.width + self.lane);
                if format.has_multipliers {
                    let place = format.multiplier_at(within, factor) * self.width + self.lane;
                    row.multipliers[group][factor] = at[place] as i8;
                }
            }
        }
    }

    fn stripe_words(self, format: CodeFormat) -> usize {
        STRIPE * self.width * format.bits / 8
    }

    /// Where the bits of its codes lie in a stripe.
    fn fields(self, format: CodeFormat) -> Vec<Field> {
        let lanes = self.width / 2;
        let (half, lane, mut fields) = (self.lane / lanes, self.lane % lanes, Vec::new());
        for step in 0..STRIPE {
            let mut add = |word, shift, bits: Range<usize>| {
                let mask = EACH_BYTE * ((1 << bits.len()) - 1);
                fields.push(Field { step, word, shift, from_bit: bits.start, mask });
            };
            let (step, lane) = if self.is_paired { paired(step, lane) } else { (step, lane) };
            match format.bits {
                8 => add(step * self.width + half * lanes + lane, 0, 0..8),
                _ => add(step * lanes + lane, 4 * half, 0..4),
            }
            if let 5 | 6 = format.bits {
                let (word, shift) = high_bits_at(format.bits, step, half);
                add((STRIPE + word) * lanes + lane, shift, 4..format.bits);
            }
        }
        fields
    }
}

/// Some bits of the four codes of a `step`, which lie `shift` bits up in the bytes of a `word`.
struct Field {
    step: usize,
    word: usize,
    shift: usize,
    from_bit: usize,
    mask: u32,
}
