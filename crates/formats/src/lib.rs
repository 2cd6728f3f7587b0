//! Model files. A [`ModelFile`] is metadata and tensors under their GGUF names, whatever it was read from. Opening one
//! reads headers only. A tensor is a recipe for its rows, which are read and converted when they are asked for, so
//! running a checkpoint and [writing](ModelFile::write) it as GGUF are the same code.

mod block;
mod checkpoint;
mod encoding;
mod error;
mod fingerprint;
mod folder;
mod gguf;
mod integers;
mod metadata;
mod model_file;
mod packing;
mod region;
mod sniff;
mod tensor;
mod tokenizer;

pub use block::{BlockType, Unpacked};
pub use checkpoint::{Adapter, ONNX_GRAPHS};
pub use encoding::decode_text;
pub use error::{Error, Result};
pub use gguf::Part;
pub use integers::Integers;
pub use metadata::{FromValue, Metadata, Value};
pub use model_file::{Container, ModelFile};
pub use packing::Packing;
pub use region::Source;
pub use tensor::Tensor;
pub use tokenizer::{TOKENIZER_FILES, read_tokenizer};
