//! The scheduler, driven step by step on small models that take whatever time the test says.

mod batching;
mod budget;
mod cache;
#[path = "../common/device.rs"]
mod device;
mod disk;
mod fairness;
mod harness;
mod health;
mod misses;
mod pacing;
mod pictures;
mod privacy;
mod promise;
mod snapshots;
