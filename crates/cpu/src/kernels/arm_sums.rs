//! Two variants of [`span_sums`] for Arm, where a strip takes four registers. They give the same integers.

use std::arch::aarch64::*;
use std::arch::asm;

use shohin_tiles::{Layout, WORD_BYTES};

use super::PREFETCH_BYTES;
use super::int_dots::{SpanSums, record_offset, span_sums, unpack, unrolled};
use crate::records::{PANEL_TOKENS, RecordFormat};
use crate::simd::{Neon, Simd};

type Ints = [int32x4_t; 4];
const HALF_WORD: usize = WORD_BYTES / 2;

impl<const DOT: bool, const MATRIX: bool> SpanSums for Neon<DOT, MATRIX> {
    const EIGHT_TOKEN_BITS: usize = if MATRIX { 8 } else { 2 * DOT as usize };
    const INTERLEAVES_TOKENS: bool = MATRIX;

    #[inline(always)]
    unsafe fn span_sums<const L: usize, const R: usize, const N: usize>(
        self,
        tiles: [*const u8; R],
        records: *const u8,
    ) -> [[Ints; R]; N] {
        // SAFETY: the caller upholds the same contract, and `MATRIX` means that `detect` found i8mm.
        unsafe {
            if const { MATRIX && N > 1 } {
                in_pairs::<Self, L, R, N>(self, tiles, records)
            } else if const { N > if DOT { 4 } else { 2 } } {
                in_halves::<Self, L, R, N>(self, tiles, records)
            } else {
                span_sums::<Self, L, R, N>(self, tiles, records)
            }
        }
    }
}

/// Eight rows at a time, so that twice as many tokens' sums fit the registers and share the unpacking. Each
/// half runs as the start of a strip, and the optimiser drops the rest.
///
/// # Safety
/// As for [`span_sums`].
#[inline(always)]
unsafe fn in_halves<S: Simd<Ints = Ints>, const L: usize, const R: usize, const N: usize>(
    s: S,
    tiles: [*const u8; R],
    records: *const u8,
) -> [[Ints; R]; N] {
    // SAFETY: half a word past a tile's codes is still among its scales.
    let (mut sums, high) = unsafe {
        let later = tiles.map(|tile| tile.add(HALF_WORD));
        (span_sums::<S, L, R, N>(s, tiles, records), span_sums::<S, L, R, N>(s, later, records))
    };
    for n in 0..N {
        for r in 0..R {
            (sums[n][r][2], sums[n][r][3]) = (high[n][r][0], high[n][r][1]);
        }
    }
    sums
}

/// With `smmla`, which multiplies two tokens by two rows over eight columns. A row has four columns in a word,
/// so the words of a tile's first half are zipped with those of its second, as the records were.
///
/// # Safety
/// As for [`span_sums`], with the records [interleaved](super::quantize::interleave_pair); and the processor must have i8mm.
#[inline(always)]
unsafe fn in_pairs<S: Simd<Ints = Ints>, const L: usize, const R: usize, const N: usize>(
    s: S,
    tiles: [*const u8; R],
    records: *const u8,
) -> [[Ints; R]; N] {
    let mut sums = [[s.splat_int(0); R]; N];
    for r in 0..R {
        // SAFETY: the caller upholds the same contract.
        unsafe {
            let low = eight_rows_in_pairs::<S, L, N>(s, tiles[r], records);
            let high = eight_rows_in_pairs::<S, L, N>(s, tiles[r].add(HALF_WORD), records);
            for n in 0..N {
                let [a, b, c, d] = low[n / 2];
                let [e, f, g, h] = high[n / 2];
                sums[n][r] =
                    [token_sums(n, a, b), token_sums(n, c, d), token_sums(n, e, f), token_sums(n, g, h)];
            }
        }
    }
    sums
}

/// For each pair of tokens, four registers: each has two rows' sums for the one token and then for the other.
///
/// # Safety
/// As for [`in_pairs`], with `rows` at the start or the middle of a tile's first word.
#[inline(always)]
unsafe fn eight_rows_in_pairs<S: Simd<Ints = Ints>, const L: usize, const N: usize>(
    s: S,
    rows: *const u8,
    records: *const u8,
) -> [Ints; PANEL_TOKENS / 2] {
    let layout = const { Layout::ALL[L] };
    let bits = layout.bits();
    let format = RecordFormat::of(layout);
    let half_bytes = layout.code_bytes() / 2;
    let mut sums = [s.splat_int(0); PANEL_TOKENS / 2];
    // SAFETY: the reads are of the tile's codes, and of records in one panel, which has room for a last token's partner.
    unsafe {
        for pair in 0..if bits < 8 { N.div_ceil(2) } else { 0 } {
            let offset = |n| record_offset::<L>(records, 2 * pair + n);
            sums[pair] = [vcombine_s32(vdup_n_s32(offset(0)), vdup_n_s32(offset(1))); 4];
        }
        for word in 0..half_bytes / WORD_BYTES {
            let (early, late) = (rows.add(word * WORD_BYTES), rows.add(word * WORD_BYTES + half_bytes));
            s.prefetch(early.wrapping_add(PREFETCH_BYTES));
            s.prefetch(late.wrapping_add(PREFETCH_BYTES));
            let [a, b, ..] = s.load_bytes(&*early.cast());
            let [c, d, ..] = s.load_bytes(&*late.cast());
            let packed = [vzip1q_s32(a, c), vzip2q_s32(a, c), vzip1q_s32(b, d), vzip2q_s32(b, d)];
            let start = format.paired_offset(word * (8 / bits));
            unrolled!(field below 8 / Layout::ALL[L].bits() => {
                let codes = unpack::<S, L>(s, packed, field);
                for pair in 0..N.div_ceil(2) {
                    let inputs = vld1q_s32(records.add(2 * pair * format.record_bytes() + start + 16 * field).cast());
                    for q in 0..4 {
                        sums[pair][q] = smmla(sums[pair][q], inputs, codes[q]);
                    }
                }
            });
        }
    }
    sums
}

/// Four rows' sums for one token of a pair.
#[inline]
#[target_feature(enable = "neon")]
fn token_sums(token: usize, first_rows: int32x4_t, next_rows: int32x4_t) -> int32x4_t {
    let (a, b) = (vreinterpretq_s64_s32(first_rows), vreinterpretq_s64_s32(next_rows));
    vreinterpretq_s32_s64(if token.is_multiple_of(2) { vzip1q_s64(a, b) } else { vzip2q_s64(a, b) })
}

/// The int8 matrix multiply-add, in assembly because its intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn smmla(mut sums: int32x4_t, inputs: int32x4_t, codes: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) inputs, in(vreg) codes,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
