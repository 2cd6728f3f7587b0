//! Tests that apply only to a GPU. `docs/testing.md` says how to run these, and the other tests, on one.

mod closeness;
#[path = "../common/mod.rs"]
mod common;
mod emulated;
mod emulator;
mod traffic;
