//! The inputs of attention: shapes, KV pages and masks.

use std::ops::Range;

use crate::{Backend, KvSide, KvTypes, Panels};

/// The tokens in one page of the KV cache. Pages start at multiples of this position.
pub const PAGE_TOKENS: usize = 128;

/// The shape of a model's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    /// Layers that keep keys and values.
    pub layers: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The size of a head: a multiple of 16.
    pub head_size: usize,
    /// How keys and values are stored.
    pub types: KvTypes,
}

impl AttentionShape {
    /// The panel layouts of one head's keys and of its values.
    pub fn panels(&self) -> [Panels; 2] {
        [KvSide::Keys, KvSide::Values].map(|side| self.types.panels(side, self.head_size))
    }

    /// The size of a page.
    pub fn page_bytes(&self) -> usize {
        self.layers * self.kv_heads * self.panels().iter().map(Panels::bytes).sum::<usize>()
    }

    /// The size of one token's keys and values in all layers.
    pub fn kv_bytes_per_token(&self) -> usize {
        self.page_bytes() / PAGE_TOKENS
    }

    /// The shape of a page that is still being written.
    pub fn open(self) -> Self {
        Self { types: self.types.open(), ..self }
    }
}

/// Which two elements of a head are rotated together by rotary position embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotaryPairs {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + pairs`, as in GPT-NeoX.
    Halves,
}

/// The rows of a step that continue one sequence, and that sequence's pages.
pub struct Segment<'a, B: Backend> {
    /// The segment's rows in the step's buffers.
    pub rows: Range<usize>,
    /// The KV index of the first row in its sequence.
    pub position: usize,
    /// The pages before the one that holds `position`. Other sequences may be reading them too.
    pub earlier_pages: Vec<&'a B::Page>,
    /// The pages that the rows fall in.
    pub open_pages: Vec<OpenPage<'a, B>>,
}

/// A page that a step writes to.
pub struct OpenPage<'a, B: Backend> {
    /// The page in the [open](KvTypes::open) types. Rows inside this page attend to this version.
    pub page: &'a mut B::Page,
    /// Where to encode the whole page, if the step fills it and its types are tiled. Later rows attend to this version.
    pub sealed: Option<&'a mut B::Page>,
}

/// One layer's new keys and values.
pub struct KvEntries<'a, B: Backend> {
    /// The model's shape.
    pub shape: AttentionShape,
    /// Which layer of each page to use.
    pub layer: usize,
    /// The keys, after rotary position embedding.
    pub keys: &'a B::Buffer,
    /// The values, one row for each of the step's rows.
    pub values: &'a B::Buffer,
}

/// One layer's attention for one step.
pub struct Attention<'a, B: Backend> {
    /// The model's shape.
    pub shape: AttentionShape,
    /// Which layer of each page to use.
    pub layer: usize,
    /// The queries, after rotary position embedding.
    pub queries: &'a B::Buffer,
    /// Each output is multiplied by the sigmoid of its gate.
    pub gates: Option<&'a B::Buffer>,
    /// Which keys a query sees.
    pub mask: AttentionMask,
}

/// Which keys a query attends to. The default is causal: its own key and all earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttentionMask {
    /// Keys this far behind or further are hidden.
    pub window: Option<usize>,
    /// Whether a query also sees the later rows of its segment, as in a drafter that predicts a block at once.
    pub bidirectional: bool,
}
