//! A tensor of integers, such as a drafter's token map.

use crate::Result;
use crate::region::Region;

/// A tensor of integers in a file.
#[derive(Clone, Debug)]
pub struct IntegerTensor {
    /// Its GGUF name.
    pub name: String,
    /// Its dimensions, innermost first.
    pub dims: Vec<usize>,
    /// The size of one number: 1, 2, 4 or 8.
    pub value_bytes: usize,
    pub(crate) region: Region,
}

impl IntegerTensor {
    pub(crate) fn read_bytes(&self) -> Result<Vec<u8>> {
        self.region.to_vec(0, self.dims.iter().product::<usize>() * self.value_bytes, &self.name)
    }

    /// All the values.
    pub fn read_values(&self) -> Result<Vec<i64>> {
        let bytes = self.read_bytes()?;
        let widen = |value: &[u8]| {
            let mut wide = [0; 8];
            wide[8 - value.len()..].copy_from_slice(value);
            i64::from_le_bytes(wide) >> (64 - 8 * value.len())
        };
        Ok(bytes.chunks_exact(self.value_bytes).map(widen).collect())
    }
}
