//! From a file's blocks to tiles.

use std::array::from_fn;
use std::sync::Mutex;

use half::f16;
use shohin_backend::Result;
use shohin_formats::{BlockType, Tensor, Unpacked};

use crate::isa::Isa;
use crate::layout::{BAND_STRIPS, Layout, WORD_BYTES};
use crate::matrix::Matrix;
use crate::memory::{Arena, Shared};
use crate::pool::Pool;
use crate::simd::LANES;
use crate::trits;

/// How packing some strips ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Packing {
    /// They are packed.
    Done,
    /// Two blocks that the layout gives one scale have different ones. The tensor needs [`Layout::Ternary64`].
    ScalesDiffer,
    /// A weight is twice its scale, which no trit can be. The tensor needs [`Layout::Ternary`].
    NotTrits,
}

enum Fault {
    NotFinite,
    ScalesDiffer,
}

type Packed = std::result::Result<(), Fault>;

/// In the quickest layout for `isa` that can hold the values.
pub fn repack(tensor: &Tensor, isa: Isa, arena: &mut Arena, pool: &mut Pool) -> Result<Matrix> {
    let (rows, columns) = (tensor.rows(), tensor.columns());
    let mut layout = match Layout::preferred(tensor.block_type, columns) {
        Layout::Ternary if isa.reads_trits() => Layout::Trits,
        layout => layout,
    };
    loop {
        let mut matrix = Matrix {
            layout,
            rows,
            columns,
            strip_bytes: layout.strip_bytes(columns),
            tiles: arena.take(layout.matrix_bytes(rows, columns))?,
            transposed: isa.looks_up() && layout == Layout::Binary,
            rotation: None,
        };
        layout = match fill(tensor, &mut matrix, pool)? {
            Packing::Done => return Ok(matrix),
            Packing::NotTrits => Layout::Ternary,
            Packing::ScalesDiffer => Layout::Ternary64,
        };
        arena.give_back(matrix.tiles);
    }
}

fn fill(tensor: &Tensor, matrix: &mut Matrix, pool: &mut Pool) -> Result<Packing> {
    let Matrix { layout, strip_bytes, transposed, .. } = *matrix;
    let (tiles, setback) = (Shared::new(matrix.tiles.as_mut_slice()), Mutex::new(None));
    pool.split(tensor.rows().div_ceil(LANES), BAND_STRIPS, |strips| {
        // SAFETY: the pool gives each strip to one thread.
        let out = unsafe { tiles.part(strips.start * strip_bytes, strips.len() * strip_bytes) };
        match layout.pack(tensor, strips.start, strip_bytes, out) {
            Ok(Packing::Done) if transposed => transpose_words(layout, out),
            Ok(Packing::Done) => {}
            outcome => _ = setback.lock().expect("packing does not panic").get_or_insert(outcome),
        }
    });
    setback.into_inner().expect("packing does not panic").unwrap_or(Ok(Packing::Done))
}

fn transpose_words(layout: Layout, tiles: &mut [u8]) {
    for tile in tiles.chunks_exact_mut(layout.tile_bytes()) {
        for word in tile[..layout.code_bytes()].as_chunks_mut::<WORD_BYTES>().0 {
            let rows: [u32; LANES] = from_fn(|lane| u32::from_le_bytes(word.as_chunks().0[lane]));
            for (byte, quarter) in word.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                *quarter = rows.map(|row| (row >> (8 * byte)) as u8);
            }
        }
    }
}

