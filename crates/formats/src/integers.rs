//! A tensor of whole numbers, such as a drafter's map of tokens.

use std::fs::File;
use std::sync::Arc;

use crate::tensor::read_at;
use crate::{Error, Result};

/// A tensor of whole numbers in a file.
#[derive(Clone, Debug)]
pub struct Integers {
    /// Its GGUF name.
    pub name: String,
    /// Its dimensions, fastest first.
    pub dims: Vec<usize>,
    /// The size of one number: 1, 2, 4 or 8.
    pub value_bytes: usize,
    pub(crate) file: Arc<File>,
    pub(crate) offset: u64,
}

impl Integers {
    /// All the values.
    pub fn read_values(&self) -> Result<Vec<i64>> {
        let mut bytes = vec![0; self.dims.iter().product::<usize>() * self.value_bytes];
        read_at(&self.file, self.offset, &mut bytes)
            .map_err(|error| Error::Io(format!("tensor {}", self.name), error))?;
        let widen = |value: &[u8]| {
            let mut wide = [0; 8];
            wide[8 - value.len()..].copy_from_slice(value);
            i64::from_le_bytes(wide) >> (64 - 8 * value.len())
        };
        Ok(bytes.chunks_exact(self.value_bytes).map(widen).collect())
    }
}
