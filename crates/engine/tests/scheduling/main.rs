//! The scheduler, driven step by step on small models that take whatever time the test says.

mod batching;
mod cache;
#[path = "../common/device.rs"]
mod device;
mod disk;
mod pacing;
mod promise;
mod rig;
mod snapshots;