impl Layout {
    /// Fills `out` with the strips of `tensor` from number `first` on, `strip_bytes` apart. What is between them stays as it
    /// is, and so do rows past the tensor's last.
    pub fn pack(self, tensor: &Tensor, first: usize, strip_bytes: usize, out: &mut [u8]) -> Result<Packing> {
        let (mut rows, mut unpacked, mut unsqueezed) = (Vec::new(), Unpacked::default(), Vec::new());
        for (strip, out) in (first..).zip(out.chunks_exact_mut(strip_bytes)) {
            tensor.read_rows(strip * LANES..tensor.rows().min((strip + 1) * LANES), &mut rows)?;
            let out = &mut out[..self.strip_bytes(tensor.columns())];
            let packed = if self == Self::Trits {
                unsqueezed.clear();
                unsqueezed.resize(Self::Ternary.strip_bytes(tensor.columns()), 0);
                fill_strip(tensor, Self::Ternary, &rows, &mut unpacked, &mut unsqueezed)
            } else {
                fill_strip(tensor, self, &rows, &mut unpacked, out)
            };
            match packed {
                Ok(()) if self == Self::Trits && !trits::squeeze(&unsqueezed, out) => {
                    return Ok(Packing::NotTrits);
                }
                Ok(()) => {}
                Err(Fault::ScalesDiffer) => return Ok(Packing::ScalesDiffer),
                Err(Fault::NotFinite) => return Err(tensor.not_finite().into()),
            }
        }
        Ok(Packing::Done)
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

/// The general way: from a row's plain codes and scales, each scale covering `scale_span` codes.
fn place_row(layout: Layout, row: &Unpacked, scale_span: usize, lane: usize, strip: &mut [u8]) -> Packed {
    if !row.scales.iter().chain(&row.minimums).all(|factor| factor.is_finite()) {
        return Err(Fault::NotFinite);
    }
    let (zero, tiles_per_scale) = (layout.records().zero as u8, scale_span / layout.span());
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

/// The quick way, for the published packings: `BLOCKS` blocks, each an f16 scale and `CODE_BYTES` of
/// codes in column order, make one row of a tile. The codes move 32 bits at a time, still packed.
fn copy_codes<const BITS: usize, const CODE_BYTES: usize, const BLOCKS: usize>(
    rows: &[u8],
    row_bytes: usize,
    strip: &mut [u8],
) -> Packed {
    let (block_bytes, code_bytes) = (2 + CODE_BYTES, LANES * CODE_BYTES * BLOCKS);
    let (mut finite, mut equal) = (true, true);
    for (index, tile) in strip.chunks_exact_mut(code_bytes + 2 * LANES).enumerate() {
        let (codes, scales) = tile.split_at_mut(code_bytes);
        let (codes, scales) = (codes.as_chunks_mut::<4>().0, scales.as_chunks_mut::<2>().0);
        for (lane, row) in (0..LANES).zip(rows.chunks_exact(row_bytes)) {
            let blocks = &row[index * BLOCKS * block_bytes..][..BLOCKS * block_bytes];
            scales[lane] = [blocks[0], blocks[1]];
            finite &= u16::from_le_bytes(scales[lane]) & F16_EXPONENT != F16_EXPONENT;
            for (part, block) in blocks.chunks_exact(block_bytes).enumerate() {
                equal &= block[..2] == blocks[..2];
                for (word, bytes) in block[2..].as_chunks().0.iter().enumerate() {
                    codes[(part * CODE_BYTES / 4 + word) * LANES + lane] = *bytes;
                }
            }
        }
        for bytes in codes {
            *bytes = deal_fields::<BITS>(u32::from_le_bytes(*bytes)).to_le_bytes();
        }
    }
    if !finite {
        Err(Fault::NotFinite)
    } else if !equal {
        Err(Fault::ScalesDiffer)
    } else {
        Ok(())
    }
}

/// Deals codes in column order round the four bytes: column `4k + b` goes to field `k` of byte `b`.
#[inline(always)]
fn deal_fields<const BITS: usize>(codes: u32) -> u32 {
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
        for (tile, value) in strip.chunks_exact_mut(LANES * BYTES).zip(row.as_chunks::<BYTES>().0) {
            tile.as_chunks_mut().0[lane] = *value;
            finite &= u16::from_le_bytes([value[BYTES - 2], value[BYTES - 1]]) & exponent != exponent;
        }
    }
    if finite { Ok(()) } else { Err(Fault::NotFinite) }
}
