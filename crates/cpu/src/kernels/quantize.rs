//! Quantises activations into [records](crate::records).

use shohin_tiles::Layout;

use crate::memory::Shared;
use crate::records::RecordFormat;
use crate::simd::{Kernel, LANES, Simd};

/// A group whose magnitudes are all below this becomes zeros, since dividing 127 by it could overflow.
const NEGLIGIBLE: f32 = 1e-30;
/// The size of two of the longest records, in 32-bit words.
const PAIR_WORDS: usize = 2 * RecordFormat::of(Layout::Ternary).record_bytes() / 4;

pub struct Quantize<'a> {
    values: &'a [f32],
    token: usize,
    format: RecordFormat,
    records: Shared<'a, u8>,
}

impl<'a> Quantize<'a> {
    /// # Safety
    /// Nothing else may use this token's records until the kernel has run.
    pub unsafe fn new(
        values: &'a [f32],
        token: usize,
        format: RecordFormat,
        records: Shared<'a, u8>,
    ) -> Self {
        Self { values, token, format, records }
    }
}

impl Kernel for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let format = self.format;
        let mut offset = format.token_offset(self.token, self.values.len());
        for group in self.values.as_chunks().0.chunks(format.group / LANES) {
            let mut largest = s.splat(0.0);
            for values in group {
                largest = s.max(largest, s.abs(s.load(values)));
            }
            let largest = s.max_lane(largest);
            let (scale, inverse) =
                if largest < NEGLIGIBLE { (0.0, 0.0) } else { (largest / 127.0, 127.0 / largest) };

            for span in group.chunks(format.span / LANES) {
                // SAFETY: the caller of `new` guaranteed exclusive use of this token's records.
                let record = unsafe { self.records.part(offset, format.record_bytes()) };
                let (codes, tail) = record.split_at_mut(format.span);
                let mut sum = s.splat(0.0);
                for (values, codes) in span.iter().zip(codes.as_chunks_mut().0) {
                    let rounded = s.round(s.mul(s.load(values), s.splat(inverse)));
                    s.store_i8(rounded, codes);
                    sum = s.add(sum, rounded);
                }
                // Whole numbers this small add up exactly.
                let sum = s.sum_lanes(sum);
                let tail = tail.as_chunks_mut().0;
                tail[0] = (sum as i32).wrapping_mul(-format.zero_point).to_ne_bytes();
                tail[1] = scale.to_ne_bytes();
                if format.has_minimum {
                    tail[2] = (sum * scale).to_ne_bytes();
                }
                offset += format.span_stride();
            }
        }
    }
}

/// Interleaves the codes of an even `token` with those of the next, for kernels that multiply two tokens at once. Each
/// sixteen codes become four from the span's first half and four from its second, of the first token and then of the
/// second.
///
/// # Safety
/// Nothing else may use these two tokens' records meanwhile.
pub unsafe fn interleave_pair(format: RecordFormat, token: usize, columns: usize, records: Shared<'_, u8>) {
    let (half, second) = (format.span / 8, format.record_bytes() / 4);
    for span in 0..columns / format.span {
        let start = format.token_offset(token, columns) + span * format.span_stride();
        // SAFETY: these are the two tokens' records for one span.
        let words = unsafe { records.part(start, 2 * format.record_bytes()) }.as_chunks_mut().0;
        let mut plain = [[0; 4]; PAIR_WORDS];
        plain[..words.len()].copy_from_slice(words);
        for unit in 0..half {
            let woven = [unit, unit + half, second + unit, second + unit + half].map(|word| plain[word]);
            words[format.paired_offset(unit) / 4..][..4].copy_from_slice(&woven);
        }
    }
}
