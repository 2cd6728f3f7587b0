//! The lanes as four 128-bit registers of 64-bit Arm.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Kernel, LANES, Simd};

/// NEON. `DOT` adds the `sdot` instruction, and `MATRIX` adds `smmla`.
#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool, const MATRIX: bool>(());

type Floats = [float32x4_t; 4];
type Ints = [int32x4_t; 4];
/// `sdot` uses only the first of each quarter's two registers. Without it each has two lanes, as eight
/// 16-bit sums if the codes are narrow and as four 32-bit ones if not.
type Sums = [[int32x4_t; 2]; 4];

#[inline(never)]
#[target_feature(enable = "neon,dotprod,i8mm")]
fn enter_with_matrices<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[inline(never)]
#[target_feature(enable = "neon,dotprod")]
fn enter_with_dots<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[inline(never)]
fn enter_with_neither<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

/// The int8 dot product, in assembly because its intrinsic is not stable. It reads one lane of `inputs`, so one load
/// serves four calls.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot<const LANE: usize>(mut sum: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sum, in(vreg) codes, in(vreg) inputs, const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "neon")]
fn widening_dot([low, high]: [int32x4_t; 2], codes: int32x4_t, inputs: i32, signed: bool) -> [int32x4_t; 2] {
    let (codes, inputs) = (vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(vdupq_n_s32(inputs)));
    let (low_codes, low_inputs) = (vget_low_s8(codes), vget_low_s8(inputs));
    if signed {
        [vpadalq_s16(low, vmull_s8(low_codes, low_inputs)), vpadalq_s16(high, vmull_high_s8(codes, inputs))]
    } else {
        [
            opaque_sum(vreinterpretq_s32_s16(vmlal_s8(vreinterpretq_s16_s32(low), low_codes, low_inputs))),
            opaque_sum(vreinterpretq_s32_s16(vmlal_high_s8(vreinterpretq_s16_s32(high), codes, inputs))),
        ]
    }
}

/// Keeps the optimiser from regrouping a sum, which runs it out of registers. It may still drop one that is unused.
#[inline]
fn opaque_sum(mut a: int32x4_t) -> int32x4_t {
    // SAFETY: no instruction is executed.
    unsafe { asm!("/* {:v} */", inout(vreg) a, options(pure, nomem, nostack, preserves_flags)) };
    a
}

/// In assembly because the intrinsics' types require f16 arithmetic, although every Arm processor has the conversion.
#[inline]
fn from_f16(bits: uint16x8_t) -> [float32x4_t; 2] {
    let (low, high);
    // SAFETY: the instructions touch only registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) low, in(vreg) bits, options(pure, nomem, nostack));
        asm!("fcvtl2 {:v}.4s, {:v}.8h", lateout(vreg) high, in(vreg) bits, options(pure, nomem, nostack));
    }
    [low, high]
}

#[inline]
fn to_f16(a: float32x4_t) -> uint16x4_t {
    let bits;
    // SAFETY: the instruction touches only registers.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) bits, in(vreg) a, options(pure, nomem, nostack)) };
    bits
}

/// `if a > b { a } else { b }`. The `fmax` instruction treats zeros and NaNs differently.
#[inline]
#[target_feature(enable = "neon")]
fn greater(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    vbslq_f32(vcgtq_f32(a, b), a, b)
}

impl<const DOT: bool, const MATRIX: bool> Simd for Neon<DOT, MATRIX> {
    type Floats = Floats;
    type Ints = Ints;
    type Sums = Sums;
    type FloatTier = Neon<false, false>;
    const HAS_32_VECTORS: bool = false;

    fn detect() -> Option<Self> {
        let is_present = is_aarch64_feature_detected!("neon")
            && (!DOT || is_aarch64_feature_detected!("dotprod"))
            && (!MATRIX || DOT && is_aarch64_feature_detected!("i8mm"));
        is_present.then_some(Self(()))
    }

    fn float_tier(self) -> Self::FloatTier {
        Neon(())
    }

