//! How weights and activations lie in memory.
//!
//! A matrix is a list of **strips** of 16 rows, and a strip a list of **tiles**, one for each **span**
//! of columns that share a scale. A tile is its codes, then 16 scales, then 16 minimums if it has any.
//! The codes come in **words** of 64 bytes, in which row `r` owns bytes `4r..4r + 4`. Field `k` of a
//! row's byte `b` is column `4k + b` of the word, so one shift and mask gives four neighbouring columns
//! of all 16 rows: what a byte dot product takes. A float tile is one column, and has no scales.
//! Some processors want the codes otherwise: [transposed](crate::matrix::Matrix::transposed), or as [trits](crate::trits).
//!
//! Quantised activations are **records**, one for each token and span: the span's `i8` codes, the
//! `i32` at which its sum starts, its `f32` scale, and for layouts with minimums the `f32` sum of its
//! values. They are stored as **panels** of 8 tokens, span by span.

#![expect(missing_docs, reason = "the names are those of the text above")]

use shohin_formats::BlockType;

use crate::simd::LANES;
use crate::trits;

pub const WORD_BYTES: usize = 4 * LANES;
/// Rows are padded to whole bands, the unit in which threads share a matrix.
pub const BAND_STRIPS: usize = 4;
pub const BAND_ROWS: usize = BAND_STRIPS * LANES;
pub const PANEL_TOKENS: usize = 8;

/// How a matrix is packed, here and on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// A stored 1 reads as 2, which makes the weights the ternary ones without the zero.
    Binary,
    Ternary,
    /// For group-64 files whose paired scales differ.
    Ternary64,
    Nibble,
    NibbleWithMinimum,
    Byte,
    ByteWithMinimum,
    Byte16,
    F32,
    F16,
    Bf16,
    /// `Ternary` at five codes a byte. GPUs do not use it.
    Trits,
}

/// How activations must be quantised to meet a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordFormat {
    /// Columns that share a weight scale.
    pub span: usize,
    /// Columns that share an activation scale.
    pub group: usize,
    /// The unsigned code of a zero weight.
    pub zero: i32,
    pub has_minimum: bool,
}

impl Layout {
    /// Indexed by `layout as usize`, which is how a layout becomes a const parameter.
    pub const ALL: [Self; 12] = [
        Self::Binary,
        Self::Ternary,
        Self::Ternary64,
        Self::Nibble,
        Self::NibbleWithMinimum,
        Self::Byte,
        Self::ByteWithMinimum,
        Self::Byte16,
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Trits,
    ];

    /// The best layout for a type. `Q2_0` gets `Ternary` in the hope that its paired scales are equal.
    pub fn preferred(block_type: BlockType, columns: usize) -> Self {
        use BlockType::*;
        match block_type {
            Q1_0 => Self::Binary,
            Q2_0 if !columns.is_multiple_of(128) => Self::Ternary64,
            Q2_0 | Q2_0_G128 | TQ2_0_G128 | PQ2_0 | PTQ1_0 | TQ1_0 | TQ2_0 => Self::Ternary,
            Q4_0 => Self::Nibble,
            Q4_1 | Q4_K => Self::NibbleWithMinimum,
            Q8_0 => Self::Byte,
            Q5_K => Self::ByteWithMinimum,
            Q6_K => Self::Byte16,
            F32 => Self::F32,
            F16 => Self::F16,
            BF16 => Self::Bf16,
        }
    }

    /// Bits of a code, bytes of a scale, and the records to go with them.
    const fn geometry(self) -> (usize, usize, RecordFormat) {
        let (bits, scale_bytes, span, group, zero, has_minimum) = match self {
            Self::Binary => (1, 2, 128, 128, 1, false),
            Self::Ternary | Self::Trits => (2, 2, 128, 128, 1, false),
            Self::Ternary64 => (2, 2, 64, 128, 1, false),
            Self::Nibble => (4, 2, 32, 32, 8, false),
            Self::NibbleWithMinimum => (4, 4, 32, 32, 0, true),
            Self::Byte => (8, 2, 32, 32, 128, false),
            Self::ByteWithMinimum => (8, 4, 32, 32, 128, true),
            Self::Byte16 => (8, 4, 16, 32, 128, false),
            Self::F32 => (32, 0, 1, 1, 0, false),
            Self::F16 | Self::Bf16 => (16, 0, 1, 1, 0, false),
        };
        (bits, scale_bytes, RecordFormat { span, group, zero, has_minimum })
    }

    /// Codes of 8 bits are stored signed, and narrower ones raised by [`RecordFormat::zero`].
    pub const fn bits(self) -> usize {
        self.geometry().0
    }

    /// 2 for `f16` scales; 4 for `f32` scales and minimums.
    pub const fn scale_bytes(self) -> usize {
        self.geometry().1
    }

    pub const fn records(self) -> RecordFormat {
        self.geometry().2
    }

    pub const fn span(self) -> usize {
        self.records().span
    }

    pub const fn is_float(self) -> bool {
        self.scale_bytes() == 0
    }

    /// Where in a tile the scales start.
    pub const fn code_bytes(self) -> usize {
        match self {
            Self::Trits => trits::WORDS * WORD_BYTES + WORD_BYTES / 2,
            _ => LANES * self.span() * self.bits() / 8,
        }
    }

    /// Where in a tile the minimums start.
    pub const fn scales_end(self) -> usize {
        self.code_bytes() + LANES * self.scale_bytes()
    }

    pub const fn tile_bytes(self) -> usize {
        self.scales_end() + if self.records().has_minimum { LANES * self.scale_bytes() } else { 0 }
    }

    pub const fn strip_bytes(self, columns: usize) -> usize {
        columns / self.span() * self.tile_bytes()
    }

    pub const fn matrix_bytes(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(BAND_ROWS) * BAND_STRIPS * self.strip_bytes(columns)
    }
}

impl RecordFormat {
    pub const fn record_bytes(self) -> usize {
        self.span + if self.has_minimum { 12 } else { 8 }
    }

    /// From a token's record for one span to its record for the next.
    pub const fn span_stride(self) -> usize {
        PANEL_TOKENS * self.record_bytes()
    }

    /// In two [paired](crate::kernels::quantize::Pair) records, where the sixteen codes of this number start.
    pub const fn paired_offset(self, unit: usize) -> usize {
        let units = self.span / 16;
        unit / units * self.record_bytes() + unit % units * 16
    }

    /// Where a token's first record starts.
    pub const fn token_offset(self, token: usize, columns: usize) -> usize {
        self.bytes(token / PANEL_TOKENS * PANEL_TOKENS, columns) + token % PANEL_TOKENS * self.record_bytes()
    }

    pub const fn bytes(self, tokens: usize, columns: usize) -> usize {
        tokens.div_ceil(PANEL_TOKENS) * (columns / self.span) * self.span_stride()
    }
}
