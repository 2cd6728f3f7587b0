//! The arithmetic, written once for every instruction set.
//!
//! A kernel's result for one row never depends on how many rows or strips it is given at once.

#![expect(
    clippy::needless_range_loop,
    reason = "indexed loops over constants are what unrolls into registers"
)]

#[cfg(target_arch = "aarch64")]
mod arm_sums;
pub mod attend;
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
#[cfg(target_arch = "x86_64")]
mod trit_sums;

/// How far ahead of each stream of weights to prefetch.
const PREFETCH_BYTES: usize = 1024;
