//! One `.safetensors` file: the length of a JSON header, the header, the data.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use crate::tensor::{Storage, read_at};
use crate::{BlockType, Error, Result, Tensor, sniff};

const MAX_HEADER_BYTES: u64 = 1 << 25;

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// The file's tensors under their own names, as stored.
pub fn read(path: &Path) -> Result<Vec<Tensor>> {
    let sniff::Opened { file, length, start } = sniff::open(path)?;
    let shard = path.file_name().unwrap_or_default().display();
    let cut = |needed: u64| Error::Truncated(format!("{shard} has {length} bytes and needs {needed}"));
    let malformed = |error| Error::Malformed(format!("the header of {shard} is unreadable ({error})"));

    let header_bytes = u64::from_le_bytes(*start.first_chunk().ok_or_else(|| cut(8))?);
    if header_bytes > MAX_HEADER_BYTES {
        return Err(Error::Malformed(format!("{shard} claims a header of {header_bytes} bytes")));
    }
    let data_start = 8 + header_bytes;
    if data_start > length {
        return Err(cut(data_start));
    }
    let mut header = vec![0; header_bytes as usize];
    read_at(&file, 8, &mut header).map_err(|error| Error::Io(shard.to_string(), error))?;
    let mut entries: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&header).map_err(malformed)?;
    entries.remove("__metadata__");

    let file = Arc::new(file);
    let mut tensors = Vec::new();
    for (name, entry) in entries {
        let name = name.escape_debug().to_string();
        let entry = Entry::deserialize(entry).map_err(malformed)?;
        let block_type = entry.block_type(&name)?;
        let [offset, end] = entry.data_offsets.map(|offset| data_start.saturating_add(offset));
        if end > length {
            return Err(cut(end));
        }
        let storage = Storage::new(file.clone(), offset, block_type);
        tensors.push(Tensor { name, dims: entry.shape.into_iter().rev().collect(), block_type, storage });
    }
    Ok(tensors)
}

impl Entry {
    /// The type, checked against the shape and the room the tensor takes.
    fn block_type(&self, name: &str) -> Result<BlockType> {
        let block_type = match self.dtype.as_str() {
            "F32" => BlockType::F32,
            "F16" => BlockType::F16,
            "BF16" => BlockType::BF16,
            other => {
                return Err(Error::Unsupported(format!(
                    "tensor {name} has the type {other:?}; use F32, F16 or BF16 safetensors, or a GGUF file"
                )));
            }
        };
        let bytes =
            self.shape.iter().fold(block_type.block_bytes() as u64, |n, &dim| n.saturating_mul(dim as u64));
        let [begin, end] = self.data_offsets;
        if self.shape.is_empty() || bytes == 0 || end.checked_sub(begin) != Some(bytes) {
            return Err(Error::Malformed(format!(
                "tensor {name} does not have the size of its shape {:?}",
                self.shape
            )));
        }
        Ok(block_type)
    }
}
