//! The GPU back end.
//!
//! One executor turns each operation into launches of the [kernels], and queues them until a result is wanted. Under it
//! a thin [device] layer allocates, copies and launches: through [wgpu](wgpu_device) for Vulkan and Metal, or through
//! [CUDA](cuda). The kernels are written once, in WGSL, and translated for CUDA.

#![expect(rustdoc::private_intra_doc_links, reason = "its docs are for those who work on it")]

mod adapter;
mod attention;
mod backend;
mod buffer;
mod check;
mod device;
mod dry_run;
mod encoder;
mod kernels;
mod limits;
mod pool;
mod products;
mod queue;
mod recurrence;
mod top_logits;
mod watchdog;
mod weights;
mod wgpu_device;
mod wgpu_driver;

pub use adapter::Adapter;
pub use backend::{Gpu, Usage};
pub use check::{Finding, KernelTime, Report, SampleTimes, Size, measure_sample, time_kernels, time_sample};
pub use device::{Api, FastPaths};
pub use queue::ScratchSizes;

// The items below are public only for tests in other crates, which emulate a CUDA driver and count transfers, and for
// the example that embeds the PTX.
#[doc(hidden)]
pub mod cuda;
#[doc(hidden)]
pub use {kernels::Kernel, queue::Traffic};
