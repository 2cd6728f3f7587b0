//! Repacks a file's quantised blocks into tiles.

use std::array::from_fn;

use half::f16;
use shohin_formats::{BlockType, Result, Tensor, Unpacked};

use crate::layout::{Layout, Packing, STRIP_ROWS, WORD_BYTES};
use crate::{base3, trits};

/// Whether some strips fitted the layout that was tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PackOutcome {
    /// The strips are packed.
    Done,
    /// The whole tensor must be packed again in this layout: `Ternary64` if two blocks that would share a scale have
    /// different ones, or `Ternary` if a weight is twice its scale, which no trit can hold.
    Needs(Layout),
}

enum PackError {
    NotFinite,
    ScalesDiffer,
}

type Packed = std::result::Result<(), PackError>;

impl Packing {
    /// Fills `out` with the strips of `tensor` from number `first` on, `strip_bytes` apart. Padding between strips,
    /// and rows past the tensor's last, are not written.
    pub fn pack(
        self,
        tensor: &Tensor,
        first: usize,
        strip_bytes: usize,
        out: &mut [u8],
    ) -> Result<PackOutcome> {
        let Self { layout, transposed } = self;
        let mut rows = Vec::new();
        let mut unpacked = Unpacked::default();
        let mut two_bit_strip = Vec::new();
        for (strip, out) in (first..).zip(out.chunks_exact_mut(strip_bytes)) {
            tensor.read_rows(strip * STRIP_ROWS..tensor.rows().min((strip + 1) * STRIP_ROWS), &mut rows)?;
            let out = &mut out[..layout.strip_bytes(tensor.columns())];
            let packed = if matches!(layout, Layout::Trits | Layout::Base3) {
                two_bit_strip.clear();
                two_bit_strip.resize(Layout::Ternary.strip_bytes(tensor.columns()), 0);
                fill_strip(tensor, Layout::Ternary, &rows, &mut unpacked, &mut two_bit_strip)
            } else {
                fill_strip(tensor, layout, &rows, &mut unpacked, out)
            };
            match packed {
                Ok(()) if layout == Layout::Trits && !trits::pack_from_ternary(&two_bit_strip, out) => {
                    return Ok(PackOutcome::Needs(Layout::Ternary));
                }
                Ok(()) if layout == Layout::Base3 && !base3::pack_from_ternary(&two_bit_strip, out) => {
                    return Ok(PackOutcome::Needs(Layout::Ternary));
                }
                Ok(()) if transposed => transpose_words(layout, out),
                Ok(()) => {}
                Err(PackError::ScalesDiffer) => return Ok(PackOutcome::Needs(Layout::Ternary64)),
                Err(PackError::NotFinite) => return Err(tensor.not_finite()),
            }
        }
        Ok(PackOutcome::Done)
    }
}

fn transpose_words(layout: Layout, tiles: &mut [u8]) {
    for tile in tiles.chunks_exact_mut(layout.tile_bytes()) {
        for word in tile[..layout.code_bytes()].as_chunks_mut::<WORD_BYTES>().0 {
            let rows: [u32; STRIP_ROWS] = from_fn(|lane| u32::from_le_bytes(word.as_chunks().0[lane]));
            for (byte, quarter) in word.as_chunks_mut::<STRIP_ROWS>().0.iter_mut().enumerate() {
                *quarter = rows.map(|row| (row >> (8 * byte)) as u8);
            }
        }
    }
}

fn fill_strip(
    tensor: &Tensor,
    layout: Layout,
    rows: &[u8],
    unpacked: &mut Unpacked,
    strip: &mut [u8],
) -> Packed {
    let (block_type, row_bytes) = (tensor.block_type, tensor.row_bytes());
    match (layout, block_type) {
        (Layout::Binary, BlockType::Q1_0) => copy_codes::<1, 16, 1>(rows, row_bytes, strip),
        (Layout::Ternary, BlockType::Q2_0) => copy_codes::<2, 16, 2>(rows, row_bytes, strip),
        (Layout::Ternary, BlockType::Q2_0_G128 | BlockType::PQ2_0) => {
            copy_codes::<2, 32, 1>(rows, row_bytes, strip)
        }
        (Layout::F32, _) => copy_floats::<4>(rows, row_bytes, 0x7f80, strip),
        (Layout::F16, _) => copy_floats::<2>(rows, row_bytes, F16_EXPONENT, strip),
        (Layout::Bf16, _) => copy_floats::<2>(rows, row_bytes, 0x7f80, strip),
        _ => rows.chunks_exact(row_bytes).enumerate().try_for_each(|(lane, row)| {
            block_type.unpack(row, unpacked);
            place_row(layout, unpacked, block_type.scale_span(), lane, strip)
        }),
    }
}

const F16_EXPONENT: u16 = 0x7c00;