    #[inline(always)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        if MATRIX {
            // SAFETY: `detect` saw the features that it enables.
            unsafe { enter_with_matrices(self, kernel) }
        } else if DOT {
            // SAFETY: `detect` saw the features that it enables.
            unsafe { enter_with_dots(self, kernel) }
        } else {
            enter_with_neither(self, kernel)
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn load(values: &[f32; LANES]) -> Floats { quarters!(|q| vld1q_f32(values.as_ptr().add(4 * q))) }
        fn load_f16(bits: &[u16; LANES]) -> Floats {
            let ([a, b], [c, d]) = (from_f16(vld1q_u16(bits.as_ptr())), from_f16(vld1q_u16(bits.as_ptr().add(8))));
            [a, b, c, d]
        }
        fn load_bf16(bits: &[u16; LANES]) -> Floats {
            quarters!(|q| vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(bits.as_ptr().add(4 * q)))))
        }
        fn store(a: Floats, out: &mut [f32; LANES]) {
            quarters!(|q| vst1q_f32(out.as_mut_ptr().add(4 * q), a[q]));
        }
        fn store_f16(a: Floats, out: &mut [u16; LANES]) {
            quarters!(|q| vst1_u16(out.as_mut_ptr().add(4 * q), to_f16(a[q])));
        }
        fn store_i8(a: Floats, out: &mut [u8; LANES]) {
            let [a, b, c, d] = quarters!(|q| vreinterpretq_u16_s32(vcvtq_s32_f32(a[q])));
            vst1q_u8(out.as_mut_ptr(), vmovn_high_u16(vmovn_u16(vuzp1q_u16(a, b)), vuzp1q_u16(c, d)))
        }

        fn add(a: Floats, b: Floats) -> Floats { quarters!(|q| vaddq_f32(a[q], b[q])) }
        fn sub(a: Floats, b: Floats) -> Floats { quarters!(|q| vsubq_f32(a[q], b[q])) }
        fn mul(a: Floats, b: Floats) -> Floats { quarters!(|q| vmulq_f32(a[q], b[q])) }
        fn div(a: Floats, b: Floats) -> Floats { quarters!(|q| vdivq_f32(a[q], b[q])) }
        fn fma(a: Floats, b: Floats, c: Floats) -> Floats { quarters!(|q| vfmaq_f32(c[q], a[q], b[q])) }
        fn max(a: Floats, b: Floats) -> Floats { quarters!(|q| greater(a[q], b[q])) }
        fn min(a: Floats, b: Floats) -> Floats { quarters!(|q| vbslq_f32(vcltq_f32(a[q], b[q]), a[q], b[q])) }
        fn abs(a: Floats) -> Floats { quarters!(|q| vabsq_f32(a[q])) }
        fn round(a: Floats) -> Floats { quarters!(|q| vrndnq_f32(a[q])) }
        fn pow2(n: Floats) -> Floats {
            quarters!(|q| vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(vcvtq_s32_f32(n[q]), vdupq_n_s32(127)))))
        }
        fn zero_if_less(a: Floats, b: Floats, value: Floats) -> Floats {
            quarters!(|q| vbslq_f32(vcltq_f32(a[q], b[q]), vdupq_n_f32(0.0), value[q]))
        }
        fn exchange(a: Floats, apart: usize) -> Floats {
            match apart {
                1 => quarters!(|q| vrev64q_f32(a[q])),
                2 => quarters!(|q| vextq_f32::<2>(a[q], a[q])),
                4 => quarters!(|q| a[q ^ 1]),
                _ => quarters!(|q| a[q ^ 2]),
            }
        }
        fn sum_lanes(a: Floats) -> f32 {
            let four = vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3]));
            vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
        fn max_lane(a: Floats) -> f32 {
            let four = greater(greater(a[0], a[2]), greater(a[1], a[3]));
            let two = greater(four, vextq_f32::<2>(four, four));
            vgetq_lane_f32::<0>(greater(two, vrev64q_f32(two)))
        }

        fn splat_int(value: i32) -> Ints { [vdupq_n_s32(value); 4] }
        fn load_bytes(bytes: &[u8; 4 * LANES]) -> Ints { quarters!(|q| vreinterpretq_s32_u8(vld1q_u8(bytes.as_ptr().add(16 * q)))) }
        fn to_floats(a: Ints) -> Floats { quarters!(|q| vcvtq_f32_s32(a[q])) }
        fn store_bytes(a: Ints, out: &mut [u8; 4 * LANES]) {
            quarters!(|q| vst1q_u8(out.as_mut_ptr().add(16 * q), vreinterpretq_u8_s32(a[q])));
        }
        fn add_halves(a: Ints, b: Ints) -> Ints {
            quarters!(|q| vreinterpretq_s32_s16(vaddq_s16(vreinterpretq_s16_s32(a[q]), vreinterpretq_s16_s32(b[q]))))
        }
        fn split_halves(a: Ints) -> [Ints; 2] {
            [quarters!(|q| vshrq_n_s32::<16>(vshlq_n_s32::<16>(a[q]))), quarters!(|q| vshrq_n_s32::<16>(a[q]))]
        }
        fn and(a: Ints, b: Ints) -> Ints { quarters!(|q| vandq_s32(a[q], b[q])) }
        fn field(bytes: Ints, shift: i32, mask: u8) -> Ints {
            let shifted = quarters!(|q| vshlq_u8(vreinterpretq_u8_s32(bytes[q]), vdupq_n_s8(-shift as i8)));
            quarters!(|q| vreinterpretq_s32_u8(vandq_u8(shifted[q], vdupq_n_u8(mask))))
        }

        fn begin_dots(offset: i32, signed: bool) -> Sums { [[vdupq_n_s32(if DOT && !signed { offset } else { 0 }); 2]; 4] }
        fn dot(sum: Sums, codes: Ints, inputs: &[i32; 4], which: usize, signed: bool) -> Sums {
            // Unsigned codes are all below 128, so they read the same as signed.
            let all = vld1q_s32(inputs.as_ptr());
            match which {
                _ if !DOT => quarters!(|q| widening_dot(sum[q], codes[q], inputs[which], signed)),
                0 => quarters!(|q| [sdot::<0>(sum[q][0], codes[q], all); 2]),
                1 => quarters!(|q| [sdot::<1>(sum[q][0], codes[q], all); 2]),
                2 => quarters!(|q| [sdot::<2>(sum[q][0], codes[q], all); 2]),
                _ => quarters!(|q| [sdot::<3>(sum[q][0], codes[q], all); 2]),
            }
        }
        fn end_dots(sum: Sums, offset: i32, signed: bool) -> Ints {
            quarters!(|q| match sum[q] {
                [whole, _] if DOT => whole,
                [low, high] if signed => vpaddq_s32(low, high),
                [low, high] => vpadalq_s16(vdupq_n_s32(offset), vpaddq_s16(vreinterpretq_s16_s32(low), vreinterpretq_s16_s32(high))),
            })
        }

        fn opaque(a: Ints) -> Ints {
            quarters!(|q| {
                let mut register = a[q];
                asm!("/* {:v} */", inout(vreg) register, options(nomem, nostack, preserves_flags));
                register
            })
        }
        fn prefetch(address: *const u8) { asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)) }
    }
}
