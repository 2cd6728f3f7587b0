//! The inner loop for quantised weights.

use shohin_tiles::{Layout, WORD_BYTES};

use super::PREFETCH_BYTES;
use crate::records::RecordFormat;
use crate::simd::{self, Simd};

/// Unrolls a loop of up to eight iterations. The optimiser leaves long bodies rolled, and then shifts by a register,
/// which takes two more operations each time.
macro_rules! unrolled {
    ($index:ident below $end:expr => $body:block) => {
        unrolled!($index, $end, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $end:expr, $body:block, $($value:literal)*) => {{$(
        if const { $value < $end } {
            let $index: usize = $value;
            $body
        }
    )*}};
}
pub(super) use unrolled;

/// Lets an instruction set replace the generic [`span_sums`] with a faster version.
pub trait SpanSums: Simd {
    /// Without [32 vector registers](Simd::HAS_32_VECTORS): the widest codes for which passes of eight tokens beat
    /// passes of four.
    const EIGHT_TOKEN_BITS: usize = 0;
    /// Whether passes of several tokens read their records [interleaved](super::quantize::interleave_pair). A pass of
    /// one token must then be a panel of one, so codes of every width need passes of eight.
    const INTERLEAVES_TOKENS: bool = false;

    /// The same integers as the generic [`span_sums`].
    ///
    /// # Safety
    /// As for [`span_sums`].
    #[inline(always)]
    unsafe fn span_sums<const L: usize, const R: usize, const N: usize>(
        self,
        tiles: [*const u8; R],
        records: *const u8,
    ) -> [[Self::Ints; R]; N] {
        // SAFETY: the caller upholds the same contract.
        unsafe { span_sums::<Self, L, R, N>(self, tiles, records) }
    }
}

impl SpanSums for simd::Portable {}
#[cfg(target_arch = "x86_64")]
impl<const VNNI: bool> SpanSums for simd::Avx2<VNNI> {}
#[cfg(target_arch = "x86_64")]
impl<const VNNI: bool> SpanSums for simd::Avx512<VNNI> {}
#[cfg(target_feature = "simd128")]
impl SpanSums for simd::Simd128 {}

/// `R` strips in layout number `L`, times `N` tokens.
///
/// Within a span the sum is of integers, so it is exact. Spans then add up in column order, as
/// `total = fma(sum, weight scale * input scale, total)`, followed by
/// `total = fma(minimum, sum of inputs, total)` where there is a minimum.
///
/// # Safety
/// Each of `strips` must point to `spans` tiles, and `records` to the first record of the first of `N`
/// tokens in one panel of `spans` spans.
#[inline(always)]
pub unsafe fn int_dots<S: SpanSums, const L: usize, const R: usize, const N: usize>(
    s: S,
    mut strips: [*const u8; R],
    mut records: *const u8,
    spans: usize,
) -> [[S::Floats; R]; N] {
    let layout = const { Layout::ALL[L] };
    let format = RecordFormat::of(layout);
    let mut totals = [[s.splat(0.0); R]; N];
    for _ in 0..spans {
        // SAFETY: the pointers stay on one tile of each strip and on the matching records, and the
        // offsets are those of `layout`. Tiles and records are aligned for what they hold.
        unsafe {
            let sums = s.span_sums::<L, R, N>(strips, records);
            for r in 0..R {
                let scales = strips[r].add(layout.code_bytes());
                s.prefetch(scales.wrapping_add(PREFETCH_BYTES));
                let scales = if layout.scale_bytes() == 2 {
                    s.load_f16(&*scales.cast())
                } else {
                    s.load(&*scales.cast())
                };
                for n in 0..N {
                    let tail = records.add(n * format.record_bytes() + format.span).cast::<f32>();
                    totals[n][r] =
                        s.fma(s.to_floats(sums[n][r]), s.mul(scales, s.splat(*tail.add(1))), totals[n][r]);
                    if format.has_minimum {
                        let minimums = s.load(&*strips[r].add(layout.scales_end()).cast());
                        totals[n][r] = s.fma(minimums, s.splat(*tail.add(2)), totals[n][r]);
                    }
                }
                strips[r] = strips[r].add(layout.tile_bytes());
            }
            records = records.wrapping_add(format.span_stride());
        }
    }
    totals
}

/// The exact sums of weight codes times input codes over one span. Each word is unpacked once for all `N` tokens.
/// Narrow codes include their zero point, which the record's offset cancels.
///
/// # Safety
/// Each of `tiles` must point to a tile, and `records` to `N` records in a row.
#[inline(always)]
pub unsafe fn span_sums<S: Simd, const L: usize, const R: usize, const N: usize>(
    s: S,
    tiles: [*const u8; R],
    records: *const u8,
) -> [[S::Ints; R]; N] {
    let layout = const { Layout::ALL[L] };
    let bits = layout.bits();
    let signed = layout.bits() == 8;
    let format = RecordFormat::of(layout);
    // SAFETY: the records are those that the caller vouches for.
    let offset = |n: usize| unsafe { record_offset::<L>(records, n) };

    let mut sums = [[s.begin_dots(0, signed); R]; N];
    for n in 0..N {
        sums[n] = [s.begin_dots(offset(n), signed); R];
    }
    // An iteration takes whole words and a multiple of 16 columns, so that each field's input index is a constant.
    let turn_words = bits.div_ceil(2);
    let fields = 8 / bits;
    for turn in 0..layout.code_bytes() / WORD_BYTES / turn_words {
        unrolled!(word below Layout::ALL[L].bits().div_ceil(2) => {
            let mut packed = [s.splat_int(0); R];
            for r in 0..R {
                let address = tiles[r].wrapping_add((turn * turn_words + word) * WORD_BYTES);
                s.prefetch(address.wrapping_add(PREFETCH_BYTES));
                // SAFETY: the word is in the tile.
                packed[r] = s.load_bytes(unsafe { &*address.cast() });
            }
            unrolled!(field below 8 / Layout::ALL[L].bits() => {
                let mut codes = packed;
                for r in 0..R {
                    codes[r] = unpack::<S, L>(s, packed[r], field);
                }
                let four = word * fields + field;
                let start = 4 * turn * turn_words * fields + four / 4 * 16;
                for n in 0..N {
                    // SAFETY: these are sixteen of the record's codes.
                    let inputs = unsafe { &*records.add(n * format.record_bytes() + start).cast() };
                    for r in 0..R {
                        sums[n][r] = s.dot(sums[n][r], codes[r], inputs, four % 4, signed);
                    }
                }
            });
        });
    }
    let mut ended = [[s.splat_int(0); R]; N];
    for n in 0..N {
        for r in 0..R {
            ended[n][r] = s.end_dots(sums[n][r], offset(n), signed);
        }
    }
    ended
}

/// One field of each byte of a word, as a code.
#[inline(always)]
pub fn unpack<S: Simd, const L: usize>(s: S, packed: S::Ints, field: usize) -> S::Ints {
    match const { Layout::ALL[L].bits() } {
        1 => s.field(packed, field as i32 - 1, 2),
        bits @ (2 | 4) => s.field(packed, (field * bits) as i32, (1 << bits) - 1),
        _ => packed,
    }
}

/// The initial value of a token's sum, which cancels the weights' zero point.
///
/// # Safety
/// `records` must point to a record, with this token's after it in the same panel.
#[inline(always)]
pub unsafe fn record_offset<const L: usize>(records: *const u8, token: usize) -> i32 {
    let format = const { RecordFormat::of(Layout::ALL[L]) };
    // SAFETY: the offset follows the codes.
    unsafe { *records.add(token * format.record_bytes() + format.span).cast() }
}
