//! Models and drafters against their plain twins: the formulas in f64, with no cache, pages or lanes.

#[path = "../common/mod.rs"]
mod common;
mod drafters;
mod models;
mod plain;
mod plain_drafters;
