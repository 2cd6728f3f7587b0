//! The inner loop for [five trits a byte](crate::trits).

use std::arch::x86_64::*;
use std::mem::transmute;

use super::PREFETCH_BYTES;
use super::int_dots::{record_offset, unrolled};
use crate::layout::{Layout, WORD_BYTES};
use crate::trits::{SINGLES, TRIPLES, TWOS, WORDS};

const RECORD_BYTES: usize = Layout::Trits.records().record_bytes();

/// The integers of [`span_sums`](super::int_dots::span_sums).
///
/// # Safety
/// As for that, and the processor must have AVX-512 with VNNI and VBMI.
#[inline(always)]
pub unsafe fn span_sums<const R: usize, const N: usize>(
    tiles: [*const u8; R],
    records: *const u8,
) -> [[__m512i; R]; N] {
    // SAFETY: the words are in the tiles and the quads in the records, which the caller vouches for.
    unsafe {
        let mut sums = [[_mm512_setzero_si512(); R]; N];
        for n in 0..N {
            sums[n] = [_mm512_set1_epi32(record_offset::<{ Layout::Trits as usize }>(records, n)); R];
        }
        let singles: [__m512i; 2] = transmute(SINGLES);
        let triples: [__m512i; 2] = transmute(TRIPLES);
        let (mut packed, mut codes) = ([_mm512_setzero_si512(); R], [_mm512_setzero_si512(); R]);
        for word in 0..WORDS {
            for r in 0..R {
                let address = tiles[r].add(word * WORD_BYTES);
                _mm_prefetch::<_MM_HINT_T0>(address.wrapping_add(PREFETCH_BYTES).cast());
                packed[r] = _mm512_loadu_si512(address.cast());
            }
            for single in 0..2 {
                for r in 0..R {
                    codes[r] = _mm512_permutexvar_epi8(packed[r], singles[single]);
                }
                add_quad(&mut sums, codes, records, 5 * word + single);
            }
            for r in 0..R {
                let (triple, negated) = (
                    _mm512_permutex2var_epi8(triples[0], packed[r], triples[1]),
                    _mm512_movepi8_mask(packed[r]),
                );
                packed[r] = _mm512_mask_sub_epi8(triple, negated, _mm512_set1_epi8(TWOS as i8), triple);
            }
            add_fields::<R, N, 3>(&mut sums, packed, records, 5 * word + 2);
        }
        let nibbles = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4);
        for r in 0..R {
            let half = _mm256_loadu_si256(tiles[r].add(WORDS * WORD_BYTES).cast());
            packed[r] = _mm512_srlv_epi32(_mm512_broadcast_i64x4(half), nibbles);
        }
        add_fields::<R, N, 2>(&mut sums, packed, records, 5 * WORDS);
        sums
    }
}

/// Adds so many quads from `first` on, whose codes are fields of two bits.
///
/// # Safety
/// As for [`add_quad`].
#[inline(always)]
unsafe fn add_fields<const R: usize, const N: usize, const FIELDS: usize>(
    sums: &mut [[__m512i; R]; N],
    packed: [__m512i; R],
    records: *const u8,
    first: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        unrolled!(field below FIELDS => {
            let mut codes = packed;
            for r in 0..R {
                let shifted = _mm512_srl_epi16(packed[r], _mm_cvtsi32_si128(2 * field as i32));
                codes[r] = _mm512_and_si512(shifted, _mm512_set1_epi8(3));
            }
            add_quad(sums, codes, records, first + field);
        });
    }
}

/// # Safety
/// `records` must point to `N` records that have this quad, and the processor must have AVX-512 with VNNI.
#[inline(always)]
unsafe fn add_quad<const R: usize, const N: usize>(
    sums: &mut [[__m512i; R]; N],
    codes: [__m512i; R],
    records: *const u8,
    quad: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        for n in 0..N {
            let inputs = _mm512_set1_epi32(*records.add(n * RECORD_BYTES + 4 * quad).cast());
            for r in 0..R {
                sums[n][r] = _mm512_dpbusd_epi32(sums[n][r], codes[r], inputs);
            }
        }
    }
}
