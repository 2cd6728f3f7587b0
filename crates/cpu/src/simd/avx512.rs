//! The lanes as one 512-bit register.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::{max_of_eight, sum_of_eight};
use super::{Kernel, LANES, Simd};

#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool, const VBMI: bool = false>(());

/// AVX-512 with VNNI and VBMI, used only for products with [trits](shohin_tiles::trits).
pub type Avx512Vbmi = Avx512<true, true>;

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")]
fn enter_with_vbmi<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn enter_with_vnni<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn enter_without_vnni<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[inline]
#[target_feature(enable = "avx512f")]
pub fn opaque(mut a: __m512i) -> __m512i {
    // SAFETY: no instruction is executed.
    unsafe { asm!("/* {} */", inout(zmm_reg) a, options(nomem, nostack, preserves_flags)) };
    a
}

impl<const VNNI: bool, const VBMI: bool> Simd for Avx512<VNNI, VBMI> {
    type Floats = __m512;
    type Ints = __m512i;
    type Sums = __m512i;
    type FloatTier = Avx512<false>;
    const HAS_32_VECTORS: bool = true;

    fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let (vnni, vbmi) = (is_x86_feature_detected!("avx512vnni"), is_x86_feature_detected!("avx512vbmi"));
        (base && (!VNNI || vnni) && (!VBMI || vnni && vbmi)).then_some(Self(()))
    }

    fn float_tier(self) -> Self::FloatTier {
        Avx512(())
    }

    #[inline(always)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: `detect` saw the features that each function enables.
        unsafe {
            if VBMI {
                enter_with_vbmi(self, kernel)
            } else if VNNI {
                enter_with_vnni(self, kernel)
            } else {
                enter_without_vnni(self, kernel)
            }
        }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(values: &[f32; LANES]) -> __m512 { _mm512_loadu_ps(values.as_ptr()) }
        fn load_f16(bits: &[u16; LANES]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(bits.as_ptr().cast())) }
        fn load_bf16(bits: &[u16; LANES]) -> __m512 {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bits.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened))
        }
        fn store(a: __m512, out: &mut [f32; LANES]) { _mm512_storeu_ps(out.as_mut_ptr(), a) }
        fn store_f16(a: __m512, out: &mut [u16; LANES]) {
            _mm256_storeu_si256(out.as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
        fn store_i8(a: __m512, out: &mut [u8; LANES]) {
            _mm_storeu_si128(out.as_mut_ptr().cast(), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a)))
        }

        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn abs(a: __m512) -> __m512 { _mm512_abs_ps(a) }
        fn round(a: __m512) -> __m512 { _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a) }
        fn pow2(n: __m512) -> __m512 { _mm512_scalef_ps(_mm512_set1_ps(1.0), n) }
        fn zero_if_less(a: __m512, b: __m512, value: __m512) -> __m512 {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, b), value)
        }
        fn exchange(a: __m512, apart: usize) -> __m512 {
            match apart {
                1 => _mm512_permute_ps::<0b10_11_00_01>(a),
                2 => _mm512_permute_ps::<0b01_00_11_10>(a),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
            }
        }
        fn sum_lanes(a: __m512) -> f32 {
            sum_of_eight(_mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }
        fn max_lane(a: __m512) -> f32 {
            max_of_eight(_mm256_max_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn load_bytes(bytes: &[u8; 4 * LANES]) -> __m512i { _mm512_loadu_si512(bytes.as_ptr().cast()) }
        fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn store_bytes(a: __m512i, out: &mut [u8; 4 * LANES]) { _mm512_storeu_si512(out.as_mut_ptr().cast(), a) }
        fn add_halves(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
        fn split_halves(a: __m512i) -> [__m512i; 2] { [_mm512_madd_epi16(a, _mm512_set1_epi32(1)), _mm512_srai_epi32::<16>(a)] }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn field(bytes: __m512i, shift: i32, mask: u8) -> __m512i {
            let shifted = match shift {
                ..0 => _mm512_add_epi8(bytes, bytes),
                _ => _mm512_srl_epi16(bytes, _mm_cvtsi32_si128(shift)),
            };
            _mm512_and_si512(shifted, _mm512_set1_epi8(mask as i8))
        }

        fn begin_dots(offset: i32, _signed: bool) -> __m512i { _mm512_set1_epi32(if VNNI { offset } else { 0 }) }
        fn dot(sum: __m512i, codes: __m512i, inputs: &[i32; 4], which: usize, signed: bool) -> __m512i {
            let inputs = _mm512_set1_epi32(inputs[which]);
            match (VNNI, signed) {
                (true, false) => _mm512_dpbusd_epi32(sum, codes, inputs),
                (true, true) => _mm512_dpbusd_epi32(sum, _mm512_xor_si512(codes, _mm512_set1_epi8(i8::MIN)), inputs),
                // Left to itself the optimiser regroups the additions, and runs out of registers.
                (false, false) => opaque(_mm512_add_epi16(sum, _mm512_maddubs_epi16(codes, inputs))),
                (false, true) => {
                    // Codes raised by 128 would saturate a pair's sum. Their magnitudes cannot.
                    let inputs = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), inputs);
                    let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(codes), inputs);
                    opaque(_mm512_add_epi32(sum, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
                }
            }
        }
        fn end_dots(sum: __m512i, offset: i32, signed: bool) -> __m512i {
            if VNNI || signed { sum } else { _mm512_add_epi32(_mm512_madd_epi16(sum, _mm512_set1_epi16(1)), _mm512_set1_epi32(offset)) }
        }

        fn opaque(a: __m512i) -> __m512i { opaque(a) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
