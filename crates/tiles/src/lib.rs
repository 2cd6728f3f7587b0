//! The layouts in which the CPU and GPU kernels read weights, and repacking a file's blocks into them.
//!
//! A matrix is a list of **strips** of 16 rows. A strip is a list of **tiles**, one for each **span** of columns
//! that share a scale. A tile is its codes (the quantised weights), then 16 scales, then 16 minimums if the
//! layout has them. A tile of floats is one column, and has no scales.
//!
//! The codes come in **words** of 64 bytes, in which row `r` owns bytes `4r..4r + 4`. Bit field `k` of a row's
//! byte `b` is column `4k + b` of the word. One shift and mask therefore gives four neighbouring columns of all
//! 16 rows, which is the operand of an int8 dot-product instruction.
//!
//! Some CPU kernels read the codes in another order: [transposed](Packing::transposed), or as [`trits`]. A GPU that is
//! short of memory has [`Layout::Base3`].

mod base3;
mod decode;
mod layout;
mod repack;
pub mod trits;

pub use layout::{Layout, Packing, STRIP_ROWS, TRIT_WORDS, WORD_BYTES};
pub use repack::PackOutcome;
