//! The lanes as four of WebAssembly's 128-bit vectors.

use std::arch::wasm32::*;

use bytemuck::cast;

use super::{Kernel, LANES, Portable, Simd};

/// WebAssembly SIMD. It is chosen at compile time, since a module cannot detect it.
#[derive(Clone, Copy)]
pub struct Simd128;

type Lanes = [v128; 4];

/// Implements [`Simd`] methods that must be inlined.
macro_rules! inlined {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $output)? $body
    )*};
}

#[inline(always)]
fn widen(bits: &[u16; LANES]) -> Lanes {
    let [a, b]: [v128; 2] = cast(*bits);
    [
        i32x4_extend_low_i16x8(a),
        i32x4_extend_high_i16x8(a),
        i32x4_extend_low_i16x8(b),
        i32x4_extend_high_i16x8(b),
    ]
}

/// Whole numbers below 2^22 as `i32`s, in the low bits. The converting instruction saturates, which takes several.
#[inline(always)]
fn low_bits(whole: v128) -> v128 {
    f32x4_add(whole, f32x4_splat(12_582_912.0))
}

/// The even bytes and the odd ones, as 16-bit numbers.
#[inline(always)]
fn split(bytes: v128, signed: bool) -> [v128; 2] {
    match signed {
        true => [i16x8_shr(i16x8_shl(bytes, 8), 8), i16x8_shr(bytes, 8)],
        false => [v128_and(bytes, u16x8_splat(0xff)), u16x8_shr(bytes, 8)],
    }
}

impl Simd for Simd128 {
    type Floats = Lanes;
    type Ints = Lanes;
    type Sums = Lanes;
    type FloatTier = Self;
    const HAS_32_VECTORS: bool = false;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    fn float_tier(self) -> Self::FloatTier {
        self
    }

    #[inline(never)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    inlined! {
        fn splat(value: f32) -> Lanes { [f32x4_splat(value); 4] }
        fn load(values: &[f32; LANES]) -> Lanes { cast(*values) }
        fn load_f16(bits: &[u16; LANES]) -> Lanes {
            // With the bits in an f32's places, only the exponent's bias is wrong.
            let (wide, places, bias) = (widen(bits), u32x4_splat(0x8fff_e000), u32x4_splat((127 + 112) << 23));
            quarters!(|q| f32x4_mul(v128_and(i32x4_shl(wide[q], 13), places), bias))
        }
        fn load_bf16(bits: &[u16; LANES]) -> Lanes { widen(bits).map(|wide| i32x4_shl(wide, 16)) }
        fn store(a: Lanes, out: &mut [f32; LANES]) { *out = cast(a) }
        fn store_f16(a: Lanes, out: &mut [u16; LANES]) { Portable.store_f16(cast(a), out) }
        fn store_i8(a: Lanes, out: &mut [u8; LANES]) {
            let [a, b, c, d] = quarters!(|q| v128_and(low_bits(a[q]), i32x4_splat(0xff)));
            *out = cast(u8x16_narrow_i16x8(i16x8_narrow_i32x4(a, b), i16x8_narrow_i32x4(c, d)))
        }

        fn add(a: Lanes, b: Lanes) -> Lanes { quarters!(|q| f32x4_add(a[q], b[q])) }
        fn sub(a: Lanes, b: Lanes) -> Lanes { quarters!(|q| f32x4_sub(a[q], b[q])) }
        fn mul(a: Lanes, b: Lanes) -> Lanes { quarters!(|q| f32x4_mul(a[q], b[q])) }
        fn div(a: Lanes, b: Lanes) -> Lanes { quarters!(|q| f32x4_div(a[q], b[q])) }
        fn fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes { quarters!(|q| f32x4_add(f32x4_mul(a[q], b[q]), c[q])) }
        fn max(a: Lanes, b: Lanes) -> Lanes { quarters!(|q| f32x4_pmax(b[q], a[q])) }
        fn min(a: Lanes, b: Lanes) -> Lanes { quarters!(|q| f32x4_pmin(b[q], a[q])) }
        fn abs(a: Lanes) -> Lanes { quarters!(|q| f32x4_abs(a[q])) }
        fn round(a: Lanes) -> Lanes { quarters!(|q| f32x4_nearest(a[q])) }
        fn pow2(n: Lanes) -> Lanes { quarters!(|q| i32x4_shl(i32x4_add(low_bits(n[q]), i32x4_splat(127)), 23)) }
        fn zero_if_less(a: Lanes, b: Lanes, value: Lanes) -> Lanes { quarters!(|q| v128_andnot(value[q], f32x4_lt(a[q], b[q]))) }
        fn exchange(a: Lanes, apart: usize) -> Lanes {
            match apart {
                1 => quarters!(|q| i32x4_shuffle::<1, 0, 3, 2>(a[q], a[q])),
                2 => quarters!(|q| i32x4_shuffle::<2, 3, 0, 1>(a[q], a[q])),
                4 => quarters!(|q| a[q ^ 1]),
                _ => quarters!(|q| a[q ^ 2]),
            }
        }
        fn sum_lanes(a: Lanes) -> f32 {
            let four: [f32; 4] = cast(f32x4_add(f32x4_add(a[0], a[2]), f32x4_add(a[1], a[3])));
            (four[0] + four[2]) + (four[1] + four[3])
        }
        fn max_lane(a: Lanes) -> f32 { Portable.max_lane(cast(a)) }

        fn splat_int(value: i32) -> Lanes { [i32x4_splat(value); 4] }
        fn load_bytes(bytes: &[u8; 4 * LANES]) -> Lanes { cast(*bytes) }
        fn to_floats(a: Lanes) -> Lanes { quarters!(|q| f32x4_convert_i32x4(a[q])) }
        fn store_bytes(a: Lanes, out: &mut [u8; 4 * LANES]) { *out = cast(a) }
        fn add_halves(a: Lanes, b: Lanes) -> Lanes { quarters!(|q| i16x8_add(a[q], b[q])) }
        fn split_halves(a: Lanes) -> [Lanes; 2] {
            [quarters!(|q| i32x4_shr(i32x4_shl(a[q], 16), 16)), quarters!(|q| i32x4_shr(a[q], 16))]
        }
        fn and(a: Lanes, b: Lanes) -> Lanes { quarters!(|q| v128_and(a[q], b[q])) }
        fn field(bytes: Lanes, shift: i32, mask: u8) -> Lanes {
            let shifted = quarters!(|q| if shift < 0 { i16x8_shl(bytes[q], 1) } else { u16x8_shr(bytes[q], shift as u32) });
            quarters!(|q| v128_and(shifted[q], u8x16_splat(mask)))
        }

        fn begin_dots(offset: i32, signed: bool) -> Lanes { [i32x4_splat(if signed { 0 } else { offset }); 4] }
        fn dot(sum: Lanes, codes: Lanes, inputs: &[i32; 4], which: usize, signed: bool) -> Lanes {
            let [even_inputs, odd_inputs] = split(i32x4_splat(inputs[which]), true);
            quarters!(|q| {
                let [even, odd] = split(codes[q], signed);
                i32x4_add(sum[q], i32x4_add(i32x4_dot_i16x8(even, even_inputs), i32x4_dot_i16x8(odd, odd_inputs)))
            })
        }
        fn end_dots(sum: Lanes, _offset: i32, _signed: bool) -> Lanes { sum }

        fn opaque(a: Lanes) -> Lanes { std::hint::black_box(a) }
        fn prefetch(_address: *const u8) {}
    }
}
