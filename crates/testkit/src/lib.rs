//! Small models that the tests write for themselves. Everything here is a function of its seed, the
//! same on every machine.

mod answers;
mod blocks;
pub mod checkpoint;
mod drafters;
mod encoders;
mod gguf;
mod tiny;
mod tokenizer;
mod weights;

pub use answers::{feed_parser, parse_answer};
pub use blocks::{pack_ternary, random_blocks};
pub use drafters::Family;
pub use encoders::tiny_bert;
pub use gguf::{GgufFile, RawTensor};
pub use shohin_standin::Random;
pub use tiny::TinyModel;
pub use tokenizer::{END, tokenizer};

/// The exact bits of some floats, for comparing.
pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
