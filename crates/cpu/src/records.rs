//! How quantised activations lie in memory.
//!
//! There is one **record** for each token and span of columns. It holds the span's `i8` codes, the `i32` that
//! cancels the weights' zero point, the `f32` scale, and for layouts with minimums the `f32` sum of the values.
//! Records are stored in **panels** of 8 tokens, span by span.

use bytemuck::{Pod, Zeroable};
use shohin_tiles::Layout;

pub const PANEL_TOKENS: usize = 8;
/// The columns of a span of binary or ternary weights.
pub const SPAN_COLUMNS: usize = Layout::Ternary.span();

/// A record for a span of [`SPAN_COLUMNS`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    pub codes: [u8; SPAN_COLUMNS],
    pub offset: i32,
    pub scale: f32,
}

/// How activations are quantised for a product with weights of some layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordFormat {
    /// Columns that share a weight scale.
    pub span: usize,
    /// Columns that share an activation scale.
    pub group: usize,
    /// The unsigned code of a zero weight.
    pub zero_point: i32,
    pub has_minimum: bool,
}

impl RecordFormat {
    #[inline]
    pub const fn of(layout: Layout) -> Self {
        Self {
            span: layout.span(),
            group: layout.activation_group(),
            zero_point: layout.zero_point(),
            has_minimum: layout.has_minimum(),
        }
    }

    pub const fn record_bytes(self) -> usize {
        self.span + if self.has_minimum { 12 } else { 8 }
    }

    /// The distance from a token's record for one span to its record for the next.
    pub const fn span_stride(self) -> usize {
        PANEL_TOKENS * self.record_bytes()
    }

    /// Where the `unit`th group of sixteen codes starts in two [interleaved](crate::kernels::quantize::interleave_pair)
    /// records.
    pub const fn paired_offset(self, unit: usize) -> usize {
        let units = self.span / 16;
        unit / units * self.record_bytes() + unit % units * 16
    }

    /// Where a token's first record starts.
    pub const fn token_offset(self, token: usize, columns: usize) -> usize {
        self.bytes(token / PANEL_TOKENS * PANEL_TOKENS, columns) + token % PANEL_TOKENS * self.record_bytes()
    }

    /// The size of the whole panels that hold `tokens` tokens.
    pub const fn bytes(self, tokens: usize, columns: usize) -> usize {
        tokens.div_ceil(PANEL_TOKENS) * (columns / self.span) * self.span_stride()
    }
}
