//! Ternary codes, five to a byte: the tiles of [`Layout::Trits`].
//!
//! A **quad** is four neighbouring columns of the 16 rows, one code in each byte of a word. A tile has 32 of them. Six words
//! hold five each, and half a word holds the last two: rows 0 to 7 in its low nibbles, and rows 8 to 15 in its high ones.
//!
//! The encoding suits byte shuffles. A byte's first two trits depend only on its low six bits, which is all that a
//! one-register shuffle reads. The other three depend on the low seven bits, and the top bit negates them.

use std::array::from_fn;

use crate::layout::{Layout, TRIT_WORDS, WORD_BYTES};

const HALF_WORD: usize = WORD_BYTES / 2;

/// Tables from a byte's low six bits to its first code and to its second.
pub const SINGLES: [[u8; 64]; 2] = {
    let (mut tables, mut index) = ([[0; 64]; 2], 0);
    while index < 63 {
        (tables[0][index], tables[1][index]) = ((index / 7 % 3) as u8, (index / 21) as u8);
        index += 1;
    }
    tables
};

/// A table from a byte's low seven bits to its other three codes, as 2-bit fields.
pub const TRIPLES: [u8; 128] = {
    let (mut table, mut index) = ([0; 128], 0);
    while index < 128 {
        let number = 13 + index % 64 % 7 + index / 64 * 7;
        table[index] = ((number % 3) | (number / 3 % 3) << 2 | (number / 9) << 4) as u8;
        index += 1;
    }
    table
};

/// Subtracting a triple from this negates its three weights.
pub const TWOS: u8 = 0b10_10_10;

#[inline(always)]
fn encode([first, second, low, middle, high]: [u8; 5]) -> u8 {
    let number = low + 3 * middle + 9 * high;
    let magnitude = number.abs_diff(13);
    let low_bits = 7 * (first + 3 * second) + if magnitude < 7 { magnitude } else { magnitude + (64 - 7) };
    low_bits | if number < 13 { 0x80 } else { 0 }
}

fn decode(byte: u8) -> [u8; 5] {
    let [first, second] = &SINGLES;
    let triple = TRIPLES[usize::from(byte % 128)];
    let index = usize::from(byte % 64);
    let triple = if byte < 128 { triple } else { TWOS - triple };
    [first[index], second[index], triple & 3, triple >> 2 & 3, triple >> 4]
}

/// Whether any weight in some [`Layout::Ternary`] tiles is +2, which two bits can hold and a trit cannot.
pub fn has_twos(tiles: &[u8]) -> bool {
    tiles.as_chunks::<{ Layout::Ternary.tile_bytes() }>().0.iter().any(|tile| {
        let codes = &tile[..Layout::Ternary.code_bytes()];
        codes.iter().fold(0, |twos, byte| twos | byte & byte >> 1) & 0x55 != 0
    })
}

/// Converts [`Layout::Ternary`] tiles to trits. Returns false if they [have twos](has_twos).
#[must_use]
pub(crate) fn pack_from_ternary(tiles: &[u8], out: &mut [u8]) -> bool {
    let pairs = tiles.as_chunks::<{ Layout::Ternary.tile_bytes() }>().0.iter();
    for (tile, out) in pairs.zip(out.as_chunks_mut::<{ Layout::Trits.tile_bytes() }>().0) {
        let (words, scales) = tile.as_chunks::<WORD_BYTES>();
        if has_twos(tile) {
            return false;
        }
        let (out, rest) = out.split_at_mut(TRIT_WORDS * WORD_BYTES);
        for (word, out) in out.as_chunks_mut::<WORD_BYTES>().0.iter_mut().enumerate() {
            let quads: [_; 5] = from_fn(|quad| (&words[(5 * word + quad) / 4], (5 * word + quad) % 4 * 2));
            for (byte, out) in out.iter_mut().enumerate() {
                *out = encode(from_fn(|quad| quads[quad].0[byte] >> quads[quad].1 & 3));
            }
        }
        for (byte, out) in rest[..HALF_WORD].iter_mut().enumerate() {
            *out = words[7][byte] >> 4 | words[7][HALF_WORD + byte] & 0xf0;
        }
        rest[HALF_WORD..].copy_from_slice(scales);
    }
    true
}

/// The code of one row of a tile in one column.
pub(crate) fn code(tile: &[u8], lane: usize, column: usize) -> u8 {
    let word = column / 4 / 5;
    let place = column / 4 % 5;
    let byte = 4 * lane + column % 4;
    if word < TRIT_WORDS {
        decode(tile[word * WORD_BYTES + byte])[place]
    } else {
        tile[TRIT_WORDS * WORD_BYTES + byte % HALF_WORD] >> (byte / HALF_WORD * 4 + 2 * place) & 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_five_codes_round_trip() {
        for number in 0..243 {
            let codes = [1, 3, 9, 27, 81].map(|place| number / place % 3);
            assert_eq!(decode(encode(codes)), codes);
        }
    }
}
