//! Decoders for the binary and ternary block types. A stored ternary code is the weight plus one: 0 is -1, and 3 is
//! +2.

use super::{Unpacked, f16_at};

/// The eight binary weights that each byte value encodes.
static SIGNS: [[i8; 8]; 256] = {
    let mut table = [[-1; 8]; 256];
    let mut bit = 0;
    while bit < 8 * 256 {
        table[bit / 8][bit % 8] += 2 * ((bit / 8) >> (bit % 8) & 1) as i8;
        bit += 1;
    }
    table
};

pub fn q1_0(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    by_table(&block[2..], &SIGNS, &mut out.codes);
}

/// Decodes a block of either 64 or 128 weights; the length of `block` says which.
pub fn q2_0(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    by_table(&block[2..], &const { by_byte([-1, 0, 1, 2]) }, &mut out.codes);
}

pub fn tq2_0_g128(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 32));
    by_table(&block[..32], &const { by_byte([-1, 0, 1, 0]) }, &mut out.codes);
}

pub fn tq2_0(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 64));
    for half in block[..64].chunks_exact(32) {
        for shift in [0, 2, 4, 6] {
            out.codes.extend(half.iter().map(|byte| (byte >> shift & 3) as i8 - 1));
        }
    }
}

pub fn ptq1_0(block: &[u8], out: &mut Unpacked) {
    base3::<16, 8, 2>(block, out);
}

pub fn tq1_0(block: &[u8], out: &mut Unpacked) {
    base3::<32, 16, 4>(block, out);
}

/// A table of the four weights that each byte value encodes, given the weight of each 2-bit code.
const fn by_byte(weights: [i8; 4]) -> [[i8; 4]; 256] {
    let mut table = [[0; 4]; 256];
    let mut byte = 0;
    while byte < 256 {
        table[byte] = [weights[byte & 3], weights[byte >> 2 & 3], weights[byte >> 4 & 3], weights[byte >> 6]];
        byte += 1;
    }
    table
}

fn by_table<const N: usize>(bytes: &[u8], weights: &[[i8; N]; 256], codes: &mut Vec<i8>) {
    for bytes in bytes.as_chunks::<16>().0 {
        codes.extend_from_slice(bytes.map(|byte| weights[usize::from(byte)]).as_flattened());
    }
}

/// Decodes a block of three runs of `A`, `B` and `C` bytes, followed by the scale. The first two runs have five
/// base-3 digits in a byte, and the last has four.
fn base3<const A: usize, const B: usize, const C: usize>(block: &[u8], out: &mut Unpacked) {
    trits::<A, 5>(block, &mut out.codes);
    trits::<B, 5>(&block[A..], &mut out.codes);
    trits::<C, 4>(&block[A + B..], &mut out.codes);
    out.scales.push(f16_at(block, A + B + C));
}

/// Decodes one run. Each byte is a base-3 fraction scaled by 256. The weights are the first digits of all the bytes,
/// then their second digits, and so on.
#[inline(always)]
fn trits<const BYTES: usize, const DIGITS: usize>(bytes: &[u8], codes: &mut Vec<i8>) {
    let mut rest = bytes.as_chunks::<BYTES>().0[0];
    let mut digits = [[0; BYTES]; DIGITS];
    for digits in &mut digits {
        for (digit, fraction) in digits.iter_mut().zip(&mut rest) {
            *digit = i8::from(*fraction > 170) - i8::from(*fraction < 86);
            *fraction = fraction.wrapping_mul(3);
        }
    }
    codes.extend_from_slice(digits.as_flattened());
}
