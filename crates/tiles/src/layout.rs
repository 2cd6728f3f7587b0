//! The sizes and offsets of each layout.

use shohin_formats::BlockType;

/// The rows of a strip.
pub const STRIP_ROWS: usize = 16;
/// The size of a word, which has four bytes for each row of a strip.
pub const WORD_BYTES: usize = 4 * STRIP_ROWS;
/// The whole words in a tile of [`Layout::Trits`]. Half a word follows them.
pub const TRIT_WORDS: usize = 6;

/// What a tile holds. The GPU kernels are named after these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// 1-bit codes. A stored 1 reads as 2, so the weights are -1 and +1 with the zero point of `Ternary`.
    Binary,
    /// 2-bit codes, with a scale for 128 columns.
    Ternary,
    /// 2-bit codes, with a scale for 64 columns. It is for group-64 files whose paired scales differ.
    Ternary64,
    /// 4-bit codes, with a scale for 32 columns.
    Nibble,
    /// 4-bit codes, with a scale and a minimum for 32 columns.
    NibbleWithMinimum,
    /// 8-bit codes, with a scale for 32 columns.
    Byte,
    /// 8-bit codes, with a scale and a minimum for 32 columns.
    ByteWithMinimum,
    /// 8-bit codes, with a scale for 16 columns.
    Byte16,
    /// 8-bit codes, with a scale and a minimum for 16 columns.
    Byte16WithMinimum,
    /// Single-precision floats.
    F32,
    /// Half-precision floats.
    F16,
    /// Bfloat16.
    Bf16,
    /// `Ternary` at five codes a byte, for the CPU's byte shuffles.
    Trits,
    /// `Ternary` at five codes a byte, for a GPU's multipliers. Its scales lie among its codes.
    Base3,
}

/// A layout, and the order of the bytes in its words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// What each tile holds.
    pub layout: Layout,
    /// Whether byte `b` of row `r` is at `16b + r` in its word, as table look-ups need, rather than at `4r + b`.
    pub transposed: bool,
}

impl From<Layout> for Packing {
    #[inline]
    fn from(layout: Layout) -> Self {
        Self { layout, transposed: false }
    }
}

struct Geometry {
    bits: usize,
    scale_bytes: usize,
    span: usize,
    activation_group: usize,
    zero_point: i32,
    has_minimum: bool,
}

// The kernels of other crates need every size to fold to a constant, so all of these are `#[inline]`.
impl Layout {
    /// Indexed by `layout as usize`, which is how a layout becomes a const parameter.
    pub const ALL: [Self; 14] = [
        Self::Binary,
        Self::Ternary,
        Self::Ternary64,
        Self::Nibble,
        Self::NibbleWithMinimum,
        Self::Byte,
        Self::ByteWithMinimum,
        Self::Byte16,
        Self::Byte16WithMinimum,
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Trits,
        Self::Base3,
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
            Q8_0 | Q5_0 | IQ4_NL => Self::Byte,
            Q5_1 | Q5_K => Self::ByteWithMinimum,
            Q3_K | Q6_K | IQ4_XS => Self::Byte16,
            Q2_K => Self::Byte16WithMinimum,
            F32 => Self::F32,
            F16 => Self::F16,
            BF16 => Self::Bf16,
        }
    }

    #[inline]
    const fn geometry(self) -> Geometry {
        let (bits, scale_bytes, span, activation_group, zero_point, has_minimum) = match self {
            Self::Binary => (1, 2, 128, 128, 1, false),
            Self::Ternary | Self::Trits | Self::Base3 => (2, 2, 128, 128, 1, false),
            Self::Ternary64 => (2, 2, 64, 128, 1, false),
            Self::Nibble => (4, 2, 32, 32, 8, false),
            Self::NibbleWithMinimum => (4, 4, 32, 32, 0, true),
            Self::Byte => (8, 2, 32, 32, 128, false),
            Self::ByteWithMinimum => (8, 4, 32, 32, 128, true),
            Self::Byte16 => (8, 4, 16, 32, 128, false),
            Self::Byte16WithMinimum => (8, 4, 16, 32, 128, true),
            Self::F32 => (32, 0, 1, 1, 0, false),
            Self::F16 | Self::Bf16 => (16, 0, 1, 1, 0, false),
        };
        Geometry { bits, scale_bytes, span, activation_group, zero_point, has_minimum }
    }

    /// The width of a code. Codes of 8 bits are signed, and narrower ones are raised by the zero point.
    #[inline]
    pub const fn bits(self) -> usize {
        self.geometry().bits
    }

    /// 2 for `f16` scales, 4 for `f32` scales and minimums, and 0 for float weights.
    #[inline]
    pub const fn scale_bytes(self) -> usize {
        self.geometry().scale_bytes
    }

    /// The columns of a tile, which share a weight scale.
    #[inline]
    pub const fn span(self) -> usize {
        self.geometry().span
    }

    /// The columns that share a scale when activations are quantised for this layout.
    #[inline]
    pub const fn activation_group(self) -> usize {
        self.geometry().activation_group
    }

    /// The unsigned code of a zero weight.
    #[inline]
    pub const fn zero_point(self) -> i32 {
        self.geometry().zero_point
    }

    /// Whether a weight is `code * scale + minimum`, rather than `code * scale`.
    #[inline]
    pub const fn has_minimum(self) -> bool {
        self.geometry().has_minimum
    }

    /// Whether the weights are floats, rather than codes with scales.
    #[inline]
    pub const fn is_float(self) -> bool {
        self.scale_bytes() == 0
    }

    /// The size of a tile's codes, and so the offset of its scales.
    #[inline]
    pub const fn code_bytes(self) -> usize {
        match self {
            Self::Trits | Self::Base3 => TRIT_WORDS * WORD_BYTES + WORD_BYTES / 2,
            _ => STRIP_ROWS * self.span() * self.bits() / 8,
        }
    }

    /// The offset of a tile's minimums.
    #[inline]
    pub const fn scales_end(self) -> usize {
        self.code_bytes() + STRIP_ROWS * self.scale_bytes()
    }

    /// The size of a tile.
    #[inline]
    pub const fn tile_bytes(self) -> usize {
        self.scales_end() + if self.has_minimum() { STRIP_ROWS * self.scale_bytes() } else { 0 }
    }

    /// The size of a strip.
    #[inline]
    pub const fn strip_bytes(self, columns: usize) -> usize {
        columns / self.span() * self.tile_bytes()
    }
}
