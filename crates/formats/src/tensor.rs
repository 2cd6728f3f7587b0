//! A tensor in a file, read by rows.
//!
//! Rows are copied out rather than mapped. Every back end repacks them anyway, so a mapping would
//! only count the model twice in the resident set, and would fault if the file were cut meanwhile.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::{BlockType, Error, Result};

/// A tensor in a file.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its GGUF name.
    pub name: String,
    /// Its dimensions, fastest first: a matrix is `[columns, rows]`.
    pub dims: Vec<usize>,
    /// The type of the bytes that [`read_rows`](Self::read_rows) gives.
    pub block_type: BlockType,
    pub(crate) storage: Storage,
}

#[derive(Clone, Debug)]
pub(crate) struct Storage {
    pub file: Arc<File>,
    pub offset: u64,
    /// Rows are converted as they are read if this is not the tensor's type.
    pub block_type: BlockType,
    /// The head size, if each head's two halves must be interleaved to make rotary pairs adjacent.
    pub interleave_heads: Option<usize>,
    /// Which of the stored rows are the tensor's, if not all.
    pub picked: Option<Picked>,
}

/// Runs of rows that start `stride` apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Picked {
    first: usize,
    run: usize,
    stride: usize,
}

impl Storage {
    pub fn new(file: Arc<File>, offset: u64, block_type: BlockType) -> Self {
        Self { file, offset, block_type, interleave_heads: None, picked: None }
    }

    fn stored_row(&self, row: usize) -> usize {
        let row =
            self.picked.map_or(row, |Picked { first, run, stride }| first + row / run * stride + row % run);
        self.interleave_heads.map_or(row, |size| row - row % size + row % size / 2 + row % 2 * (size / 2))
    }
}

impl Tensor {
    /// The weights in one row.
    pub fn columns(&self) -> usize {
        self.dims[0]
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.dims[1..].iter().product()
    }

    /// The number of weights.
    pub fn weights(&self) -> u64 {
        self.columns() as u64 * self.rows() as u64
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> usize {
        self.block_type.bytes(self.columns())
    }

    /// The size of all rows.
    pub fn bytes(&self) -> u64 {
        self.row_bytes() as u64 * self.rows() as u64
    }

    /// The matrix made of the rows `within` each `period` of rows. That takes apart matrices that were
    /// stacked or interleaved.
    pub fn pick_rows(&self, within: Range<usize>, period: usize) -> Self {
        assert!(self.storage.picked.is_none() && within.end <= period && self.rows().is_multiple_of(period));
        let mut part = self.clone();
        part.dims = vec![self.columns(), self.rows() / period * within.len()];
        part.storage.picked = Some(Picked { first: within.start, run: within.len(), stride: period });
        part
    }

    /// Replaces the contents of `out` with `rows`. Several threads may read at once.
    pub fn read_rows(&self, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let (storage, stored) = (&self.storage, self.storage.block_type);
        out.resize(rows.len() * self.row_bytes(), 0);
        let first = storage.stored_row(rows.start);
        let are_adjacent = rows.clone().zip(first..).all(|(row, next)| storage.stored_row(row) == next);
        if stored == self.block_type && are_adjacent {
            return self.read_stored(first, out);
        }
        let mut stored_row = vec![0; stored.bytes(self.columns())];
        for (row, out) in rows.zip(out.chunks_exact_mut(self.row_bytes())) {
            self.read_stored(storage.stored_row(row), &mut stored_row)?;
            if stored == self.block_type {
                out.copy_from_slice(&stored_row);
            } else {
                self.block_type.encode(&stored.decode(&stored_row), out);
            }
        }
        Ok(())
    }

    /// All the values, checked to be finite. Meant for small tensors.
    pub fn read_values(&self) -> Result<Vec<f32>> {
        let mut bytes = Vec::new();
        self.read_rows(0..self.rows(), &mut bytes)?;
        let values = self.block_type.decode(&bytes);
        if values.iter().all(|value| value.is_finite()) { Ok(values) } else { Err(self.not_finite()) }
    }

    /// The error for a NaN or an infinity among this tensor's scales or weights.
    pub fn not_finite(&self) -> Error {
        let what = if self.storage.block_type.is_float() { "value" } else { "scale" };
        Error::Malformed(format!("tensor {} has a NaN or infinite {what}", self.name))
    }

    fn read_stored(&self, first_row: usize, out: &mut [u8]) -> Result<()> {
        let Storage { file, offset, block_type, .. } = &self.storage;
        let offset = offset + first_row as u64 * block_type.bytes(self.columns()) as u64;
        read_at(file, offset, out).map_err(|error| Error::Io(format!("tensor {}", self.name), error))
    }
}

#[cfg(unix)]
pub(crate) fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
pub(crate) fn read_at(file: &File, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
    while !out.is_empty() {
        let read = std::os::windows::fs::FileExt::seek_read(file, out, offset)?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        out = &mut out[read..];
        offset += read as u64;
    }
    Ok(())
}
