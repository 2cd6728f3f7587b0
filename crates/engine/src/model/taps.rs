//! Captures the residual stream at some of a model's blocks (the *taps*), concatenated into one row for each token.

use shohin_backend::Backend;

use crate::Result;

pub struct Taps<B: Backend> {
    /// The blocks whose inputs are captured. An index one past the last block means that block's output.
    blocks: Vec<usize>,
    width: usize,
    /// One row for each row of the last step.
    pub rows: B::Buffer,
}

impl<B: Backend> Taps<B> {
    pub fn new(backend: &mut B, blocks: Vec<usize>, width: usize, rows: usize) -> Result<Self> {
        Ok(Self { rows: backend.new_buffer(rows, blocks.len() * width)?, blocks, width })
    }

    /// Copies the first `rows` rows of `input`, if `block` is a tap.
    pub fn capture(&mut self, backend: &mut B, block: usize, input: &B::Buffer, rows: usize) {
        for (index, _) in self.blocks.iter().enumerate().filter(|(_, tap)| **tap == block) {
            backend.gather((0..rows).map(|row| (input, row)), index * self.width, &mut self.rows);
        }
    }
}
