//! Unpacking [five trits a byte](shohin_tiles::trits), for byte dot products and for AMX.

use std::arch::x86_64::*;
use std::mem::transmute;

use shohin_tiles::trits::{SINGLES, TRIPLES, TWOS};
use shohin_tiles::{Layout, TRIT_WORDS, WORD_BYTES};

use super::PREFETCH_BYTES;
use super::amx_product::{Halves, UnpackTile, quad_mut};
use super::int_dots::{SpanSums, record_offset, unrolled};
use crate::records::RecordFormat;
use crate::simd::{Avx512Vbmi, Simd};

const RECORD_BYTES: usize = RecordFormat::of(Layout::Trits).record_bytes();

impl SpanSums for Avx512Vbmi {
    #[inline(always)]
    unsafe fn span_sums<const L: usize, const R: usize, const N: usize>(
        self,
        tiles: [*const u8; R],
        records: *const u8,
    ) -> [[__m512i; R]; N] {
        const { assert!(L == Layout::Trits as usize) };
        let mut dots = Dots { sums: [[self.splat_int(0); R]; N], records };
        // SAFETY: the caller vouches for the tiles and the records.
        unsafe {
            for n in 0..N {
                dots.sums[n] = [self.splat_int(record_offset::<L>(records, n)); R];
            }
            unpack_trits(self, tiles, &mut dots);
        }
        dots.sums
    }
}

impl UnpackTile for Avx512Vbmi {
    #[inline(always)]
    fn unpack_tile<const L: usize>(self, tile: &[u8], out: &mut Halves) {
        assert!(L == Layout::Trits as usize && tile.len() == Layout::Trits.tile_bytes());
        // SAFETY: it is a whole tile.
        unsafe { unpack_trits(self, [tile.as_ptr()], out) }
    }
}

/// Takes the quads of `R` tiles as they are unpacked.
trait QuadSink<const R: usize> {
    /// `quad` is below 32.
    fn take(&mut self, s: Avx512Vbmi, quad: usize, codes: [__m512i; R]);
}

/// Multiplies each quad by the inputs of `N` tokens.
struct Dots<const R: usize, const N: usize> {
    sums: [[__m512i; R]; N],
    /// `N` records in a row.
    records: *const u8,
}

impl<const R: usize, const N: usize> QuadSink<R> for Dots<R, N> {
    #[inline(always)]
    fn take(&mut self, _: Avx512Vbmi, quad: usize, codes: [__m512i; R]) {
        // SAFETY: every record has 32 quads, and the `Avx512Vbmi` proves that the processor has the instructions.
        unsafe {
            for n in 0..N {
                let inputs = _mm512_set1_epi32(*self.records.add(n * RECORD_BYTES + 4 * quad).cast());
                for r in 0..R {
                    self.sums[n][r] = _mm512_dpbusd_epi32(self.sums[n][r], codes[r], inputs);
                }
            }
        }
    }
}

impl QuadSink<1> for Halves {
    #[inline(always)]
    fn take(&mut self, s: Avx512Vbmi, quad: usize, [codes]: [__m512i; 1]) {
        s.store_bytes(codes, quad_mut(self, quad));
    }
}

/// # Safety
/// Each of `tiles` must point to a tile.
#[inline(always)]
unsafe fn unpack_trits<const R: usize>(s: Avx512Vbmi, tiles: [*const u8; R], sink: &mut impl QuadSink<R>) {
    // SAFETY: the words are in the tiles, and `s` proves that the processor has the instructions.
    unsafe {
        let singles: [__m512i; 2] = transmute(SINGLES);
        let triples: [__m512i; 2] = transmute(TRIPLES);
        let (mut packed, mut codes) = ([_mm512_setzero_si512(); R], [_mm512_setzero_si512(); R]);
        for word in 0..TRIT_WORDS {
            for r in 0..R {
                let address = tiles[r].add(word * WORD_BYTES);
                s.prefetch(address.wrapping_add(PREFETCH_BYTES));
                packed[r] = _mm512_loadu_si512(address.cast());
            }
            for single in 0..2 {
                for r in 0..R {
                    codes[r] = _mm512_permutexvar_epi8(packed[r], singles[single]);
                }
                sink.take(s, 5 * word + single, codes);
            }
            for r in 0..R {
                let triple = _mm512_permutex2var_epi8(triples[0], packed[r], triples[1]);
                let negated = _mm512_movepi8_mask(packed[r]);
                packed[r] = _mm512_mask_sub_epi8(triple, negated, _mm512_set1_epi8(TWOS as i8), triple);
            }
            unpack_fields::<R, 3>(s, packed, 5 * word + 2, sink);
        }
        let nibbles = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4);
        for r in 0..R {
            let half = _mm256_loadu_si256(tiles[r].add(TRIT_WORDS * WORD_BYTES).cast());
            packed[r] = _mm512_srlv_epi32(_mm512_broadcast_i64x4(half), nibbles);
        }
        unpack_fields::<R, 2>(s, packed, 5 * TRIT_WORDS, sink);
    }
}

/// Unpacks `FIELDS` quads from number `first` on, whose codes are the 2-bit fields of `packed`.
#[inline(always)]
fn unpack_fields<const R: usize, const FIELDS: usize>(
    s: Avx512Vbmi,
    packed: [__m512i; R],
    first: usize,
    sink: &mut impl QuadSink<R>,
) {
    unrolled!(field below FIELDS => {
        let mut codes = packed;
        for r in 0..R {
            codes[r] = s.field(packed[r], 2 * field as i32, 3);
        }
        sink.take(s, first + field, codes);
    });
}
