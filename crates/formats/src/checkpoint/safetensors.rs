//! `.safetensors` files: the length of a JSON header, the header, then the data.
//!
//! The `safetensors` crate parses and validates the header. Its reader needs the whole file in one slice, so the data
//! is read here, by ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata as Header;
use serde::Deserialize;

use crate::Source as _;
use crate::folder::{inside, read_json};
use crate::region::Region;
use crate::{BlockType, Error, Result, Tensor, sniff};

const MAX_HEADER_BYTES: u64 = 1 << 25;
const INDEX: &str = "model.safetensors.index.json";

/// A tensor of any type, checked to lie inside its file.
pub struct RawTensor {
    pub name: String,
    pub dtype: Dtype,
    /// The dimensions, innermost first.
    pub dims: Vec<usize>,
    pub region: Region,
}

impl RawTensor {
    pub fn into_floats(self) -> Result<Tensor> {
        let Self { name, dtype, dims, region } = self;
        let block_type = match dtype {
            Dtype::F32 => BlockType::F32,
            Dtype::F16 => BlockType::F16,
            Dtype::BF16 => BlockType::BF16,
            _ => {
                return Err(Error::Unsupported(format!(
                    "tensor {name} has the type {dtype}; use F32, F16 or BF16 safetensors, or a GGUF file"
                )));
            }
        };
        Ok(Tensor::stored(&name, dims, block_type, region))
    }
}

/// Reads a checkpoint's tensors. `named` is the folder or one weights file. The shard index is used if that file is
/// one of its shards or does not exist.
pub fn read_folder(folder: &Path, named: &Path) -> Result<Vec<RawTensor>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let single = if named.is_dir() { &folder.join("model.safetensors") } else { named };
    let applies =
        |index: &Index| !single.exists() || index.weight_map.values().any(|shard| single.ends_with(shard));
    let Some(Index { weight_map }) = read_json(folder, INDEX)?.filter(applies) else {
        return match single.exists() {
            true => read(single),
            false => Err(Error::NotAModel(format!(
                "the folder has no model.safetensors, {INDEX} or ONNX graph; download the weights"
            ))),
        };
    };
    let shards = BTreeSet::from_iter(weight_map.into_values())
        .into_iter()
        .map(|name| read(&inside(folder, &name, INDEX)?));
    Ok(shards.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Reads one file's header, and returns its tensors under their stored names.
pub fn read(path: &Path) -> Result<Vec<RawTensor>> {
    let sniff::Opened { file, length, start } = sniff::open(path)?;
    let shard = path.file_name().unwrap_or_default().display();
    let cut = |needed: u64| Error::Truncated(format!("{shard} has {length} bytes and needs {needed}"));

    let header_bytes = u64::from_le_bytes(*start.first_chunk().ok_or_else(|| cut(8))?);
    if header_bytes > MAX_HEADER_BYTES {
        return Err(Error::Malformed(format!("{shard} claims a header of {header_bytes} bytes")));
    }
    let data_start = 8 + header_bytes;
    if data_start > length {
        return Err(cut(data_start));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_at(8, &mut header).map_err(|error| Error::Io(shard.to_string(), error))?;
    let header: Header = serde_json::from_slice(&header).map_err(|error| {
        // The cause may quote a name from the file.
        let cause = error.to_string().replace(char::is_control, " ");
        Error::Malformed(format!("the header of {shard} is unreadable ({cause})"))
    })?;
    let end = data_start.saturating_add(header.data_len() as u64);
    if end > length {
        return Err(cut(end));
    }

    let file = Arc::new(file);
    let mut tensors = Vec::new();
    for (name, info) in BTreeMap::from_iter(header.tensors()) {
        let name = name.escape_debug().to_string();
        if info.shape.is_empty() || info.shape.contains(&0) {
            return Err(Error::Malformed(format!("tensor {name} has the empty shape {:?}", info.shape)));
        }
        tensors.push(RawTensor {
            name,
            dtype: info.dtype,
            dims: info.shape.iter().rev().copied().collect(),
            region: Region::File(file.clone(), data_start + info.data_offsets.0 as u64),
        });
    }
    Ok(tensors)
}
