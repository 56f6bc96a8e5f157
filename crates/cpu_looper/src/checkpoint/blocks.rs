//! GGUF's quantised blocks, taken apart into codes, scales and offsets. Nothing is rounded again.

use cpu_kernels::{CodeFormat, CodedRow, FloatType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4K,
    Q5K,
    Q6K,
    Q2K,
    Q3K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

/// What the 4-bit codes of IQ4_NL and IQ4_XS stand for.
const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the 4-bit floats of MXFP4.
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl BlockType {
    /// The values and the bytes in one block.
    pub fn size(self) -> (usize, usize) {
        match self {
            Self::Q4_0 => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Iq4Nl => (32, 18),
            Self::Iq4Xs => (256, 136),
            Self::Mxfp4 => (32, 17),
        }
    }

    /// The kernel format that holds these blocks exactly. Codes of 2 and 3 bits take 4.
    pub fn format(self) -> CodeFormat {
        let plain = CodeFormat::plain;
        let format = match self {
            Self::Q2K | Self::Q3K => plain(4, 16),
            Self::Q4_0 | Self::Q4_1 | Self::Q4K => plain(4, 32),
            Self::Iq4Nl | Self::Iq4Xs => CodeFormat { levels: Some(&IQ4_LEVELS), ..plain(4, 32) },
            // Its scales are powers of two, of f32's range.
            Self::Mxfp4 => {
                CodeFormat { levels: Some(&FP4_LEVELS), scales: FloatType::Bf16, ..plain(4, 32) }
            }
            Self::Q5_0 | Self::Q5_1 | Self::Q5K => plain(5, 32),
            Self::Q6K => plain(6, 16),
            Self::Q8_0 => plain(8, 32),
        };
        CodeFormat {
            has_offsets: matches!(
                self,
                Self::Q4_1 | Self::Q5_1 | Self::Q2K | Self::Q4K | Self::Q5K
            ),
            has_multipliers: self.size().0 == CodeFormat::LONG_BLOCK,
            ..format
        }
    }

    /// Decodes whole blocks.
    pub fn decode(self, bytes: &[u8]) -> CodedRow {
        let ((values, block_bytes), format) = (self.size(), self.format());
        let mut row = CodedRow::new(format, bytes.len() / block_bytes * values);
        let groups = values / format.group;
        for (index, block) in bytes.chunks_exact(block_bytes).enumerate() {
            let codes = &mut row.codes[index * values..][..values];
            let multipliers = &mut row.multipliers[index * groups..][..groups];
            let factors = match self {
                Self::Q4K | Self::Q5K => decode_k(block, codes, multipliers),
                Self::Q6K => decode_q6k(block, codes, multipliers),
                Self::Q2K => decode_q2k(block, codes, multipliers),
                Self::Q3K => decode_q3k(block, codes, multipliers),
                Self::Iq4Xs => decode_iq4xs(block, codes, multipliers),
                Self::Iq4Nl => {
                    look_up(&IQ4_LEVELS, &block[2..], codes);
                    scale_at(block)
                }
                Self::Mxfp4 => {
                    look_up(&FP4_LEVELS, &block[1..], codes);
                    fp4_scale(block[0])
                }
                _ => self.decode_simple(block, codes),
            };
            row.factors[index * groups..][..groups].fill(factors);
        }
        row
    }

    /// `scale, [offset], [32 fifth bits], codes`. Byte `i` holds codes `i` and `i + 16`.
    fn decode_simple(self, block: &[u8], codes: &mut [i8]) -> Factors {
        if self == Self::Q8_0 {
            codes.iter_mut().zip(&block[2..]).for_each(|(code, &byte)| *code = byte as i8);
            return scale_at(block);
        }
        let (head, nibbles) = block.split_at(block.len() - 16);
        let (zero, fifth_bits) = match self {
            Self::Q4_0 => (8, 0),
            Self::Q5_0 => (16, u32::from_le_bytes(head[2..].as_chunks().0[0])),
            Self::Q5_1 => (0, u32::from_le_bytes(head[4..].as_chunks().0[0])),
            _ => (0, 0),
        };
        for (i, code) in codes.iter_mut().enumerate() {
            let low = nibbles[i % 16] >> (i / 16 * 4) & 15;
            *code = (low | ((fifth_bits >> i & 1) as u8) << 4) as i8 - zero;
        }
        let offset = if self.format().has_offsets { FloatType::F16.read(block, 1) } else { 0.0 };
        [FloatType::F16.read(block, 0), offset]
    }
}

/// A block's scale and offset.
type Factors = [f32; 2];

fn scale_at(bytes: &[u8]) -> Factors {
    [FloatType::F16.read(bytes, 0), 0.0]
}

fn scale_and_minimum_at(bytes: &[u8]) -> Factors {
    [FloatType::F16.read(bytes, 0), -FloatType::F16.read(bytes, 1)]
}

/// Q4_K and Q5_K: `scale, minimum, 12 bytes of 6-bit multipliers for both, [fifth bits], codes`.
fn decode_k(block: &[u8], codes: &mut [i8], multipliers: &mut [[i8; 2]]) -> Factors {
    let (packed, rest) = block[4..].split_at(12);
    let (fifth_bits, nibbles) = rest.split_at(rest.len() - 128);
    for (group, codes) in codes.chunks_mut(32).enumerate() {
        let (of_scale, of_minimum) = match group {
            0..4 => (packed[group] & 63, packed[group + 4] & 63),
            _ => (
                packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
                packed[group + 4] >> 4 | packed[group] >> 6 << 4,
            ),
        };
        multipliers[group] = [of_scale as i8, of_minimum as i8];
        for (i, code) in codes.iter_mut().enumerate() {
            let low = nibbles[group / 2 * 32 + i] >> (group % 2 * 4) & 15;
            let high = fifth_bits.get(i).map_or(0, |bits| bits >> group & 1);
            *code = (low | high << 4) as i8;
        }
    }
    scale_and_minimum_at(block)
}

/// Q6_K: `low four bits, high two bits, 16 signed multipliers, scale`, in two halves of 128.
fn decode_q6k(block: &[u8], codes: &mut [i8], multipliers: &mut [[i8; 2]]) -> Factors {
    multipliers.iter_mut().zip(&block[192..]).for_each(|(out, &byte)| out[0] = byte as i8);
    for (run, codes) in codes.chunks_mut(32).enumerate() {
        let (half, quarter) = (run / 4, run % 4);
        for (i, code) in codes.iter_mut().enumerate() {
            let low = block[half * 64 + quarter % 2 * 32 + i] >> (quarter / 2 * 4) & 15;
            let high = block[128 + half * 32 + i] >> (quarter * 2) & 3;
            *code = (low | high << 4) as i8 - 32;
        }
    }
    scale_at(&block[208..])
}

/// The low two bits of code `index` of Q2_K or Q3_K. Each half of the bytes has 128 codes.
fn two_bits(bytes: &[u8], index: usize) -> i8 {
    (bytes[index / 128 * 32 + index % 32] >> (index / 32 % 4 * 2) & 3) as i8
}

/// Q2_K: `16 pairs of 4-bit multipliers, codes, scale, minimum`.
fn decode_q2k(block: &[u8], codes: &mut [i8], multipliers: &mut [[i8; 2]]) -> Factors {
    for (out, &pair) in multipliers.iter_mut().zip(block) {
        *out = [(pair & 15) as i8, (pair >> 4) as i8];
    }
    codes.iter_mut().enumerate().for_each(|(i, code)| *code = two_bits(&block[16..], i));
    scale_and_minimum_at(&block[80..])
}

/// Q3_K: `third bits, low two bits, 12 bytes of 6-bit multipliers, scale`.
fn decode_q3k(block: &[u8], codes: &mut [i8], multipliers: &mut [[i8; 2]]) -> Factors {
    let packed = &block[96..108];
    for (group, out) in multipliers.iter_mut().enumerate() {
        let low = packed[group % 8] >> (group / 8 * 4) & 15;
        let high = packed[8 + group % 4] >> (group / 4 * 2) & 3;
        out[0] = (low | high << 4) as i8 - 32;
    }
    for (i, code) in codes.iter_mut().enumerate() {
        *code = two_bits(&block[32..], i) + 4 * (block[i % 32] >> (i / 32) & 1) as i8 - 4;
    }
    scale_at(&block[108..])
}

/// IQ4_XS: `scale, the high two bits of 8 multipliers, their low four, codes`.
fn decode_iq4xs(block: &[u8], codes: &mut [i8], multipliers: &mut [[i8; 2]]) -> Factors {
    for (group, codes) in codes.chunks_mut(32).enumerate() {
        let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
        let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
        multipliers[group][0] = (low | high << 4) as i8 - 32;
        look_up(&IQ4_LEVELS, &block[8 + 16 * group..], codes);
    }
    scale_at(block)
}

/// 32 codes. Byte `i` holds numbers `i` and `i + 16`.
fn look_up(levels: &[i8; 16], nibbles: &[u8], codes: &mut [i8]) {
    for (i, &byte) in nibbles[..16].iter().enumerate() {
        (codes[i], codes[i + 16]) =
            (levels[usize::from(byte & 15)], levels[usize::from(byte >> 4)]);
    }
}

fn fp4_scale(exponent: u8) -> Factors {
    [libm::ldexpf(1.0, i32::from(exponent) - 128), 0.0]
}

/// MXFP4 as safetensors files have it: the exponents lie apart, and a byte holds two neighbours.
pub(super) fn decode_split_mxfp4(nibbles: &[u8], exponents: &[u8]) -> CodedRow {
    let pair = |&byte: &u8| [byte & 15, byte >> 4].map(|code| FP4_LEVELS[usize::from(code)]);
    CodedRow {
        codes: nibbles.iter().flat_map(pair).collect(),
        factors: exponents.iter().copied().map(fp4_scale).collect(),
        multipliers: vec![[1; 2]; exponents.len()],
    }
}

#[cfg(test)]
mod tests {
    use candle_core::quantized::{GgmlDType, QTensor};
    use candle_core::{Device, Tensor};

    use super::*;

    #[test]
    fn codes_of_four_bits_or_more_take_at_most_a_sixteenth_more_than_in_the_file() {
        use BlockType::*;
        for blocks in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Mxfp4] {
            let (values, bytes) = blocks.size();
            assert!(blocks.format().row_bytes(values) * 16 <= bytes * 17, "{blocks:?}");
        }
    }

    #[test]
    fn every_block_type_decodes_as_in_candle() -> candle_core::Result<()> {
        let weights = Tensor::arange(0f32, 1024.0, &Device::Cpu)?.sqr()?.sin()?.affine(1.0, 0.3)?;
        for (ours, theirs) in [
            (BlockType::Q4_0, GgmlDType::Q4_0),
            (BlockType::Q4_1, GgmlDType::Q4_1),
            (BlockType::Q5_0, GgmlDType::Q5_0),
            (BlockType::Q5_1, GgmlDType::Q5_1),
            (BlockType::Q8_0, GgmlDType::Q8_0),
            (BlockType::Q4K, GgmlDType::Q4K),
            (BlockType::Q5K, GgmlDType::Q5K),
            (BlockType::Q6K, GgmlDType::Q6K),
            (BlockType::Q2K, GgmlDType::Q2K),
            (BlockType::Q3K, GgmlDType::Q3K),
        ] {
            let stored = QTensor::quantize(&weights, theirs)?;
            let mut actual = vec![0.0; 1024];
            ours.decode(&stored.data()?).to_floats(&mut actual);
            let expected = stored.dequantize(&Device::Cpu)?.to_vec1::<f32>()?;
            assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-6), "{ours:?}");
        }
        Ok(())
    }
}
