//! A matrix in tiles.

use shohin_tiles::{Layout, Packing, STRIP_ROWS};

use crate::kernels::hadamard::Rotation;
use crate::memory::Block;

/// The strips of a **band**, the unit in which threads share a matrix.
pub const BAND_STRIPS: usize = 4;
pub const BAND_ROWS: usize = BAND_STRIPS * STRIP_ROWS;

/// Weights, repacked into tiles.
pub struct Matrix {
    pub(crate) packing: Packing,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) strip_bytes: usize,
    pub(crate) tiles: Block,
    /// Whether it has two-bit codes, of which some stand for +2.
    pub(crate) has_twos: bool,
    pub(crate) rotation: Option<Rotation>,
}

impl Matrix {
    /// The number of strips that hold real rows.
    #[inline(always)]
    pub(crate) fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP_ROWS)
    }

    pub(crate) fn band_bytes(&self) -> usize {
        BAND_STRIPS * self.strip_bytes
    }

    /// Reads a row back out of the tiles, so that a tied embedding needs no copy of its own.
    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.columns);
        let strip = &self.tiles.as_slice()[row / STRIP_ROWS * self.strip_bytes..];
        self.packing.decode_row(strip, row % STRIP_ROWS, out);
    }
}

/// The size of a matrix, with its rows padded to whole strips.
pub const fn matrix_bytes(layout: Layout, rows: usize, columns: usize) -> usize {
    rows.div_ceil(STRIP_ROWS) * layout.strip_bytes(columns)
}
