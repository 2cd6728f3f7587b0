//! The lanes as arrays: the reference that every other instruction set must match.

use std::array::from_fn;

use half::f16;

use super::{Kernel, LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

type Floats = [f32; LANES];
type Ints = [i32; LANES];

impl Simd for Portable {
    type Floats = Floats;
    type Ints = Ints;
    type Sums = Ints;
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

    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    fn load(self, values: &Floats) -> Floats {
        *values
    }

    fn load_f16(self, bits: &[u16; LANES]) -> Floats {
        bits.map(|bits| f16::from_bits(bits).to_f32())
    }

    fn load_bf16(self, bits: &[u16; LANES]) -> Floats {
        bits.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    fn store(self, a: Floats, out: &mut Floats) {
        *out = a;
    }

    fn store_f16(self, a: Floats, out: &mut [u16; LANES]) {
        *out = a.map(|a| f16::from_f32(a).to_bits());
    }

    fn store_i8(self, a: Floats, out: &mut [u8; LANES]) {
        *out = a.map(|a| a as i8 as u8);
    }

    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] + b[i])
    }

    fn sub(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] - b[i])
    }

    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] * b[i])
    }

    fn div(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] / b[i])
    }

    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|i| if cfg!(target_family = "wasm") { a[i] * b[i] + c[i] } else { a[i].mul_add(b[i], c[i]) })
    }

    fn max(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| greater(a[i], b[i]))
    }

    fn min(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    fn abs(self, a: Floats) -> Floats {
        a.map(f32::abs)
    }

    fn round(self, a: Floats) -> Floats {
        a.map(f32::round_ties_even)
    }

    fn pow2(self, n: Floats) -> Floats {
        n.map(|n| f32::from_bits(((n as i32 + 127) as u32) << 23))
    }

    fn zero_if_less(self, a: Floats, b: Floats, value: Floats) -> Floats {
        from_fn(|i| if a[i] < b[i] { 0.0 } else { value[i] })
    }

    fn exchange(self, a: Floats, apart: usize) -> Floats {
        from_fn(|i| a[i ^ apart])
    }

    fn sum_lanes(self, a: Floats) -> f32 {
        fold_halves(a, |a, b| a + b)
    }

    fn max_lane(self, a: Floats) -> f32 {
        fold_halves(a, greater)
    }

    fn splat_int(self, value: i32) -> Ints {
        [value; LANES]
    }

    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Ints {
        from_fn(|i| i32::from_le_bytes(bytes.as_chunks().0[i]))
    }

    fn to_floats(self, a: Ints) -> Floats {
        a.map(|a| a as f32)
    }

    fn store_bytes(self, a: Ints, out: &mut [u8; 4 * LANES]) {
        out.copy_from_slice(a.map(i32::to_le_bytes).as_flattened());
    }

    fn add_halves(self, a: Ints, b: Ints) -> Ints {
        from_fn(|i| a[i].wrapping_add(b[i]) & 0xffff | ((a[i] >> 16) + (b[i] >> 16)) << 16)
    }

    fn split_halves(self, a: Ints) -> [Ints; 2] {
        [a.map(|a| a << 16 >> 16), a.map(|a| a >> 16)]
    }

    fn and(self, a: Ints, b: Ints) -> Ints {
        from_fn(|i| a[i] & b[i])
    }

    fn field(self, bytes: Ints, shift: i32, mask: u8) -> Ints {
        bytes.map(|lane| (if shift < 0 { lane << 1 } else { lane >> shift }) & i32::from_le_bytes([mask; 4]))
    }

    fn begin_dots(self, offset: i32, signed: bool) -> Ints {
        [if signed { 0 } else { offset }; LANES]
    }

    fn dot(self, sum: Ints, codes: Ints, inputs: &[i32; 4], which: usize, _signed: bool) -> Ints {
        // Unsigned codes are all below 128, so they read the same as signed.
        let byte = |lane: i32, index: usize| lane << (24 - 8 * index) >> 24;
        from_fn(|i| {
            (0..4).fold(sum[i], |sum, b| sum.wrapping_add(byte(codes[i], b) * byte(inputs[which], b)))
        })
    }

    fn end_dots(self, sum: Ints, _offset: i32, _signed: bool) -> Ints {
        sum
    }

    fn opaque(self, a: Ints) -> Ints {
        std::hint::black_box(a)
    }

    fn prefetch(self, _address: *const u8) {}
}

fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

fn fold_halves(mut lanes: Floats, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for apart in [8, 4, 2, 1] {
        for i in 0..apart {
            lanes[i] = combine(lanes[i], lanes[i + apart]);
        }
    }
    lanes[0]
}
