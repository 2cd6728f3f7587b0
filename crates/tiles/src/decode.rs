//! Reads weights back out of tiles, as floats.

use half::{bf16, f16};

use crate::layout::{Layout, Packing, STRIP_ROWS, WORD_BYTES};
use crate::trits;

impl Packing {
    /// Fills `out` with row number `lane` of a strip. Only a GPU reads [`Layout::Base3`].
    pub fn decode_row(self, strip: &[u8], lane: usize, out: &mut [f32]) {
        let layout = self.layout;
        assert_ne!(layout, Layout::Base3);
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
    let bits = layout.bits();
    let zero_point = layout.zero_point();
    let scale = factor_at(layout.code_bytes());
    let minimum = if layout.has_minimum() { factor_at(layout.scales_end()) } else { 0.0 };
    if layout == Layout::Trits {
        for (column, out) in out.iter_mut().enumerate() {
            *out = (i32::from(trits::code(tile, lane, column)) - zero_point) as f32 * scale + minimum;
        }
        return;
    }
    for (word, out) in tile.chunks_exact(WORD_BYTES).zip(out.chunks_exact_mut(32 / bits)) {
        for (column, out) in out.iter_mut().enumerate() {
            let byte = word[if transposed { column % 4 * STRIP_ROWS + lane } else { 4 * lane + column % 4 }];
            let stored = i32::from(byte) >> (column / 4 * bits) & ((1 << bits) - 1);
            let code = match bits {
                1 => 2 * stored - zero_point,
                8 => i32::from(byte as i8),
                _ => stored - zero_point,
            };
            *out = code as f32 * scale + minimum;
        }
    }
}
