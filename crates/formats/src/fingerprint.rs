//! A hash that identifies a model by its contents. Disk caches are keyed by it, so it must never change.

use twox_hash::XxHash3_128;

use crate::{ModelFile, Result, Value};

impl ModelFile {
    /// A hash of the metadata and of every byte of the tensors, whatever the file is called. It reads the whole file.
    pub fn fingerprint(&self) -> Result<u128> {
        // Existing caches know an old drafter by its stored keys and names.
        if let Some(original) = &self.original {
            return original.fingerprint();
        }
        let mut hasher = XxHash3_128::new();
        let mut bytes = Vec::new();
        for (key, value) in self.metadata.iter() {
            add_value(&mut hasher, &key.into());
            add_value(&mut hasher, value);
        }
        for tensor in self.tensors.values() {
            add_value(&mut hasher, &vec![tensor.name.clone(), tensor.block_type.to_string()].into());
            add_value(&mut hasher, &tensor.dims.clone().into());
            for rows in tensor.row_chunks() {
                tensor.read_rows(rows, &mut bytes)?;
                hasher.write(&bytes);
            }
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
