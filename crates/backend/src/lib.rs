//! The operations a model needs from a device, on buffers it cannot look into.
//!
//! Every operation treats rows independently, or for attention depends only on a row's absolute
//! position and the tokens before it. A back end must keep that true to the bit: it is what lets
//! the engine cut, merge and repeat steps freely. `docs/architecture.md` has the arithmetic rules.

use std::ops::Range;

use shohin_formats::Tensor;

/// The tokens in one page of the KV cache. Pages start at multiples of this position.
pub const PAGE_TOKENS: usize = 128;

/// The rows of a matrix that [`Backend::project_groups`] takes or leaves together.
pub const GROUP_ROWS: usize = 16;

/// A result whose error comes from a back end.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a back end could not do something.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A tensor could not be read, or its contents are unusable.
    #[error(transparent)]
    File(#[from] shohin_formats::Error),
    /// The device has no room.
    #[error(
        "out of memory: {0} more bytes were refused; use a smaller model or context, or close other programs"
    )]
    OutOfMemory(usize),
    /// The device cannot do what was asked; the text says what it can.
    #[error("{0}")]
    Unavailable(String),
}

/// The shape of a model's attention.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    /// Layers that keep keys and values.
    pub layers: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The size of a head: a multiple of 16.
    pub head_size: usize,
}

impl AttentionShape {
    /// The size of one token's keys and values in all layers, as f16.
    pub const fn kv_bytes_per_token(&self) -> usize {
        self.layers * self.kv_heads * self.head_size * 2 * size_of::<u16>()
    }

    /// The size of a page.
    pub const fn page_bytes(&self) -> usize {
        PAGE_TOKENS * self.kv_bytes_per_token()
    }
}

/// Which two elements of a head turn together under rotary position embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotaryPairs {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + pairs`, as in GPT-NeoX.
    Halves,
}

/// An RMS norm: `weight * x / sqrt(mean(x²) + epsilon)`.
pub struct Norm<B: Backend> {
    /// One row, as wide as what is normalised.
    pub weight: B::Buffer,
    /// Keeps the divisor away from zero.
    pub epsilon: f32,
}

/// The rows of a step that continue one sequence, and that sequence's pages.
pub struct Segment<'a, B: Backend> {
    /// Their place in the step's buffers.
    pub rows: Range<usize>,
    /// The position of the first in its sequence.
    pub position: usize,
    /// The pages before the one that holds `position`. Other sequences may be reading them too.
    pub earlier_pages: Vec<&'a B::Page>,
    /// The pages that the rows fall in.
    pub open_pages: Vec<&'a mut B::Page>,
}

impl<B: Backend> Segment<'_, B> {
    /// The page that holds `position`.
    pub fn page_at(&self, position: usize) -> &B::Page {
        let index = position / PAGE_TOKENS;
        match index.checked_sub(self.earlier_pages.len()) {
            None => self.earlier_pages[index],
            Some(index) => self.open_pages[index],
        }
    }
}

/// One layer's attention for one step.
pub struct Attention<'a, B: Backend> {
    /// The model's shape.
    pub shape: AttentionShape,
    /// Which layer of each page to use.
    pub layer: usize,
    /// Rotated queries.
    pub queries: &'a B::Buffer,
    /// Rotated keys.
    pub keys: &'a B::Buffer,
    /// Values.
    pub values: &'a B::Buffer,
}

/// The two ceilings on a device's speed, measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// How fast it can stream the weights.
    pub bytes_per_second: f64,
    /// How fast it can multiply and add 8-bit integers.
    pub multiply_adds_per_second: f64,
}

/// A device that can run a model.
///
/// An operation takes its number of rows from its input and gives its output the same number.
/// Shapes that disagree are a bug of the caller, and panic.
pub trait Backend: Sized + Send + 'static {
    /// Weights, packed however suits the device.
    type Matrix: Send;
    /// Rows of `f32`.
    type Buffer: Send;
    /// Keys and values of [`PAGE_TOKENS`] tokens in every layer.
    type Page: Send + Sync + 'static;

    /// The device and the kernels in use, for the log.
    fn describe(&self) -> String;

    /// Reads and packs a matrix.
    fn load_matrix(&mut self, tensor: &Tensor) -> Result<Self::Matrix>;

    /// The memory a matrix takes.
    fn matrix_bytes(matrix: &Self::Matrix) -> usize;

    /// A buffer of no rows, with room for `capacity`.
    fn new_buffer(&mut self, capacity: usize, width: usize) -> Result<Self::Buffer>;

    /// A page with no tokens in it.
    fn new_page(&mut self, shape: AttentionShape) -> Result<Self::Page>;

    /// A new page with the first `tokens` tokens of `page`.
    fn copy_page(&mut self, shape: AttentionShape, page: &Self::Page, tokens: usize) -> Result<Self::Page>;

    /// Replaces a buffer's contents with whole rows.
    fn write(&mut self, values: &[f32], out: &mut Self::Buffer);

    /// One row of a buffer.
    fn read<'a>(&'a self, buffer: &'a Self::Buffer, row: usize) -> &'a [f32];

    /// Copies the given rows of `input`.
    fn select(&mut self, input: &Self::Buffer, rows: &[usize], out: &mut Self::Buffer);

    /// Looks up one row of `table` for each token.
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Buffer);

    /// Normalises each row.
    fn normalize(&mut self, input: &Self::Buffer, norm: &Norm<Self>, out: &mut Self::Buffer);

    /// `out = matrix · input`, for several matrices that read one input.
    fn project<const N: usize>(
        &mut self,
        input: &Self::Buffer,
        products: [(&Self::Matrix, &mut Self::Buffer); N],
    );

    /// As [`project`](Self::project), for some groups of [`GROUP_ROWS`] rows, in rising order. The other
    /// outputs are negative infinity.
    fn project_groups(
        &mut self,
        input: &Self::Buffer,
        matrix: &Self::Matrix,
        groups: &[usize],
        out: &mut Self::Buffer,
    );

    /// `sum += matrix · input`.
    fn project_add(&mut self, input: &Self::Buffer, matrix: &Self::Matrix, sum: &mut Self::Buffer);

    /// `out = silu(gate · input) * (up · input)`.
    fn project_gated(
        &mut self,
        input: &Self::Buffer,
        gate: &Self::Matrix,
        up: &Self::Matrix,
        out: &mut Self::Buffer,
    );

    /// Normalises each head if there is a `norm`, then turns its pairs. A row of `turns` holds the
    /// cosines for that row's position and then the sines; elements beyond those pairs stay.
    fn rotate(
        &mut self,
        heads: &mut Self::Buffer,
        head_size: usize,
        norm: Option<&Norm<Self>>,
        pairs: RotaryPairs,
        turns: &Self::Buffer,
    );

    /// Stores the step's keys and values in the open pages, then lets each row attend, causally, to what
    /// is stored. The segments cover the step's rows in order.
    fn attend(
        &mut self,
        attention: &Attention<'_, Self>,
        segments: &mut [Segment<'_, Self>],
        out: &mut Self::Buffer,
    );

    /// Times the device, streaming these very matrices.
    fn measure_limits(&mut self, matrices: &[&Self::Matrix]) -> Limits;
}
