//! The header of a safetensors file. The `safetensors` crate's own writer needs each tensor whole in memory, and an
//! embedding takes gigabytes. So only the header comes from the crate, and callers stream the data after it.

use anyhow::Result;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// A tensor that is about to be written.
pub struct Entry {
    name: &'static str,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Entry {
    pub fn new(name: &'static str, dtype: Dtype, shape: &[usize]) -> Self {
        Self { name, dtype, shape: shape.to_vec() }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * (self.dtype.bitsize() / 8)
    }
}

/// The start of a file whose tensors follow in the order of `entries`.
pub fn encode(entries: &[Entry]) -> Result<Vec<u8>> {
    let mut end = 0;
    let tensors = entries.iter().map(|entry| {
        let data_offsets = (end, end + entry.bytes());
        end = data_offsets.1;
        (entry.name.to_owned(), TensorInfo { dtype: entry.dtype, shape: entry.shape.clone(), data_offsets })
    });
    let mut json = serde_json::to_vec(&Metadata::new(None, tensors.collect())?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
