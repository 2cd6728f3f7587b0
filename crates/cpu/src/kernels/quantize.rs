//! One token's activations as [records](crate::layout).

use crate::layout::RecordFormat;
use crate::memory::Shared;
use crate::simd::{Kernel, LANES, Simd};

/// A group whose magnitudes are all below this becomes zeros, since 127 over it could overflow.
const NEGLIGIBLE: f32 = 1e-30;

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
                // SAFETY: the record is this token's, which `new` was promised.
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
                tail[0] = (sum as i32).wrapping_mul(-format.zero).to_ne_bytes();
                tail[1] = scale.to_ne_bytes();
                if format.has_minimum {
                    tail[2] = (sum * scale).to_ne_bytes();
                }
                offset += format.span_stride();
            }
        }
    }
}
