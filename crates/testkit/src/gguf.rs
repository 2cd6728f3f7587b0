//! Writes GGUF files, valid or not.

use std::path::{Path, PathBuf};

use shohin_formats::{BlockType, Metadata, ModelFile, Value};
use tempfile::{NamedTempFile, TempPath};

/// A tensor exactly as it is to be written.
#[derive(Clone)]
pub struct RawTensor {
    /// Its name.
    pub name: String,
    /// Its dimensions, innermost first.
    pub dims: Vec<usize>,
    /// Its GGUF type.
    pub type_id: u32,
    /// Its blocks.
    pub data: Vec<u8>,
}

/// A file to be written. Nothing in it is checked.
#[derive(Clone, Default)]
pub struct GgufFile {
    /// Its keys.
    pub metadata: Metadata,
    /// Its tensors.
    pub tensors: Vec<RawTensor>,
    /// Whether tensors follow each other with no padding, as in OxiBonsai's files.
    pub unpadded: bool,
}

impl GgufFile {
    /// Adds a tensor.
    pub fn add(&mut self, name: &str, dims: &[usize], block_type: BlockType, data: Vec<u8>) {
        self.tensors.push(RawTensor {
            name: name.to_owned(),
            dims: dims.to_vec(),
            type_id: block_type.id(),
            data,
        });
    }

    /// Adds a tensor of integers, each of 4 or 8 bytes.
    pub fn add_integers(&mut self, name: &str, value_bytes: usize, values: &[i64]) {
        let data =
            values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(value_bytes)).collect();
        let type_id = if value_bytes == 4 { 26 } else { 27 };
        self.tensors.push(RawTensor { name: name.to_owned(), dims: vec![values.len()], type_id, data });
    }

    /// The tensor of that name.
    pub fn tensor(&mut self, name: &str) -> &mut RawTensor {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).expect("no such tensor")
    }

    /// The whole file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = b"GGUF\x03\0\0\0".to_vec();
        out.extend(count(self.tensors.len()));
        out.extend(count(self.metadata.iter().count()));
        for (key, value) in self.metadata.iter() {
            let (kind, bytes) = encode(value);
            out.extend([string(key), kind.to_le_bytes().to_vec(), bytes].concat());
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            out.extend(string(&tensor.name));
            out.extend((tensor.dims.len() as u32).to_le_bytes());
            out.extend(tensor.dims.iter().copied().flat_map(count));
            out.extend(tensor.type_id.to_le_bytes());
            out.extend(count(data.len()));
            data.extend(&tensor.data);
            data.resize(data.len().next_multiple_of(if self.unpadded { 1 } else { 32 }), 0);
        }
        out.resize(out.len().next_multiple_of(32), 0);
        [out, data].concat()
    }

    /// Writes it as `model.gguf` in `folder`.
    pub fn write_in(&self, folder: &Path) -> PathBuf {
        let path = folder.join("model.gguf");
        std::fs::write(&path, self.to_bytes()).expect("cannot write the model");
        path
    }

    /// Writes a temporary file, which is deleted when the returned path is dropped.
    pub fn temporary(&self) -> TempPath {
        let path = NamedTempFile::with_suffix(".gguf").expect("cannot make a file").into_temp_path();
        std::fs::write(&path, self.to_bytes()).expect("cannot write the model");
        path
    }

    /// Writes it to a temporary file and opens that.
    pub fn open(&self) -> shohin_formats::Result<ModelFile> {
        ModelFile::open(&self.temporary())
    }
}

fn count(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&count(text.len()), text.as_bytes()].concat()
}

/// The value's GGUF type and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Int(n) => (11, n.to_le_bytes().to_vec()),
        Value::Float(x) => (6, (*x as f32).to_le_bytes().to_vec()),
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let kind = items.first().map_or(8, |item| encode(item).0);
            let header = kind.to_le_bytes().into_iter().chain(count(items.len()));
            (9, header.chain(items.iter().flat_map(|item| encode(item).1)).collect())
        }
    }
}
