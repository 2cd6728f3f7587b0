//! Rows of activations.

use shohin_backend::{Candidate, Result};

use crate::matrix::BAND_ROWS;
use crate::memory::{Block, Shared};

/// Rows of `f32`, each padded with zeros to whole bands, so that no kernel needs a remainder loop.
pub struct Buffer {
    values: Block,
    rows: usize,
    width: usize,
    /// Each row's [top logits](crate::top_logits), from when they are selected until the buffer is next written.
    pub(crate) top_logits: Vec<Vec<Candidate>>,
}

impl Buffer {
    pub(crate) fn new(capacity: usize, width: usize) -> Result<Self> {
        Ok(Self {
            values: Block::new(padded_bytes(capacity, width))?,
            rows: 0,
            width,
            top_logits: Vec::new(),
        })
    }

    /// Whether the allocation is large enough for this shape.
    pub(crate) fn can_hold(&self, rows: usize, width: usize) -> bool {
        padded_bytes(rows, width) <= self.values.len()
    }

    /// Empties the buffer and changes its width. The padding is then stale, so writers must fill it too.
    pub(crate) fn reshape(&mut self, width: usize) {
        (self.rows, self.width) = (0, width);
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn stride(&self) -> usize {
        self.width.next_multiple_of(BAND_ROWS)
    }

    #[inline]
    pub(crate) fn padded_row(&self, row: usize) -> &[f32] {
        assert!(row < self.rows, "row {row} of {}", self.rows);
        &self.values.as_slice()[row * self.stride()..][..self.stride()]
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.padded_row(row)[..self.width]
    }

    /// Sets the number of rows, and returns them without their padding.
    pub(crate) fn rows_mut(&mut self, rows: usize) -> impl Iterator<Item = &mut [f32]> {
        let (stride, width) = (self.stride(), self.width);
        self.resize(rows).chunks_exact_mut(stride).map(move |row| &mut row[..width])
    }

    /// Sets the number of rows, and returns a view that several threads can write.
    pub(crate) fn share(&mut self, rows: usize) -> SharedRows<'_> {
        SharedRows { stride: self.stride(), values: Shared::new(self.resize(rows)) }
    }

    fn resize(&mut self, rows: usize) -> &mut [f32] {
        let len = rows * self.stride();
        self.rows = rows;
        self.top_logits.clear();
        &mut self.values.as_mut_slice()[..len]
    }
}

fn padded_bytes(rows: usize, width: usize) -> usize {
    rows.saturating_mul(width.next_multiple_of(BAND_ROWS) * size_of::<f32>())
}

/// A buffer that several threads write different parts of.
#[derive(Clone, Copy)]
pub struct SharedRows<'a> {
    values: Shared<'a, f32>,
    pub stride: usize,
}

impl<'a> SharedRows<'a> {
    /// Where a value lies, for prefetching.
    #[inline(always)]
    pub fn address(&self, row: usize, column: usize) -> *const u8 {
        self.values.address(row * self.stride + column)
    }

    /// # Safety
    /// Nothing else may use these `len` values while the result lives.
    #[inline(always)]
    pub unsafe fn part(&self, row: usize, column: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: the caller upholds the same contract.
        unsafe { self.values.part(row * self.stride + column, len) }
    }
}
