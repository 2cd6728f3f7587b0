//! `.safetensors` files: the length of a JSON header, the header, the data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use crate::Source as _;
use crate::folder::{inside, read_json};
use crate::region::Region;
use crate::{BlockType, Error, Result, Tensor, sniff};

const MAX_HEADER_BYTES: u64 = 1 << 25;
const INDEX: &str = "model.safetensors.index.json";

/// A tensor of any type, whose bytes are known to be there.
pub struct Raw {
    pub name: String,
    pub dtype: String,
    /// Fastest first.
    pub dims: Vec<usize>,
    pub region: Region,
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

impl Raw {
    pub fn into_floats(self) -> Result<Tensor> {
        let Self { name, dtype, dims, region } = self;
        match [BlockType::F32, BlockType::F16, BlockType::BF16]
            .into_iter()
            .find(|kind| kind.to_string() == dtype)
        {
            Some(block_type) => Ok(Tensor::stored(&name, dims, block_type, region)),
            None => Err(Error::Unsupported(format!(
                "tensor {name} has the type {dtype:?}; use F32, F16 or BF16 safetensors, or a GGUF file"
            ))),
        }
    }
}

/// The one file, which is `named` unless that is the folder; or, if that is absent or a shard, all that the index lists.
pub fn read_folder(folder: &Path, named: &Path) -> Result<Vec<Raw>> {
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

/// The file's tensors under their own names, as stored.
pub fn read(path: &Path) -> Result<Vec<Raw>> {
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
    file.read_at(8, &mut header).map_err(|error| Error::Io(shard.to_string(), error))?;
    let mut entries: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&header).map_err(malformed)?;
    entries.remove("__metadata__");

    let file = Arc::new(file);
    let mut tensors = Vec::new();
    for (name, entry) in entries {
        let name = name.escape_debug().to_string();
        let entry = Entry::deserialize(entry).map_err(malformed)?;
        entry.check(&name)?;
        let [offset, end] = entry.data_offsets.map(|offset| data_start.saturating_add(offset));
        if end > length {
            return Err(cut(end));
        }
        let (dims, region) = (entry.shape.into_iter().rev().collect(), Region::File(file.clone(), offset));
        tensors.push(Raw { name, dtype: entry.dtype, dims, region });
    }
    Ok(tensors)
}

impl Entry {
    /// Holds the shape against the room that the tensor takes.
    fn check(&self, name: &str) -> Result<()> {
        // A type's name has its bits, as in F16 and F8_E4M3.
        let bits = self
            .dtype
            .split(|char: char| !char.is_ascii_digit())
            .find_map(|digits| digits.parse::<u64>().ok());
        let bytes = self.shape.iter().fold(bits.unwrap_or(8) / 8, |n, &dim| n.saturating_mul(dim as u64));
        let [begin, end] = self.data_offsets;
        if self.shape.is_empty() || bytes == 0 || end.checked_sub(begin) != Some(bytes) {
            return Err(Error::Malformed(format!(
                "tensor {name} does not have the size of its shape {:?}",
                self.shape
            )));
        }
        Ok(())
    }
}
