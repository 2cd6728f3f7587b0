//! The inner loop for [five trits a byte](shohin_tiles::trits).

use std::arch::x86_64::*;
use std::mem::transmute;

use shohin_tiles::trits::{SINGLES, TRIPLES, TWOS};
use shohin_tiles::{Layout, TRIT_WORDS, WORD_BYTES};

use super::PREFETCH_BYTES;
use super::int_dots::{SpanSums, record_offset, unrolled};
use crate::records::RecordFormat;
use crate::simd::Avx512Vbmi;

const RECORD_BYTES: usize = RecordFormat::of(Layout::Trits).record_bytes();

impl SpanSums for Avx512Vbmi {
    #[inline(always)]
    unsafe fn span_sums<const L: usize, const R: usize, const N: usize>(
        self,
        tiles: [*const u8; R],
        records: *const u8,
    ) -> [[__m512i; R]; N] {
        const { assert!(L == Layout::Trits as usize) };
        // SAFETY: the words are in the tiles and the quads in the records, by the caller's contract, and
        // `self` proves that the processor has the instructions.
        unsafe {
            let mut sums = [[_mm512_setzero_si512(); R]; N];
            for n in 0..N {
                sums[n] = [_mm512_set1_epi32(record_offset::<{ Layout::Trits as usize }>(records, n)); R];
            }
            let singles: [__m512i; 2] = transmute(SINGLES);
            let triples: [__m512i; 2] = transmute(TRIPLES);
            let (mut packed, mut codes) = ([_mm512_setzero_si512(); R], [_mm512_setzero_si512(); R]);
            for word in 0..TRIT_WORDS {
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
                    let triple = _mm512_permutex2var_epi8(triples[0], packed[r], triples[1]);
                    let negated = _mm512_movepi8_mask(packed[r]);
                    packed[r] = _mm512_mask_sub_epi8(triple, negated, _mm512_set1_epi8(TWOS as i8), triple);
                }
                add_fields::<R, N, 3>(&mut sums, packed, records, 5 * word + 2);
            }
            let nibbles = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4);
            for r in 0..R {
                let half = _mm256_loadu_si256(tiles[r].add(TRIT_WORDS * WORD_BYTES).cast());
                packed[r] = _mm512_srlv_epi32(_mm512_broadcast_i64x4(half), nibbles);
            }
            add_fields::<R, N, 2>(&mut sums, packed, records, 5 * TRIT_WORDS);
            sums
        }
    }
}

/// Adds `FIELDS` quads from number `first` on, whose codes are the 2-bit fields of `packed`.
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
    // SAFETY: the caller upholds the same contract.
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
    // SAFETY: the caller upholds the same contract.
    unsafe {
        for n in 0..N {
            let inputs = _mm512_set1_epi32(*records.add(n * RECORD_BYTES + 4 * quad).cast());
            for r in 0..R {
                sums[n][r] = _mm512_dpbusd_epi32(sums[n][r], codes[r], inputs);
            }
        }
    }
}
