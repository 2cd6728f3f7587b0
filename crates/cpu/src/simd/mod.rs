//! Sixteen virtual lanes, and the few operations the kernels need on them.
//!
//! Each operation has one exact meaning, which [`Portable`] spells out. An implementation may use
//! one register or several, but never another rounding or another order.

/// Implements [`Simd`] methods whose bodies call intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "a few bodies only call others")]
        fn $name(self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: only `detect` makes a `Self`, so the processor has these instructions. Loads and
            // stores go through references to arrays of the size they touch.
            unsafe { $body }
        }
    )*};
}

/// Evaluates an expression for each half. A closure would not inherit the target features.
#[cfg(target_arch = "x86_64")]
macro_rules! halves {
    (|$half:ident| $value:expr) => {
        [
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]
    };
}

/// Evaluates an expression for each of four registers. A closure would not inherit the target features.
#[cfg(any(target_arch = "aarch64", target_feature = "simd128"))]
macro_rules! quarters {
    (|$quarter:ident| $value:expr) => {
        quarters!($quarter, $value, 0 1 2 3)
    };
    ($quarter:ident, $value:expr, $($index:literal)*) => {
        [$({
            let $quarter: usize = $index;
            $value
        }),*]
    };
}

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod shuffles;
#[cfg(target_feature = "simd128")]
mod simd128;

#[cfg(target_arch = "aarch64")]
pub use self::neon::Neon;
pub use self::portable::Portable;
#[cfg(target_feature = "simd128")]
pub use self::simd128::Simd128;
#[cfg(target_arch = "x86_64")]
pub use self::{amx::Amx, avx2::Avx2, avx512::Avx512, avx512::Avx512Vbmi, shuffles::ByteShuffle};

/// Each row of a strip of weights owns one lane.
pub const LANES: usize = shohin_tiles::STRIP_ROWS;

/// Code to be compiled once for each instruction set.
pub trait Kernel {
    type Output;

    /// Must be `#[inline(always)]`, like everything it calls that takes `simd`, and must not put
    /// vector operations in closures: only inlined code is compiled with the caller's instructions.
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction set. Holding a value proves that the processor has it.
pub trait Simd: Copy {
    /// Sixteen `f32`.
    type Floats: Copy;
    /// Sixteen lanes of 32 bits, each an `i32`, two 16-bit halves or four bytes.
    type Ints: Copy;
    /// Sixteen running sums of [`dot`](Self::dot)s.
    type Sums: Copy;
    /// This instruction set without its int8 extensions, which float kernels have no use for.
    type FloatTier: Simd;

    /// Whether there are 32 registers of sixteen lanes, rather than about 8.
    const HAS_32_VECTORS: bool;

    /// `None` if the processor lacks it.
    fn detect() -> Option<Self>;

    fn float_tier(self) -> Self::FloatTier;

    /// Runs `kernel` in a function of its own, compiled for this instruction set.
    fn enter<K: Kernel>(self, kernel: K) -> K::Output;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    /// The values must be finite.
    fn load_f16(self, bits: &[u16; LANES]) -> Self::Floats;
    fn load_bf16(self, bits: &[u16; LANES]) -> Self::Floats;
    fn store(self, a: Self::Floats, out: &mut [f32; LANES]);
    /// Rounds to the nearest, ties to even.
    fn store_f16(self, a: Self::Floats, out: &mut [u16; LANES]);
    /// The values must be whole and within ±127.
    fn store_i8(self, a: Self::Floats, out: &mut [u8; LANES]);

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once; but twice in WebAssembly, which has no such instruction.
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `if a > b { a } else { b }`.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `if a < b { a } else { b }`.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn abs(self, a: Self::Floats) -> Self::Floats;
    /// To a whole number, ties to even.
    fn round(self, a: Self::Floats) -> Self::Floats;
    /// `2^n`, for whole `n` from -126 to 127.
    fn pow2(self, n: Self::Floats) -> Self::Floats;
    /// `if a < b { 0.0 } else { value }`.
    fn zero_if_less(self, a: Self::Floats, b: Self::Floats, value: Self::Floats) -> Self::Floats;
    /// Lane `i` gets lane `i ^ apart`, where `apart` is 1, 2, 4 or 8.
    fn exchange(self, a: Self::Floats, apart: usize) -> Self::Floats;
    /// Adds lanes 8 apart, then 4, 2 and 1.
    fn sum_lanes(self, a: Self::Floats) -> f32;
    /// As [`sum_lanes`](Self::sum_lanes), with [`max`](Self::max).
    fn max_lane(self, a: Self::Floats) -> f32;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::Ints;
    fn store_bytes(self, a: Self::Ints, out: &mut [u8; 4 * LANES]);
    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    /// Adds the two 16-bit halves of each lane apart, wrapping.
    fn add_halves(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The low half of each lane and the high half, each extended by its sign.
    fn split_halves(self, a: Self::Ints) -> [Self::Ints; 2];
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Each byte shifted right by `shift` (left by one for -1), then masked. The mask must drop the
    /// bits that the shift brings in.
    fn field(self, bytes: Self::Ints, shift: i32, mask: u8) -> Self::Ints;

    /// Starts a sum of [`dot`](Self::dot)s. An unsigned sum ends with `offset` added. For a `signed` sum, `offset` must
    /// be -128 times the sum of all the inputs, and the result is the plain sum.
    fn begin_dots(self, offset: i32, signed: bool) -> Self::Sums;
    /// Adds to each lane its four `codes` times the four signed bytes of `inputs[which]`, which must be above -128.
    /// Unsigned sums may be kept in two 16-bit halves, so a whole sum of `codes * inputs` must fit 17 bits.
    fn dot(
        self,
        sum: Self::Sums,
        codes: Self::Ints,
        inputs: &[i32; 4],
        which: usize,
        signed: bool,
    ) -> Self::Sums;
    /// Finishes a sum as `i32`s. The arguments must be those given to `begin_dots`.
    fn end_dots(self, sum: Self::Sums, offset: i32, signed: bool) -> Self::Ints;

    /// Returns `a`, hidden from the optimiser.
    fn opaque(self, a: Self::Ints) -> Self::Ints;
    /// Hints that `address`, which need not be valid, will be read soon.
    fn prefetch(self, address: *const u8);
}
