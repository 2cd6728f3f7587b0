//! The residual stream at some of a model's blocks, side by side.

use shohin_backend::Backend;

use crate::Result;

pub struct Taps<B: Backend> {
    /// Those whose inputs are kept. One past the last stands for that one's output.
    blocks: Vec<usize>,
    width: usize,
    /// A row for each of the last step's.
    pub rows: B::Buffer,
}

impl<B: Backend> Taps<B> {
    pub fn new(backend: &mut B, blocks: Vec<usize>, width: usize, rows: usize) -> Result<Self> {
        Ok(Self { rows: backend.new_buffer(rows, blocks.len() * width)?, blocks, width })
    }

    /// Keeps so many `rows` of a block's input, if it is wanted.
    pub fn offer(&mut self, backend: &mut B, block: usize, input: &B::Buffer, rows: usize) {
        for (index, _) in self.blocks.iter().enumerate().filter(|(_, tap)| **tap == block) {
            backend.gather((0..rows).map(|row| (input, row)), index * self.width, &mut self.rows);
        }
    }
}
