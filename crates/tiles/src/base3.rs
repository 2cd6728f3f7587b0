//! Ternary codes, five to a byte, for a GPU: the tiles of [`Layout::Base3`].
//!
//! A byte is a fraction of 256 whose five digits in base 3 are codes, so a GPU takes them out by multiplying by 3. The
//! five are from five **quads**, each of which is four neighbouring columns. A tile's 32 quads lie so that each quarter
//! of its columns, which one thread takes on tensor cores, needs only three of the seven words:
//!
//! | Word | Holds |
//! |---|---|
//! | 0 to 3 | The first five quads of each quarter |
//! | 4, 5 | The last three quads of quarter 0 or 1, and then two of quarter 2 or 3 |
//! | 6 | In each row's low half, the last quads of quarters 2 and 3 as 2-bit fields. In its high half, the scale |
//!
//! `gpu/src/kernels/product/tiles.wgsl` reads them.

use std::array::from_fn;

use crate::layout::{Layout, STRIP_ROWS, WORD_BYTES};
use crate::trits::has_twos;

const QUADS_OF_WORDS: [[usize; 5]; 6] = [
    [0, 1, 2, 3, 4],
    [8, 9, 10, 11, 12],
    [16, 17, 18, 19, 20],
    [24, 25, 26, 27, 28],
    [5, 6, 7, 21, 22],
    [13, 14, 15, 29, 30],
];
const QUADS_OF_LAST_WORD: [usize; 2] = [23, 31];

/// Converts [`Layout::Ternary`] tiles. Returns false if they [have twos](has_twos).
#[must_use]
pub(crate) fn pack_from_ternary(tiles: &[u8], out: &mut [u8]) -> bool {
    let tiles = tiles.as_chunks::<{ Layout::Ternary.tile_bytes() }>().0;
    for (tile, out) in tiles.iter().zip(out.as_chunks_mut::<{ Layout::Base3.tile_bytes() }>().0) {
        if has_twos(tile) {
            return false;
        }
        let (words, scales) = tile.as_chunks::<WORD_BYTES>();
        let code = |quad: usize, byte: usize| u16::from(words[quad / 4][byte] >> (quad % 4 * 2) & 3);
        let out = out.as_chunks_mut::<WORD_BYTES>().0;
        for (out, quads) in out.iter_mut().zip(QUADS_OF_WORDS) {
            *out = from_fn(|byte| {
                let number = quads.iter().fold(0, |number, &quad| 3 * number + code(quad, byte));
                (256 * number).div_ceil(243) as u8
            });
        }
        let last_word = out[QUADS_OF_WORDS.len()].as_chunks_mut::<4>().0;
        for (row, out) in (0..STRIP_ROWS).zip(last_word) {
            let [first, second] = QUADS_OF_LAST_WORD;
            let nibble =
                |column: usize| (code(first, 4 * row + column) | code(second, 4 * row + column) << 2) as u8;
            *out = [
                nibble(0) | nibble(2) << 4,
                nibble(1) | nibble(3) << 4,
                scales[2 * row],
                scales[2 * row + 1],
            ];
        }
    }
    true
}
