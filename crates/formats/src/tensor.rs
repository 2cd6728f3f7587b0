//! A tensor: a shape, a type, and a function that reads its rows.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::region::Region;
use crate::{BlockType, Error, Result};

/// Fills a buffer with a range of rows.
type RowReader = dyn Fn(Range<usize>, &mut [u8]) -> Result<()> + Send + Sync;

/// A tensor stored in a file, or computed from stored tensors as it is read.
#[derive(Clone)]
pub struct Tensor {
    /// Its GGUF name.
    pub name: String,
    /// Its dimensions, innermost first: a matrix is `[columns, rows]`.
    pub dims: Vec<usize>,
    /// The type of the bytes that [`read_rows`](Self::read_rows) gives.
    pub block_type: BlockType,
    reader: Arc<RowReader>,
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {:?}", self.name, self.block_type, self.dims)
    }
}

impl Tensor {
    /// A tensor whose `reader` fills a buffer with a range of its rows.
    pub fn new(
        name: &str,
        dims: Vec<usize>,
        block_type: BlockType,
        reader: impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.to_owned(), dims, block_type, reader: Arc::new(reader) }
    }

    pub(crate) fn stored(name: &str, dims: Vec<usize>, block_type: BlockType, region: Region) -> Self {
        let row_bytes = block_type.bytes(dims[0]);
        let own_name = name.to_owned();
        Self::new(name, dims, block_type, move |rows, out| {
            region.read(rows.start * row_bytes, out, &own_name)
        })
    }

    /// A tensor whose rows are `bytes`.
    pub fn in_memory(name: &str, dims: Vec<usize>, block_type: BlockType, bytes: Vec<u8>) -> Self {
        let row_bytes = block_type.bytes(dims[0]);
        Self::new(name, dims, block_type, move |rows, out| {
            out.copy_from_slice(&bytes[rows.start * row_bytes..rows.end * row_bytes]);
            Ok(())
        })
    }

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

    /// Replaces the contents of `out` with `rows`. Several threads may read at once.
    pub fn read_rows(&self, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        out.resize(rows.len() * self.row_bytes(), 0);
        (self.reader)(rows, out)
    }

    /// All the values, checked to be finite. Meant for small tensors.
    pub fn read_values(&self) -> Result<Vec<f32>> {
        self.values_of(0..self.rows())
    }

    /// The error for a NaN or an infinity among this tensor's scales or weights.
    pub fn not_finite(&self) -> Error {
        let what = if self.block_type.is_float() { "value" } else { "scale" };
        Error::Malformed(format!("tensor {} has a NaN or infinite {what}", self.name))
    }

    /// The matrix made of the rows `within` each group of `period` rows. This separates matrices that were stacked or
    /// interleaved.
    pub fn pick_rows(&self, within: Range<usize>, period: usize) -> Self {
        assert!(within.end <= period && self.rows().is_multiple_of(period));
        let run = within.len();
        self.with_rows(self.rows() / period * run, move |row| row / run * period + within.start + row % run)
    }

    pub(crate) fn bytes_of(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_rows(rows, &mut bytes).map(|()| bytes)
    }

    /// The values of some rows, checked to be finite.
    pub fn values_of(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let values = self.block_type.decode(&self.bytes_of(rows)?);
        if values.iter().fold(true, |all, value| all & value.is_finite()) {
            Ok(values)
        } else {
            Err(self.not_finite())
        }
    }

    /// Whether `other` has the same type, shape and bytes.
    pub(crate) fn is_copy_of(&self, other: &Self) -> Result<bool> {
        if (self.block_type, &self.dims) != (other.block_type, &other.dims) {
            return Ok(false);
        }
        for rows in self.row_chunks() {
            if self.bytes_of(rows.clone())? != other.bytes_of(rows)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Splits the rows into ranges that are small enough to hold in memory.
    pub(crate) fn row_chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        const CHUNK_WEIGHTS: usize = 1 << 18;
        let rows = self.rows();
        let step = CHUNK_WEIGHTS.div_ceil(self.columns());
        (0..rows).step_by(step).map(move |start| start..rows.min(start + step))
    }

    /// A matrix of `count` rows, whose row `r` is row `source(r)` of this tensor, or zeros if there is no such row.
    pub(crate) fn with_rows(
        &self,
        count: usize,
        source: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let inner = self.clone();
        Self::new(&self.name, vec![self.columns(), count], self.block_type, move |mut rows, mut out| {
            while !rows.is_empty() {
                let first = source(rows.start);
                let run = rows
                    .clone()
                    .zip(first..inner.rows())
                    .take_while(|&(row, next)| source(row) == next)
                    .count();
                let part =
                    out.split_off_mut(..run.max(1) * inner.row_bytes()).expect("there is room for each row");
                match run {
                    0 => part.fill(0),
                    _ => (inner.reader)(first..first + run, part)?,
                }
                rows.start += run.max(1);
            }
            Ok(())
        })
    }

    /// Permutes the columns in groups of `run`: group `g` of the result is group `source(g)` of this tensor.
    pub(crate) fn with_columns(
        &self,
        run: usize,
        source: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let has_whole_blocks = run.is_multiple_of(self.block_type.block_weights());
        let inner = if has_whole_blocks { self.clone() } else { self.with_values(|_, _| Ok(())) };
        let run_bytes = inner.block_type.bytes(run);
        Self::new(&self.name, self.dims.clone(), inner.block_type, move |rows, out| {
            for (row, out) in
                inner.bytes_of(rows)?.chunks(inner.row_bytes()).zip(out.chunks_mut(inner.row_bytes()))
            {
                for (number, out) in out.chunks_mut(run_bytes).enumerate() {
                    out.copy_from_slice(&row[source(number) * run_bytes..][..run_bytes]);
                }
            }
            Ok(())
        })
    }

    /// An F32 version of this tensor, whose values are passed through `change` as they are read.
    pub(crate) fn with_values(
        &self,
        change: impl Fn(Range<usize>, &mut [f32]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let inner = self.clone();
        Self::new(&self.name, self.dims.clone(), BlockType::F32, move |rows, out| {
            let mut values = inner.values_of(rows.clone())?;
            change(rows, &mut values).map(|()| BlockType::F32.encode(&values, out))
        })
    }
}
