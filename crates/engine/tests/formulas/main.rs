//! Compares models and drafters with reference implementations: the formulas in f64, with no cache, pages or SIMD.

#[path = "../common/mod.rs"]
mod common;
mod drafters;
mod models;
mod reference;
mod reference_drafters;
