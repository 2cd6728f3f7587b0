//! Model files. A [`ModelFile`] is metadata and tensors under their GGUF names, whatever format it was read from.
//! Opening one reads only headers. A tensor's rows are read and converted on demand, so running a checkpoint and
//! [writing](ModelFile::write) it as GGUF use the same code.

mod block;
mod checkpoint;
mod encoding;
mod error;
mod fingerprint;
mod folder;
mod gguf;
mod integers;
mod json;
mod metadata;
mod model_file;
mod open;
mod packing;
mod region;
mod sniff;
mod tensor;
mod tokenizer;
mod upgrade;

pub use block::{BlockType, Unpacked};
pub use checkpoint::{Adapter, ONNX_GRAPHS};
pub use encoding::{decode_text, decode_verbatim};
pub use error::{Error, Result};
pub use gguf::SplitName;
pub use integers::IntegerTensor;
pub use metadata::{FromValue, Metadata, Value};
pub use model_file::{Container, ModelFile};
pub use packing::Packing;
pub use region::Source;
pub use tensor::Tensor;
pub use tokenizer::{TOKENIZER_FILES, read_tokenizer};
