//! The arithmetic, written once for every instruction set.
//!
//! A kernel's result for one row never depends on how many rows or strips it is given at once.

#![expect(
    clippy::needless_range_loop,
    reason = "indexed loops over constants are what unrolls into registers"
)]

pub mod add;
#[cfg(target_arch = "x86_64")]
pub mod amx_product;
#[cfg(target_arch = "aarch64")]
mod arm_sums;
pub mod attend;
pub mod attend_fully;
pub mod delta;
pub mod encode;
mod float_dots;
pub mod hadamard;
pub mod int_dots;
pub mod kvarn;
#[cfg(target_arch = "x86_64")]
pub mod lookups;
mod math;
pub mod merge;
pub mod norm;
pub mod panel_dots;
pub mod probes;
pub mod product;
pub mod quantize;
pub mod rope;
pub mod short_convolution;
pub mod token_tables;
#[cfg(target_arch = "x86_64")]
mod trit_sums;

use crate::memory::CACHE_LINE;
use crate::simd::Simd;

/// How far ahead of each stream of weights to prefetch. A server's memory needs about 10 KiB on its way to each core.
const PREFETCH_BYTES: usize = 3072;
/// How far ahead to prefetch, when going down the rows of a buffer with one head.
const ROWS_AHEAD: usize = 4;

/// Asks for all of `values` at once. A short run that the processor cannot foresee would otherwise arrive line by line.
#[inline(always)]
fn prefetch<S: Simd, T: ?Sized>(s: S, values: &T) {
    for offset in (0..size_of_val(values)).step_by(CACHE_LINE) {
        s.prefetch(std::ptr::from_ref(values).cast::<u8>().wrapping_add(offset));
    }
}
