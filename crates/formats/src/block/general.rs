//! Decoders for llama.cpp's general-purpose block types, which drafters and embeddings use.

use super::{Unpacked, f16_at};

/// The values that the four bits of an IQ4 code stand for. They are closer together near zero, where most weights are.
const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub fn q8_0(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    out.codes.extend(block[2..].iter().map(|&byte| byte as i8));
}

pub fn q4_0(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    nibbles(&block[2..], 8, &mut out.codes);
}

pub fn q4_1(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    out.minimums.push(f16_at(block, 2));
    nibbles(&block[4..], 0, &mut out.codes);
}

pub fn q5_0(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    five_bits(&block[2..], 16, &mut out.codes);
}

pub fn q5_1(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    out.minimums.push(f16_at(block, 2));
    five_bits(&block[4..], 0, &mut out.codes);
}

pub fn iq4_nl(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    iq4_values(&block[2..], &mut out.codes);
}

pub fn iq4_xs(block: &[u8], out: &mut Unpacked) {
    let scale = f16_at(block, 0);
    for (span, indices) in block[8..].chunks_exact(16).enumerate() {
        let low = block[4 + span / 2] >> (span % 2 * 4) & 15;
        let high = block[2 + span / 4] >> (span % 4 * 2) & 3;
        out.scales.push(scale * f32::from((low | high << 4) as i8 - 32));
        iq4_values(indices, &mut out.codes);
    }
}

pub fn q2_k(block: &[u8], out: &mut Unpacked) {
    let [scale, minimum] = [80, 82].map(|offset| f16_at(block, offset));
    out.scales.extend(block[..16].iter().map(|factors| scale * f32::from(factors & 15)));
    out.minimums.extend(block[..16].iter().map(|factors| -minimum * f32::from(factors >> 4)));
    out.codes.extend((0..256).map(|index| two_bits(&block[16..80], index) as i8));
}

pub fn q3_k(block: &[u8], out: &mut Unpacked) {
    let scale = f16_at(block, 108);
    for span in 0..16 {
        let low = block[96 + span % 8] >> (span / 8 * 4) & 15;
        let high = block[104 + span % 4] >> (span / 4 * 2) & 3;
        out.scales.push(scale * f32::from((low | high << 4) as i8 - 32));
    }
    let third_bit = |index: usize| block[index % 32] >> (index / 32) & 1;
    out.codes
        .extend((0..256).map(|index| (two_bits(&block[32..96], index) | third_bit(index) << 2) as i8 - 4));
}

pub fn q4_k(block: &[u8], out: &mut Unpacked) {
    k_scales(block, out);
    for run in block[16..].chunks_exact(32) {
        nibbles(run, 0, &mut out.codes);
    }
}

pub fn q5_k(block: &[u8], out: &mut Unpacked) {
    k_scales(block, out);
    let (fifth_bits, low) = block[16..].split_at(32);
    for span in 0..8 {
        let low = &low[span / 2 * 32..][..32];
        let code = |(low, high): (&u8, &u8)| (low >> (span % 2 * 4) & 15 | (high >> span & 1) << 4) as i8;
        out.codes.extend(low.iter().zip(fifth_bits).map(code));
    }
}

pub fn q6_k(block: &[u8], out: &mut Unpacked) {
    let scale = f16_at(block, 208);
    out.scales.extend(block[192..208].iter().map(|&factor| scale * f32::from(factor as i8)));
    for half in 0..2 {
        let high = &block[128 + half * 32..][..32];
        for run in 0..4 {
            let low = &block[half * 64 + run % 2 * 32..][..32];
            let code = |(low, high): (&u8, &u8)| {
                (low >> (run / 2 * 4) & 15 | (high >> (run * 2) & 3) << 4) as i8 - 32
            };
            out.codes.extend(low.iter().zip(high).map(code));
        }
    }
}

/// The low two bits of weight `index` in a block of 256. Each 32 bytes hold four runs of 32 weights, one above another.
fn two_bits(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 128 * 32 + index % 32] >> (index % 128 / 32 * 2) & 3
}

/// Appends 32 codes, each minus `zero`, from four bytes of their fifth bits and then their nibbles.
fn five_bits(bytes: &[u8], zero: i8, codes: &mut Vec<i8>) {
    let first = codes.len();
    nibbles(&bytes[4..], zero, codes);
    for (index, code) in codes[first..].iter_mut().enumerate() {
        *code += ((bytes[index / 8] >> (index % 8) & 1) << 4) as i8;
    }
}

fn iq4_values(bytes: &[u8], codes: &mut Vec<i8>) {
    let first = codes.len();
    nibbles(bytes, 0, codes);
    codes[first..].iter_mut().for_each(|code| *code = IQ4_VALUES[*code as usize]);
}

/// Appends the low nibbles of all the bytes and then the high nibbles, each minus `zero`.
fn nibbles(bytes: &[u8], zero: i8, codes: &mut Vec<i8>) {
    for shift in [0, 4] {
        codes.extend(bytes.iter().map(|byte| (byte >> shift & 15) as i8 - zero));
    }
}

/// Unpacks eight 6-bit scales and eight 6-bit minimums from 12 bytes. The top two bits of the last four of each are
/// stored in the spare bits of the first four.
fn k_scales(block: &[u8], out: &mut Unpacked) {
    let scale = f16_at(block, 0);
    let minimum = f16_at(block, 2);
    let packed = &block[4..16];
    for span in 0..8 {
        let (scale_factor, minimum_factor) = if span < 4 {
            (packed[span] & 63, packed[span + 4] & 63)
        } else {
            let low = packed[span + 4];
            (low & 15 | packed[span - 4] >> 6 << 4, low >> 4 | packed[span] >> 6 << 4)
        };
        out.scales.push(scale * f32::from(scale_factor));
        out.minimums.push(-minimum * f32::from(minimum_factor));
    }
}
