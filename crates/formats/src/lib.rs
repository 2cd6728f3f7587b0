//! Model files. A [`ModelFile`] is metadata and tensors under their GGUF names, whether it came from
//! a GGUF file or a folder of safetensors. Opening one reads headers only; tensors are read by rows.

mod block;
mod error;
mod fingerprint;
mod gguf;
mod integers;
mod metadata;
mod model_file;
mod safetensors;
mod sniff;
mod tensor;

pub use block::{BlockType, Unpacked};
pub use error::{Error, Result};
pub use integers::Integers;
pub use metadata::{FromValue, Metadata, Value};
pub use model_file::{Container, ModelFile};
pub use tensor::Tensor;
