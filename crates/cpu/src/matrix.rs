//! A matrix in tiles.

use half::{bf16, f16};

use crate::kernels::hadamard::Rotation;
use crate::layout::{BAND_ROWS, BAND_STRIPS, Layout, WORD_BYTES};
use crate::memory::Block;
use crate::simd::LANES;
use crate::trits;

/// The most strips that share the tables of a look-up.
pub const LOOKUP_STRIPS: usize = 32;

/// Weights, repacked into tiles.
pub struct Matrix {
    pub(crate) layout: Layout,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) strip_bytes: usize,
    pub(crate) tiles: Block,
    /// Whether byte `b` of row `r` is at `16b + r` in its word, as look-ups need it, rather than at `4r + b`.
    pub(crate) transposed: bool,
    pub(crate) rotation: Option<Rotation>,
}

impl Matrix {
    pub(crate) fn bands(&self) -> usize {
        self.rows.div_ceil(BAND_ROWS)
    }

    /// Those that are not all padding.
    pub(crate) fn strips(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    pub(crate) fn band_bytes(&self) -> usize {
        BAND_STRIPS * self.strip_bytes
    }

    /// Reads a row back out of the tiles, so that a tied embedding needs no copy of its own.
    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.columns);
        let (layout, lane) = (self.layout, row % LANES);
        let strip = &self.tiles.as_slice()[row / LANES * self.strip_bytes..];
        let tiles = strip.chunks_exact(layout.tile_bytes());
        for (tile, out) in tiles.zip(out.chunks_exact_mut(layout.span())) {
            match layout {
                Layout::F32 => out[0] = f32::from_le_bytes(tile.as_chunks().0[lane]),
                Layout::F16 => out[0] = f16::from_le_bytes(tile.as_chunks().0[lane]).to_f32(),
                Layout::Bf16 => out[0] = bf16::from_le_bytes(tile.as_chunks().0[lane]).to_f32(),
                _ => decode_span(layout, self.transposed, tile, lane, out),
            }
        }
    }
}

fn decode_span(layout: Layout, transposed: bool, tile: &[u8], lane: usize, out: &mut [f32]) {
    let factor_at = |offset: usize| match layout.scale_bytes() {
        2 => f16::from_le_bytes(tile[offset..].as_chunks().0[lane]).to_f32(),
        _ => f32::from_le_bytes(tile[offset..].as_chunks().0[lane]),
    };
    let (bits, records) = (layout.bits(), layout.records());
    let scale = factor_at(layout.code_bytes());
    let minimum = if records.has_minimum { factor_at(layout.scales_end()) } else { 0.0 };
    if layout == Layout::Trits {
        for (column, out) in out.iter_mut().enumerate() {
            *out = (i32::from(trits::code(tile, lane, column)) - records.zero) as f32 * scale + minimum;
        }
        return;
    }
    for (word, out) in tile.chunks_exact(WORD_BYTES).zip(out.chunks_exact_mut(32 / bits)) {
        for (column, out) in out.iter_mut().enumerate() {
            let byte = word[if transposed { column % 4 * LANES + lane } else { 4 * lane + column % 4 }];
            let stored = i32::from(byte) >> (column / 4 * bits) & ((1 << bits) - 1);
            let code = match bits {
                1 => 2 * stored - records.zero,
                8 => i32::from(byte as i8),
                _ => stored - records.zero,
            };
            *out = code as f32 * scale + minimum;
        }
    }
}
