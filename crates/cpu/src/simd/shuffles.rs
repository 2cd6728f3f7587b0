//! The byte shuffles that [look-ups](crate::kernels::lookups) are made of.

use std::arch::x86_64::*;

use super::{Avx2, Avx512, Simd};

/// An instruction set whose [`Ints`](Simd::Ints) are also four **quarters** of sixteen bytes, each a table or indices into one.
pub trait ByteShuffle: Simd {
    /// Entry `e` of quarter `q` is 512 plus those of `inputs[q + 4 * k]` for which `e` has bit `k`. That makes ten
    /// bits, and these are the low five and the high five.
    fn subset_sums(self, inputs: &[u8; 16]) -> [Self::Ints; 2];
    /// The indices must be below 16.
    fn look_up(self, table: Self::Ints, indices: Self::Ints) -> Self::Ints;
    fn add_bytes(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Lane `r` is `start` plus twice the sum over the quarters of `low[r] + 32 * high[r]`, which must be below 32,768.
    fn join(self, low: Self::Ints, high: Self::Ints, start: i32) -> Self::Ints;
}

/// For each of a quarter's pairs of bytes, `first + 4 * byte` plus the number of the quarter.
const fn inputs_from(first: usize) -> [u8; 64] {
    let (mut bytes, mut index) = ([0; 64], 0);
    while index < 64 {
        bytes[index] = (first + index % 2 * 4 + index / 16) as u8;
        index += 1;
    }
    bytes
}

/// For each of a quarter's eight entries from `first` on, its bits `bit` and `bit + 1`.
const fn bits_of(first: usize, bit: usize) -> [u8; 64] {
    let (mut bytes, mut index) = ([0; 64], 0);
    while index < 64 {
        bytes[index] = ((first + index % 16 / 2) >> (bit + index % 2) & 1) as u8;
        index += 1;
    }
    bytes
}

const INPUTS: [[u8; 64]; 2] = [inputs_from(0), inputs_from(8)];
const LOW_BITS: [u8; 64] = bits_of(0, 0);
const HIGH_BITS: [[u8; 64]; 2] = [bits_of(0, 2), bits_of(8, 2)];
/// Twice the place values of the low digit and the high digit.
const PLACE_VALUES: [i8; 2] = [2, 64];

impl ByteShuffle for Avx512<false> {
    intrinsics! {
        fn subset_sums(inputs: &[u8; 16]) -> [__m512i; 2] {
            let inputs = _mm512_broadcast_i32x4(_mm_loadu_si128(inputs.as_ptr().cast()));
            let pairs = halves!(|h| _mm512_shuffle_epi8(inputs, _mm512_loadu_si512(INPUTS[h].as_ptr().cast())));
            let first = _mm512_add_epi16(_mm512_maddubs_epi16(_mm512_loadu_si512(LOW_BITS.as_ptr().cast()), pairs[0]), _mm512_set1_epi16(512));
            let sums = halves!(|h| _mm512_add_epi16(first, _mm512_maddubs_epi16(_mm512_loadu_si512(HIGH_BITS[h].as_ptr().cast()), pairs[1])));
            let low = halves!(|h| _mm512_and_si512(sums[h], _mm512_set1_epi16(31)));
            let high = halves!(|h| _mm512_srli_epi16::<5>(sums[h]));
            [_mm512_packus_epi16(low[0], low[1]), _mm512_packus_epi16(high[0], high[1])]
        }
        fn look_up(table: __m512i, indices: __m512i) -> __m512i { _mm512_shuffle_epi8(table, indices) }
        fn add_bytes(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi8(a, b) }
        fn join(low: __m512i, high: __m512i, start: i32) -> __m512i {
            let by_fours = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let by_rows = _mm512_set4_epi32(0x0f0b_0703, 0x0e0a_0602, 0x0d09_0501, 0x0c08_0400);
            // Left to itself the optimiser merges the two shuffles, and then needs ten instructions for them.
            let fours = halves!(|h| super::avx512::opaque(_mm512_permutexvar_epi32(by_fours, [low, high][h])));
            let digits = halves!(|h| _mm512_shuffle_epi8(fours[h], by_rows));
            let pairs = halves!(|h| _mm512_maddubs_epi16(digits[h], _mm512_set1_epi8(PLACE_VALUES[h])));
            _mm512_add_epi32(_mm512_madd_epi16(_mm512_add_epi16(pairs[0], pairs[1]), _mm512_set1_epi16(1)), _mm512_set1_epi32(start))
        }
    }
}

impl ByteShuffle for Avx2<false> {
    intrinsics! {
        fn subset_sums(inputs: &[u8; 16]) -> [[__m256i; 2]; 2] {
            let inputs = _mm256_broadcastsi128_si256(_mm_loadu_si128(inputs.as_ptr().cast()));
            let sums = halves!(|h| {
                let pairs = halves!(|k| _mm256_shuffle_epi8(inputs, _mm256_loadu_si256(INPUTS[k][32 * h..].as_ptr().cast())));
                let first = _mm256_add_epi16(_mm256_maddubs_epi16(_mm256_loadu_si256(LOW_BITS.as_ptr().cast()), pairs[0]), _mm256_set1_epi16(512));
                halves!(|k| _mm256_add_epi16(first, _mm256_maddubs_epi16(_mm256_loadu_si256(HIGH_BITS[k].as_ptr().cast()), pairs[1])))
            });
            let mask = _mm256_set1_epi16(31);
            [
                halves!(|h| _mm256_packus_epi16(_mm256_and_si256(sums[h][0], mask), _mm256_and_si256(sums[h][1], mask))),
                halves!(|h| _mm256_packus_epi16(_mm256_srli_epi16::<5>(sums[h][0]), _mm256_srli_epi16::<5>(sums[h][1]))),
            ]
        }
        fn look_up(table: [__m256i; 2], indices: [__m256i; 2]) -> [__m256i; 2] { halves!(|h| _mm256_shuffle_epi8(table[h], indices[h])) }
        fn add_bytes(a: [__m256i; 2], b: [__m256i; 2]) -> [__m256i; 2] { halves!(|h| _mm256_add_epi8(a[h], b[h])) }
        fn join(low: [__m256i; 2], high: [__m256i; 2], start: i32) -> [__m256i; 2] {
            let place_values = _mm256_set1_epi16(i16::from(PLACE_VALUES[0]) | i16::from(PLACE_VALUES[1]) << 8);
            let digits = [halves!(|k| _mm256_unpacklo_epi8(low[k], high[k])), halves!(|k| _mm256_unpackhi_epi8(low[k], high[k]))];
            halves!(|h| {
                let values = halves!(|k| _mm256_maddubs_epi16(digits[h][k], place_values));
                let pairs = _mm256_add_epi16(values[0], values[1]);
                let sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256::<1>(pairs));
                _mm256_add_epi32(_mm256_cvtepu16_epi32(sums), _mm256_set1_epi32(start))
            })
        }
    }
}
