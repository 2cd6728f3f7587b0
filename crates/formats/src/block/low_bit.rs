//! The binary and ternary blocks. Stored codes are one above the weight: 0 is -1, and 3 is +2.

use super::{Unpacked, f16_at};

pub fn q1_0(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    out.codes.extend(
        block[2..]
            .iter()
            .flat_map(|&byte| [1, 2, 4, 8, 16, 32, 64, 128].map(|bit| if byte & bit == 0 { -1 } else { 1 })),
    );
}

/// Either group size: the block's length tells.
pub fn q2_0(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 0));
    neighbouring_pairs(&block[2..], &const { by_byte([-1, 0, 1, 2]) }, &mut out.codes);
}

pub fn tq2_0_g128(block: &[u8], out: &mut Unpacked) {
    out.scales.push(f16_at(block, 32));
    neighbouring_pairs(&block[..32], &const { by_byte([-1, 0, 1, 0]) }, &mut out.codes);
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

/// The four weights of each byte, given those of the four codes.
const fn by_byte(weights: [i8; 4]) -> [[i8; 4]; 256] {
    let (mut table, mut byte) = ([[0; 4]; 256], 0);
    while byte < 256 {
        table[byte] = [weights[byte & 3], weights[byte >> 2 & 3], weights[byte >> 4 & 3], weights[byte >> 6]];
        byte += 1;
    }
    table
}

fn neighbouring_pairs(bytes: &[u8], weights: &[[i8; 4]; 256], codes: &mut Vec<i8>) {
    codes.extend(bytes.iter().flat_map(|&byte| weights[usize::from(byte)]));
}

/// Three runs of bytes, the last with four digits a byte and the others with five, then the scale.
fn base3<const A: usize, const B: usize, const C: usize>(block: &[u8], out: &mut Unpacked) {
    trits(&block[..A], 5, &mut out.codes);
    trits(&block[A..A + B], 5, &mut out.codes);
    trits(&block[A + B..A + B + C], 4, &mut out.codes);
    out.scales.push(f16_at(block, A + B + C));
}

/// A byte is a base-3 fraction of 256. The run's first digits come first, then its second digits.
#[inline(always)]
fn trits(bytes: &[u8], digits: usize, codes: &mut Vec<i8>) {
    for &power in &[1, 3, 9, 27, 81][..digits] {
        codes.extend(bytes.iter().map(|byte| ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as i8 - 1));
    }
}
