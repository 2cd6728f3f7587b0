//! The inner loop for binary weights on processors without an int8 dot product.
//!
//! Four weights are an index into the sixteen sums that their inputs can make, so one shuffle does the work of four
//! multiplications. The sums are kept as two digits of five bits, and a span's eight look-ups add up within a byte.
//! The integers are those of [`int_dots`](super::int_dots), and are scaled in the same way.

use std::ops::Range;

use bytemuck::cast_slice;
use shohin_tiles::{Layout, Packing, WORD_BYTES};

use super::int_dots::unrolled;
use super::product::Product;
use crate::matrix::BAND_STRIPS;
use crate::memory::Aligned;
use crate::records::{PANEL_TOKENS, Record, RecordFormat};
use crate::simd::{ByteShuffle, Kernel, Simd};

const FORMAT: RecordFormat = RecordFormat::of(Layout::Binary);
const TILE_BYTES: usize = Layout::Binary.tile_bytes();
/// The index vectors in a tile, each of which covers sixteen columns.
const NIBBLES: usize = FORMAT.span / 16;
/// Every table entry is raised by 512 to make it positive. This is the total that adds to a row's sum.
const BIAS: i32 = 2 * 512 * (FORMAT.span as i32 / 4);
/// How far ahead in each strip to prefetch.
const TILES_AHEAD: usize = 2;
/// Strips that share each load of a table. A band is whole pairs.
const PAIR: usize = 2;

/// A product with a [transposed](shohin_tiles::Packing::transposed) matrix. Each span's tables are shared by
/// `DECODE` strips if there is one token, and by `PREFILL` strips otherwise.
pub fn multiply<Q: ByteShuffle, const DECODE: usize, const PREFILL: usize>(product: &Product<'_>) {
    assert_eq!(product.packing(), Packing { layout: Layout::Binary, transposed: true });
    let s = Q::detect().expect("the plan is for this processor");
    s.enter(Lookups::<Q, DECODE, PREFILL>(s, product));
}

struct Lookups<'a, Q, const DECODE: usize, const PREFILL: usize>(Q, &'a Product<'a>);

impl<Q: ByteShuffle, const DECODE: usize, const PREFILL: usize> Kernel for Lookups<'_, Q, DECODE, PREFILL> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self(s, product) = self;
        match product.tokens.len() {
            1 => blocks::<Q, DECODE, 1>(s, product),
            _ => blocks::<Q, PREFILL, PANEL_TOKENS>(s, product),
        }
    }
}

#[inline(always)]
fn blocks<Q: ByteShuffle, const R: usize, const N: usize>(s: Q, product: &Product<'_>) {
    let Product { strips, tokens, .. } = product;
    for strip in strips.clone().step_by(R) {
        for token in tokens.clone().step_by(N) {
            block::<Q, R, N>(s, product, strip..strips.end.min(strip + R), token..tokens.end.min(token + N));
        }
    }
}

/// Up to `R` strips times up to `N` tokens of one panel. The tables of a span are made once for all the strips.
#[inline(always)]
fn block<Q: ByteShuffle, const R: usize, const N: usize>(
    s: Q,
    product: &Product<'_>,
    strips: Range<usize>,
    tokens: Range<usize>,
) {
    let columns = product.input.width();
    let count = tokens.len().min(N);
    let spans = columns / FORMAT.span;
    let strip_bytes = Layout::Binary.strip_bytes(columns);
    // The strips are taken in the order in which they lie in memory, whose regular stride the processor can foresee.
    let in_order = (0..BAND_STRIPS).flat_map(|quarter| strips.clone().skip(quarter).step_by(BAND_STRIPS));
    let mut starts = [std::ptr::null(); R];
    for (start, strip) in starts.iter_mut().zip(in_order.clone()) {
        *start = product.target.tiles(strip).as_ptr();
    }
    let Aligned(totals) = &mut Aligned([[s.splat(0.0); N]; R]);
    let Aligned(tables) = &mut Aligned([[[s.splat_int(0); 2]; NIBBLES]; N]);
    let start = FORMAT.token_offset(tokens.start, columns);
    let records: &[Record] = cast_slice(&product.records[start..][..FORMAT.bytes(1, columns)]);
    let mut tails = [(0, 0.0); N];
    for span in 0..spans {
        let panel = &records[span * PANEL_TOKENS..][..count];
        for (n, Record { codes, offset, scale }) in panel.iter().enumerate() {
            unrolled!(nibble below NIBBLES => {
                tables[n][nibble] = s.subset_sums(&codes.as_chunks().0[nibble]);
            });
            tails[n] = (offset - BIAS, *scale);
        }
        // After a strip's last tile comes the first of its successor in the next block.
        let skipped = if span + TILES_AHEAD >= spans { strips.len() / BAND_STRIPS - 1 } else { 0 };
        let ahead = TILES_AHEAD * TILE_BYTES + skipped * strip_bytes;
        let pairs = starts[..strips.len()].as_chunks::<PAIR>().0.iter().zip(totals.as_chunks_mut::<PAIR>().0);
        for (starts, totals) in pairs {
            let (mut indices, mut scales) = ([[s.splat_int(0); NIBBLES]; PAIR], [s.splat(0.0); PAIR]);
            for r in 0..PAIR {
                // SAFETY: a strip has a tile for each span.
                let tile: &[u8; TILE_BYTES] = unsafe { &*starts[r].add(span * TILE_BYTES).cast() };
                for line in 0..TILE_BYTES.div_ceil(WORD_BYTES) {
                    s.prefetch(tile.as_ptr().wrapping_add(ahead + line * WORD_BYTES));
                }
                let (words, tile_scales) = tile.as_chunks();
                for nibble in 0..NIBBLES {
                    indices[r][nibble] = s.field(s.load_bytes(&words[nibble / 2]), nibble as i32 % 2 * 4, 15);
                }
                // SAFETY: sixteen scales follow the codes, and are aligned.
                scales[r] = s.load_f16(unsafe { &*tile_scales.as_ptr().cast() });
            }
            for n in 0..count {
                let digits = look_up_span(s, &tables[n], &indices);
                let (start, input_scale) = tails[n];
                for r in 0..PAIR {
                    let sums = s.to_floats(s.join(digits[r][0], digits[r][1], start));
                    totals[r][n] = s.fma(sums, s.mul(scales[r], s.splat(input_scale)), totals[r][n]);
                }
            }
        }
    }
    for (totals, strip) in totals.iter().zip(in_order) {
        for (&total, token) in totals.iter().zip(tokens.clone()) {
            product.epilogue(s, token, strip, total);
        }
    }
}

/// For each strip, the sums of the low digits and of the high ones.
#[inline(always)]
fn look_up_span<Q: ByteShuffle>(
    s: Q,
    tables: &[[Q::Ints; 2]; NIBBLES],
    indices: &[[Q::Ints; NIBBLES]; PAIR],
) -> [[Q::Ints; 2]; PAIR] {
    let mut sums = [[s.splat_int(0); 2]; PAIR];
    unrolled!(nibble below NIBBLES => {
        for digit in 0..2 {
            for r in 0..PAIR {
                let found = s.look_up(tables[nibble][digit], indices[r][nibble]);
                // Left to itself the optimiser regroups the additions, and runs out of registers.
                sums[r][digit] =
                    if nibble == 0 { found } else { s.opaque(s.add_bytes(sums[r][digit], found)) };
            }
        }
    });
    sums
}
