//! The lanes as two 256-bit registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Kernel, LANES, Simd};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn enter_with_vnni<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn enter_without_vnni<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut a: __m256i) -> __m256i {
    // SAFETY: no instruction is executed.
    unsafe { asm!("/* {} */", inout(ymm_reg) a, options(nomem, nostack, preserves_flags)) };
    a
}

#[inline]
#[target_feature(enable = "avx")]
pub fn sum_of_eight(a: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

#[inline]
#[target_feature(enable = "avx")]
pub fn max_of_eight(a: __m256) -> f32 {
    let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
    let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Floats = Floats;
    type Ints = Ints;
    type Sums = Ints;
    type FloatTier = Avx2<false>;
    const HAS_32_VECTORS: bool = false;

    fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        (base && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }

    fn float_tier(self) -> Self::FloatTier {
        Avx2(())
    }

    #[inline(always)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: `detect` saw the features that each function enables.
        unsafe { if VNNI { enter_with_vnni(self, kernel) } else { enter_without_vnni(self, kernel) } }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load(values: &[f32; LANES]) -> Floats { halves!(|h| _mm256_loadu_ps(values.as_ptr().add(8 * h))) }
        fn load_f16(bits: &[u16; LANES]) -> Floats {
            halves!(|h| _mm256_cvtph_ps(_mm_loadu_si128(bits.as_ptr().add(8 * h).cast())))
        }
        fn load_bf16(bits: &[u16; LANES]) -> Floats {
            let widened = halves!(|h| _mm256_cvtepu16_epi32(_mm_loadu_si128(bits.as_ptr().add(8 * h).cast())));
            halves!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(widened[h])))
        }
        fn store(a: Floats, out: &mut [f32; LANES]) {
            halves!(|h| _mm256_storeu_ps(out.as_mut_ptr().add(8 * h), a[h]));
        }
        fn store_f16(a: Floats, out: &mut [u16; LANES]) {
            let narrowed = halves!(|h| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[h]));
            _mm256_storeu_si256(out.as_mut_ptr().cast(), _mm256_set_m128i(narrowed[1], narrowed[0]))
        }
        fn store_i8(a: Floats, out: &mut [u8; LANES]) {
            // Packing works within 128-bit halves, which leaves the groups of four as 0 2 1 3.
            let words = _mm256_packs_epi32(_mm256_cvtps_epi32(a[0]), _mm256_cvtps_epi32(a[1]));
            let bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
            _mm_storeu_si128(out.as_mut_ptr().cast(), _mm_shuffle_epi32::<0b11_01_10_00>(bytes))
        }

        fn add(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_add_ps(a[h], b[h])) }
        fn sub(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_mul_ps(a[h], b[h])) }
        fn div(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_div_ps(a[h], b[h])) }
        fn fma(a: Floats, b: Floats, c: Floats) -> Floats { halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn max(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_max_ps(a[h], b[h])) }
        fn min(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_min_ps(a[h], b[h])) }
        fn abs(a: Floats) -> Floats { halves!(|h| _mm256_andnot_ps(_mm256_set1_ps(-0.0), a[h])) }
        fn round(a: Floats) -> Floats { halves!(|h| _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a[h])) }
        fn pow2(n: Floats) -> Floats {
            let biased = halves!(|h| _mm256_add_epi32(_mm256_cvtps_epi32(n[h]), _mm256_set1_epi32(127)));
            halves!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(biased[h])))
        }
        fn zero_if_less(a: Floats, b: Floats, value: Floats) -> Floats {
            halves!(|h| _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a[h], b[h]), value[h]))
        }
        fn exchange(a: Floats, apart: usize) -> Floats {
            match apart {
                1 => halves!(|h| _mm256_permute_ps::<0b10_11_00_01>(a[h])),
                2 => halves!(|h| _mm256_permute_ps::<0b01_00_11_10>(a[h])),
                4 => halves!(|h| _mm256_permute2f128_ps::<1>(a[h], a[h])),
                _ => [a[1], a[0]],
            }
        }
        fn sum_lanes(a: Floats) -> f32 { sum_of_eight(_mm256_add_ps(a[0], a[1])) }
        fn max_lane(a: Floats) -> f32 { max_of_eight(_mm256_max_ps(a[0], a[1])) }

        fn splat_int(value: i32) -> Ints { [_mm256_set1_epi32(value); 2] }
        fn load_bytes(bytes: &[u8; 4 * LANES]) -> Ints { halves!(|h| _mm256_loadu_si256(bytes.as_ptr().add(32 * h).cast())) }
        fn to_floats(a: Ints) -> Floats { halves!(|h| _mm256_cvtepi32_ps(a[h])) }
        fn store_bytes(a: Ints, out: &mut [u8; 4 * LANES]) {
            halves!(|h| _mm256_storeu_si256(out.as_mut_ptr().add(32 * h).cast(), a[h]));
        }
        fn add_halves(a: Ints, b: Ints) -> Ints { halves!(|h| _mm256_add_epi16(a[h], b[h])) }
        fn split_halves(a: Ints) -> [Ints; 2] {
            [halves!(|h| _mm256_madd_epi16(a[h], _mm256_set1_epi32(1))), halves!(|h| _mm256_srai_epi32::<16>(a[h]))]
        }
        fn and(a: Ints, b: Ints) -> Ints { halves!(|h| _mm256_and_si256(a[h], b[h])) }
        fn field(bytes: Ints, shift: i32, mask: u8) -> Ints {
            let shifted = match shift {
                ..0 => halves!(|h| _mm256_add_epi8(bytes[h], bytes[h])),
                _ => halves!(|h| _mm256_srl_epi16(bytes[h], _mm_cvtsi32_si128(shift))),
            };
            halves!(|h| _mm256_and_si256(shifted[h], _mm256_set1_epi8(mask as i8)))
        }

        fn begin_dots(offset: i32, _signed: bool) -> Ints { [_mm256_set1_epi32(if VNNI { offset } else { 0 }); 2] }
        fn dot(sum: Ints, codes: Ints, inputs: &[i32; 4], which: usize, signed: bool) -> Ints {
            let inputs = _mm256_set1_epi32(inputs[which]);
            match (VNNI, signed) {
                (true, false) => halves!(|h| _mm256_dpbusd_avx_epi32(sum[h], codes[h], inputs)),
                (true, true) => halves!(|h| _mm256_dpbusd_avx_epi32(sum[h], _mm256_xor_si256(codes[h], _mm256_set1_epi8(i8::MIN)), inputs)),
                // Left to itself the optimiser regroups the additions, and runs out of registers.
                (false, false) => halves!(|h| opaque(_mm256_add_epi16(sum[h], _mm256_maddubs_epi16(codes[h], inputs)))),
                (false, true) => {
                    // Codes raised by 128 would saturate a pair's sum. Their magnitudes cannot.
                    let pairs = halves!(|h| _mm256_maddubs_epi16(_mm256_abs_epi8(codes[h]), _mm256_sign_epi8(inputs, codes[h])));
                    halves!(|h| opaque(_mm256_add_epi32(sum[h], _mm256_madd_epi16(pairs[h], _mm256_set1_epi16(1)))))
                }
            }
        }
        fn end_dots(sum: Ints, offset: i32, signed: bool) -> Ints {
            if VNNI || signed {
                sum
            } else {
                halves!(|h| _mm256_add_epi32(_mm256_madd_epi16(sum[h], _mm256_set1_epi16(1)), _mm256_set1_epi32(offset)))
            }
        }

        fn opaque(a: Ints) -> Ints { halves!(|h| opaque(a[h])) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
