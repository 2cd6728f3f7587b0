//! Two ways to the integers of [`span_sums`] that suit Arm, where a strip takes four registers.

use std::arch::aarch64::*;
use std::arch::asm;

use super::PREFETCH_BYTES;
use super::int_dots::{record_offset, span_sums, unpack, unrolled};
use crate::layout::{Layout, PANEL_TOKENS, WORD_BYTES};
use crate::simd::Simd;

type Ints = [int32x4_t; 4];
const HALF_WORD: usize = WORD_BYTES / 2;

/// Eight rows at a time, so that twice as many tokens' sums fit the registers and share the unpacking. Each
/// half runs as the start of a strip, and the optimiser drops the rest.
///
/// # Safety
/// As for [`span_sums`].
#[inline(always)]
pub unsafe fn in_halves<S: Simd<Ints = Ints>, const L: usize, const R: usize, const N: usize>(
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
/// As for [`span_sums`], with the records [paired](super::quantize::Pair); and the processor must have i8mm.
#[inline(always)]
pub unsafe fn in_pairs<S: Simd<Ints = Ints>, const L: usize, const R: usize, const N: usize>(
    s: S,
    tiles: [*const u8; R],
    records: *const u8,
) -> [[Ints; R]; N] {
    let mut sums = [[s.splat_int(0); R]; N];
    for r in 0..R {
        // SAFETY: the caller's promise.
        unsafe {
            let low = eight_rows_in_pairs::<S, L, N>(s, tiles[r], records);
            let high = eight_rows_in_pairs::<S, L, N>(s, tiles[r].add(HALF_WORD), records);
            for n in 0..N {
                let ([a, b, c, d], [e, f, g, h]) = (low[n / 2], high[n / 2]);
                sums[n][r] = [of_token(n, a, b), of_token(n, c, d), of_token(n, e, f), of_token(n, g, h)];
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
    let (bits, format, half_bytes) = (layout.bits(), layout.records(), layout.code_bytes() / 2);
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
            let ([a, b, ..], [c, d, ..]) = (s.load_bytes(&*early.cast()), s.load_bytes(&*late.cast()));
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
fn of_token(token: usize, first_rows: int32x4_t, next_rows: int32x4_t) -> int32x4_t {
    let (a, b) = (vreinterpretq_s64_s32(first_rows), vreinterpretq_s64_s32(next_rows));
    vreinterpretq_s32_s64(if token.is_multiple_of(2) { vzip1q_s64(a, b) } else { vzip2q_s64(a, b) })
}

/// Its intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn smmla(mut sums: int32x4_t, inputs: int32x4_t, codes: int32x4_t) -> int32x4_t {
    // SAFETY: it only computes.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) inputs, in(vreg) codes,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
