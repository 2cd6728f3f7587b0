//! Telling models apart by what they hold. Caches on disk are found by this, so it must never change.

use twox_hash::XxHash3_128;

use crate::tensor::read_at;
use crate::{Error, ModelFile, Result, Tensor, Value};

/// Small enough to be hashed while it is in the processor's cache.
const PIECE_BYTES: usize = 256 << 10;

impl ModelFile {
    /// A hash of its metadata and of every byte of its tensors, whatever the file is called. It reads the whole file.
    pub fn fingerprint(&self) -> Result<u128> {
        let mut hasher = XxHash3_128::new();
        for (key, value) in self.metadata.iter() {
            add_value(&mut hasher, &key.into());
            add_value(&mut hasher, value);
        }
        for tensor in self.tensors.values() {
            let types = [tensor.block_type, tensor.storage.block_type].map(|kind| kind.to_string());
            add_value(&mut hasher, &vec![tensor.name.as_str(), &types[0], &types[1]].into());
            add_value(&mut hasher, &tensor.dims.clone().into());
            add_stored_bytes(&mut hasher, tensor)?;
        }
        for tensor in self.integers.values() {
            add_value(&mut hasher, &tensor.name.as_str().into());
            add_value(
                &mut hasher,
                &Value::Array(tensor.read_values()?.into_iter().map(Value::Int).collect()),
            );
        }
        Ok(hasher.finish_128())
    }
}

fn add_value(hasher: &mut XxHash3_128, value: &Value) {
    let (kind, number) = match value {
        Value::Int(number) => (0, *number as u64),
        Value::Float(number) => (1, number.to_bits()),
        Value::Bool(flag) => (2, u64::from(*flag)),
        Value::String(text) => (3, text.len() as u64),
        Value::Array(items) => (4, items.len() as u64),
    };
    hasher.write(&[kind]);
    hasher.write(&number.to_le_bytes());
    match value {
        Value::String(text) => hasher.write(text.as_bytes()),
        Value::Array(items) => items.iter().for_each(|item| add_value(hasher, item)),
        Value::Int(_) | Value::Float(_) | Value::Bool(_) => {}
    }
}

fn add_stored_bytes(hasher: &mut XxHash3_128, tensor: &Tensor) -> Result<()> {
    let storage = &tensor.storage;
    let len = tensor.rows() * storage.block_type.bytes(tensor.columns());
    let mut piece = vec![0; PIECE_BYTES.min(len)];
    for start in (0..len).step_by(PIECE_BYTES) {
        let piece = &mut piece[..PIECE_BYTES.min(len - start)];
        read_at(&storage.file, storage.offset + start as u64, piece)
            .map_err(|error| Error::Io(format!("tensor {}", tensor.name), error))?;
        hasher.write(piece);
    }
    Ok(())
}
