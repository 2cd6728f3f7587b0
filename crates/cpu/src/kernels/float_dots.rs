//! The inner loop for floating-point weights, keys and values.

use std::ops::Range;

use shohin_tiles::Layout;

use crate::simd::Simd;

/// For each `i` of `terms` in turn, `totals[n][r] = fma(vectors[r][i], factors[n][i], totals[n][r])`. The vectors are
/// sixteen floats in layout number `L`, stored contiguously. Each load prefetches `ahead` bytes further on, if that is given.
///
/// # Safety
/// Every such vector and factor must be readable and aligned for its type.
#[inline(always)]
pub unsafe fn float_dots<S: Simd, const L: usize, const R: usize, const N: usize>(
    s: S,
    totals: &mut [[S::Floats; R]; N],
    vectors: [*const u8; R],
    ahead: Option<isize>,
    factors: [*const f32; N],
    terms: Range<usize>,
) {
    for i in terms {
        let mut loaded = [s.splat(0.0); R];
        // SAFETY: these are the reads that the caller vouches for.
        unsafe {
            for r in 0..R {
                let vector = vectors[r].add(i * const { Layout::ALL[L].tile_bytes() });
                if let Some(ahead) = ahead {
                    s.prefetch(vector.wrapping_offset(ahead));
                }
                loaded[r] = match const { Layout::ALL[L] } {
                    Layout::F16 => s.load_f16(&*vector.cast()),
                    Layout::Bf16 => s.load_bf16(&*vector.cast()),
                    _ => s.load(&*vector.cast()),
                };
            }
            for n in 0..N {
                let factor = s.splat(*factors[n].add(i));
                for r in 0..R {
                    totals[n][r] = s.fma(loaded[r], factor, totals[n][r]);
                }
            }
        }
    }
}