/// The general path: packs one row from its unpacked codes and scales. Each scale covers `scale_span` codes.
fn place_row(layout: Layout, row: &Unpacked, scale_span: usize, lane: usize, strip: &mut [u8]) -> Packed {
    if !row.scales.iter().chain(&row.minimums).all(|factor| factor.is_finite()) {
        return Err(PackError::NotFinite);
    }
    let zero = layout.zero_point() as u8;
    let tiles_per_scale = scale_span / layout.span();
    let tiles = strip.chunks_exact_mut(layout.tile_bytes()).zip(row.codes.chunks_exact(layout.span()));
    for (index, (tile, codes)) in tiles.enumerate() {
        match layout.bits() {
            2 => place_codes::<2>(codes, zero, lane, tile),
            4 => place_codes::<4>(codes, zero, lane, tile),
            _ => place_codes::<8>(codes, 0, lane, tile),
        }
        let mut place_factor = |offset: usize, factor: f32| match layout.scale_bytes() {
            2 => tile[offset..].as_chunks_mut().0[lane] = f16::from_f32(factor).to_le_bytes(),
            _ => tile[offset..].as_chunks_mut().0[lane] = factor.to_le_bytes(),
        };
        place_factor(layout.code_bytes(), row.scales[index / tiles_per_scale]);
        if let Some(&minimum) = row.minimums.get(index) {
            place_factor(layout.scales_end(), minimum);
        }
    }
    Ok(())
}

fn place_codes<const BITS: usize>(codes: &[i8], zero: u8, lane: usize, tile: &mut [u8]) {
    for (codes, word) in codes.chunks_exact(32 / BITS).zip(tile.chunks_exact_mut(WORD_BYTES)) {
        let quads =
            codes.as_chunks::<4>().0.iter().map(|quad| quad.map(|code| (code as u8).wrapping_add(zero)));
        let fields =
            quads.enumerate().fold(0, |fields, (k, quad)| fields | u32::from_le_bytes(quad) << (k * BITS));
        word.as_chunks_mut().0[lane] = fields.to_le_bytes();
    }
}

/// The fast path, for the published low-bit formats. `BLOCKS` blocks, each an f16 scale and `CODE_BYTES` of codes in
/// column order, make one row of a tile. The codes move 32 bits at a time, still packed.
fn copy_codes<const BITS: usize, const CODE_BYTES: usize, const BLOCKS: usize>(
    rows: &[u8],
    row_bytes: usize,
    strip: &mut [u8],
) -> Packed {
    let block_bytes = 2 + CODE_BYTES;
    let code_bytes = STRIP_ROWS * CODE_BYTES * BLOCKS;
    let (mut finite, mut equal) = (true, true);
    for (index, tile) in strip.chunks_exact_mut(code_bytes + 2 * STRIP_ROWS).enumerate() {
        let (codes, scales) = tile.split_at_mut(code_bytes);
        let codes = codes.as_chunks_mut::<4>().0;
        let scales = scales.as_chunks_mut::<2>().0;
        for (lane, row) in (0..STRIP_ROWS).zip(rows.chunks_exact(row_bytes)) {
            let blocks = &row[index * BLOCKS * block_bytes..][..BLOCKS * block_bytes];
            scales[lane] = [blocks[0], blocks[1]];
            finite &= u16::from_le_bytes(scales[lane]) & F16_EXPONENT != F16_EXPONENT;
            for (part, block) in blocks.chunks_exact(block_bytes).enumerate() {
                equal &= block[..2] == blocks[..2];
                for (word, bytes) in block[2..].as_chunks().0.iter().enumerate() {
                    codes[(part * CODE_BYTES / 4 + word) * STRIP_ROWS + lane] = *bytes;
                }
            }
        }
        for bytes in codes {
            *bytes = interleave_fields::<BITS>(u32::from_le_bytes(*bytes)).to_le_bytes();
        }
    }
    if !finite {
        Err(PackError::NotFinite)
    } else if !equal {
        Err(PackError::ScalesDiffer)
    } else {
        Ok(())
    }
}

/// Reorders codes from column order to tile order: column `4k + b` goes to bit field `k` of byte `b`.
#[inline(always)]
fn interleave_fields<const BITS: usize>(codes: u32) -> u32 {
    // Each swap exchanges two bits of every bit's index.
    let swap = |x: u32, (mask, distance): (u32, u32)| {
        let changed = (x ^ x >> distance) & mask;
        x ^ changed ^ changed << distance
    };
    if BITS == 2 {
        [(0x00cc_00cc, 6), (0x0000_f0f0, 12)].into_iter().fold(codes, swap)
    } else {
        [(0x2222_2222, 1), (0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12)]
            .into_iter()
            .fold(codes, swap)
    }
}

/// `exponent` is the mask of the exponent within a value's last two bytes.
fn copy_floats<const BYTES: usize>(rows: &[u8], row_bytes: usize, exponent: u16, strip: &mut [u8]) -> Packed {
    let mut finite = true;
    for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
        for (tile, value) in strip.chunks_exact_mut(STRIP_ROWS * BYTES).zip(row.as_chunks::<BYTES>().0) {
            tile.as_chunks_mut().0[lane] = *value;
            finite &= u16::from_le_bytes([value[BYTES - 2], value[BYTES - 1]]) & exponent != exponent;
        }
    }
    if finite { Ok(()) } else { Err(PackError::NotFinite) }
}
