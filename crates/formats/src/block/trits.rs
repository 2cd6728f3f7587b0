//! A common form of binary and ternary weights, through which one packing is converted to another.

use half::f16;

use super::{BlockType, Unpacked};

/// The fewest weights that share a scale in any low-bit type.
const SPAN: usize = 64;

/// Low-bit weights in canonical form, so that equal weights compare equal however they were stored. A span whose
/// weights are all zero has zero codes and a zero scale.
#[derive(PartialEq)]
pub struct Trits {
    codes: Vec<i8>,
    /// One for each [`SPAN`].
    scales: Vec<f32>,
}

impl Trits {
    pub fn of_blocks(block_type: BlockType, bytes: &[u8]) -> Self {
        let mut unpacked = Unpacked::default();
        block_type.unpack(bytes, &mut unpacked);
        let Unpacked { codes, scales, .. } = unpacked;
        let shift = (block_type.scale_span() / SPAN).ilog2();
        let mut trits =
            Self { scales: (0..codes.len() / SPAN).map(|span| scales[span >> shift]).collect(), codes };
        for (codes, scale) in trits.codes.as_chunks_mut::<SPAN>().0.iter_mut().zip(&mut trits.scales) {
            if *scale == 0.0 || codes.iter().fold(0, |any, code| any | code) == 0 {
                *codes = [0; SPAN];
                *scale = 0.0;
            }
        }
        trits
    }

    /// Converts floats without loss. `None` unless the non-zero values of each span all have the same magnitude.
    pub fn of_values(values: &[f32]) -> Option<Self> {
        let scales: Vec<_> = values.chunks(SPAN).map(largest).collect();
        let is_exact = |(values, &scale): (&[f32], &f32)| {
            values.iter().fold(true, |all, value| all & (*value == 0.0 || value.abs() == scale))
        };
        let codes = values.iter().map(|&value| i8::from(value > 0.0) - i8::from(value < 0.0)).collect();
        values.chunks(SPAN).zip(&scales).all(is_exact).then_some(Self { codes, scales })
    }

    /// Rounds any floats to `block_type`, as llama.cpp does.
    pub fn nearest(values: &[f32], block_type: BlockType) -> Self {
        let mut trits = Self { codes: Vec::with_capacity(values.len()), scales: Vec::new() };
        for block in values.chunks(block_type.block_weights()) {
            let is_binary = block_type == BlockType::Q1_0;
            let scale = if is_binary {
                block.iter().map(|value| value.abs()).sum::<f32>() / block.len() as f32
            } else {
                largest(block)
            };
            let code = |value: f32| {
                if !is_binary && (2.0 * value.abs() < scale || scale == 0.0) {
                    0
                } else if value >= 0.0 {
                    1
                } else {
                    -1
                }
            };
            trits.codes.extend(block.iter().copied().map(code));
            trits.scales.extend(std::iter::repeat_n(scale, block.len() / SPAN));
        }
        trits
    }

    pub fn are_finite(&self) -> bool {
        self.scales.iter().all(|scale| scale.is_finite())
    }

    /// Packs the weights, and returns whether that was lossless.
    pub fn pack_exactly(&self, block_type: BlockType, out: &mut [u8]) -> bool {
        self.pack(block_type, out);
        Self::of_blocks(block_type, out) == *self
    }

    /// Packs the weights. Any that `block_type` cannot represent are changed.
    pub fn pack(&self, block_type: BlockType, out: &mut [u8]) {
        let spans = block_type.block_weights() / SPAN;
        let blocks =
            self.codes.chunks(block_type.block_weights()).zip(out.chunks_exact_mut(block_type.block_bytes()));
        for (index, (codes, block)) in blocks.enumerate() {
            // An all-zero span takes the scale of the other span in its group of 128, as in the published files.
            let own =
                [index * spans, (index * spans) ^ 1].into_iter().filter_map(|span| self.scales.get(span));
            let scale = f16::from_f32(own.copied().find(|&scale| scale != 0.0).unwrap_or(0.0)).to_le_bytes();
            let (scale_bytes, bytes) = match block_type {
                BlockType::PTQ1_0 => block.split_last_chunk_mut().map(|(bytes, scale)| (scale, bytes)),
                _ => block.split_first_chunk_mut(),
            }
            .expect("a block has a scale");
            *scale_bytes = scale;
            match block_type {
                BlockType::Q1_0 => signs(codes, bytes),
                BlockType::Q2_0 | BlockType::PQ2_0 => neighbouring_pairs(codes, bytes),
                BlockType::PTQ1_0 => {
                    base3::<16>(&codes[..80], &mut bytes[..16]);
                    base3::<8>(&codes[80..120], &mut bytes[16..24]);
                    base3::<2>(&codes[120..], &mut bytes[24..]);
                }
                _ => panic!("{block_type} has no encoder"),
            }
        }
    }
}

/// The largest magnitude. Finite magnitudes sort as their bits do, and comparing integers vectorises.
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

fn signs(codes: &[i8], bytes: &mut [u8]) {
    for (byte, codes) in bytes.iter_mut().zip(codes.as_chunks::<8>().0) {
        // The product gathers the top bit of each byte.
        let are_positive = !u64::from_le_bytes(codes.map(i8::cast_unsigned)) & 0x8080_8080_8080_8080;
        *byte = (are_positive.wrapping_mul(0x0002_0408_1020_4081) >> 56) as u8;
    }
}

fn neighbouring_pairs(codes: &[i8], bytes: &mut [u8]) {
    for (bytes, codes) in bytes.as_chunks_mut::<2>().0.iter_mut().zip(codes.as_chunks::<8>().0) {
        // Adds one to the low two bits of each byte, then packs four such pairs into each output byte.
        let eight = (u64::from_le_bytes(codes.map(i8::cast_unsigned)) & 0x0303_0303_0303_0303)
            + 0x0101_0101_0101_0101;
        let pairs = eight & 0x0303_0303_0303_0303;
        let fours = pairs | pairs >> 6;
        let whole = fours | fours >> 12;
        *bytes = [whole as u8, (whole >> 32) as u8];
    }
}

/// Packs codes as base-3 digits: the first `N` codes become the first digits of the `N` bytes, and so on.
#[inline(always)]
fn base3<const N: usize>(codes: &[i8], bytes: &mut [u8]) {
    let mut numbers = [0u16; N];
    for digit in 0..5 {
        let codes = codes.as_chunks::<N>().0.get(digit).unwrap_or(&[-1; N]);
        numbers = std::array::from_fn(|i| 3 * numbers[i] + (i16::from(codes[i]).min(1) + 1) as u16);
    }
    bytes.copy_from_slice(&numbers.map(|number| (256 * number).div_ceil(243) as u8));
}
