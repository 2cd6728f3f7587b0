//! The CPU back end.
//!
//! Weights are repacked at load into [tiles](shohin_tiles) in which each output row owns a SIMD lane, so
//! nothing is ever summed across lanes. Each [kernel](kernels) is written once, over sixteen
//! [virtual lanes](simd), and compiled for every instruction set. That is why they all agree.

#![expect(unsafe_code, reason = "kernels, memory mapping and the thread pool")]
#![expect(rustdoc::private_intra_doc_links, reason = "its docs are for those who work on it")]

mod attention;
mod backend;
mod buffer;
mod convolution;
mod full_attention;
mod isa;
mod kernels;
mod limits;
mod loader;
mod matmul;
mod matrix;
mod memory;
mod page;
mod panel;
mod plan;
mod pool;
mod records;
mod recurrence;
mod simd;
mod top_logits;

pub use backend::{Cpu, NAME};
pub use isa::Isa;
pub use limits::barrier_seconds;
pub use pool::Threads;
