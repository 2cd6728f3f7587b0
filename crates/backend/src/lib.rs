//! The operations a model needs from a device, on opaque buffers.
//!
//! Every operation treats rows independently, or for attention and recurrence depends only on a row's
//! absolute position and the tokens before it. A back end must keep that true to the bit: it is what lets
//! the engine cut, merge and repeat steps freely. `docs/architecture.md` has the arithmetic rules.

mod attention;
mod candidate;
mod encoder;
mod kv;
mod profile;
mod recurrence;

use std::any::Any;
use std::io::{self, Read, Write};
use std::ops::Range;

use shohin_formats::Tensor;

pub use self::attention::{
    Attention, AttentionMask, AttentionShape, KvEntries, OpenPage, PAGE_TOKENS, RotaryPairs, Segment,
};
pub use self::candidate::Candidate;
pub use self::encoder::{Activation, FullAttention, FullSegment, LayerNorm, MAX_FULL_HEAD_SIZE};
pub use self::kv::{KV_TYPES, KvSide, KvType, KvTypes, Panels, Scaling};
pub use self::profile::{Operation, TimedJob, TimedOperation};
pub use self::recurrence::{Readout, Recurrence, RecurrenceShape, RecurrenceWeights, RecurrentSegment};

/// The rows in a group that [`Backend::project_groups`] computes or skips.
pub const GROUP_ROWS: usize = 16;

/// A result whose error comes from a back end.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a back end could not do something.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A tensor could not be read, or its contents are unusable.
    #[error(transparent)]
    File(#[from] shohin_formats::Error),
    /// The device is out of memory.
    #[error(
        "out of memory: {0} more bytes were refused; use a smaller model or context, or close other programs"
    )]
    OutOfMemory(usize),
    /// The device cannot do what was asked; the text says what it can.
    #[error("{0}")]
    Unavailable(String),
    /// The device has failed and its memory is gone; the text gives the cause.
    #[error("the GPU has failed: {0}")]
    Lost(String),
}

/// An RMS norm: `weight * x / sqrt(mean(x²) + epsilon)`.
pub struct Norm<Buffer> {
    /// One row, as wide as what is normalised.
    pub weight: Buffer,
    /// Keeps the divisor away from zero.
    pub epsilon: f32,
}

impl<Buffer> Norm<Buffer> {
    /// `rows`, to be normalised on their way into a product.
    pub fn of<'a>(&'a self, rows: &'a Buffer) -> Input<'a, Buffer> {
        Input { rows, norm: Some(self) }
    }
}

/// The input of a matrix product. It carries its norm, so that a device can fuse normalising, rotating and quantising.
pub struct Input<'a, Buffer> {
    /// The activations, one row for each token.
    pub rows: &'a Buffer,
    /// The norm to apply before the product, if any.
    pub norm: Option<&'a Norm<Buffer>>,
}

impl<'a, Buffer> From<&'a Buffer> for Input<'a, Buffer> {
    fn from(rows: &'a Buffer) -> Self {
        Self { rows, norm: None }
    }
}

/// A convolution along the rows of each block, whose weights vary by row: `out[i][c]` is the sum over
/// taps `t` of `(base[t][c] + shifts[i][t][c / group]) * input[i - t][c]`.
pub struct Convolution<'a, B: Backend> {
    /// A row for each tap, the current row's first.
    pub base: &'a B::Buffer,
    /// A row for each of the input's, with a value for every tap and group of channels.
    pub shifts: &'a B::Buffer,
    /// The blocks, which cover the rows in order. The convolution does not reach back past a block's first row.
    pub blocks: &'a [Range<usize>],
    /// Whether to add to the output, rather than replace it.
    pub accumulates: bool,
}

/// A device's measured memory bandwidth and int8 throughput, which bound its speed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// How fast it can stream the weights.
    pub bytes_per_second: f64,
    /// How fast it can multiply and add 8-bit integers.
    pub multiply_adds_per_second: f64,
}

/// Device memory that can be saved and restored, from any thread. Its layout is the back end's own.
pub trait Persistent: Any + Send + Sync {
    /// Writes the whole contents.
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()>;

    /// Restores what `write_to` wrote from an object of the same shape.
    fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()>;
}

/// A device that can run a model.
///
/// An operation takes its number of rows from its input and gives its output the same number. Mismatched shapes are a
/// bug of the caller, and panic. A device may defer operations until a result is read. If it fails meanwhile, the
/// values read are meaningless, and [`health`](Self::health) returns the error.
pub trait Backend: Sized + Send + 'static {
    /// Weights, packed however suits the device.
    type Matrix: Send;
    /// Rows of `f32`.
    type Buffer: Send + 'static;
    /// Keys and values of [`PAGE_TOKENS`] tokens in every layer.
    type Page: Persistent;
    /// A sequence's recurrent state in every layer.
    type State: Persistent;
    /// A Hadamard rotation, in whose basis some matrices are stored.
    type Rotation;

    /// Whether [`read`](Self::read) must copy a row from another memory.
    const COPIES_TO_READ: bool = true;

    /// Identifies the kind of device and the version of its arithmetic. Two back ends with the same string give the
    /// same bits in the same layout, so it keys the caches on disk.
    fn arithmetic(&self) -> String;

    /// Whether it only counts the memory that it is asked for. Whatever is read from it is zeros.
    fn is_dry_run(&self) -> bool {
        false
    }

    /// The device's name.
    fn name(&self) -> String;

    /// The device and the kernels in use, for the log.
    fn describe(&self) -> String;

    /// Prepares for attention of this shape, or returns why the device cannot run it.
    fn prepare_attention(&mut self, _shape: AttentionShape) -> Result<()> {
        Ok(())
    }

    /// The rotation `H(signs * x)`, where `H` is the normalised Hadamard transform of each run of `block`
    /// values. `block` is a power of two that divides the number of signs.
    fn new_rotation(&mut self, block: usize, signs: &[f32]) -> Result<Self::Rotation>;

    /// Announces the matrices about to be loaded, in their order, so that they can be allocated together.
    fn reserve_weights<'a>(&mut self, _tensors: impl Iterator<Item = &'a Tensor>) {}

    /// Reads and packs a matrix. A `rotation` is hidden from callers: products rotate their input, and `embed` applies
    /// the inverse to the rows that it looks up.
    fn load_matrix(&mut self, tensor: &Tensor, rotation: Option<&Self::Rotation>) -> Result<Self::Matrix>;

    /// The memory a matrix takes.
    fn matrix_bytes(matrix: &Self::Matrix) -> usize;

    /// An empty buffer with room for `capacity` rows.
    fn new_buffer(&mut self, capacity: usize, width: usize) -> Result<Self::Buffer>;

    /// A page with no tokens in it.
    fn new_page(&mut self, shape: AttentionShape) -> Result<Self::Page>;

    /// A new page with the tokens of `page`.
    fn copy_page(&mut self, page: &Self::Page) -> Result<Self::Page>;

    /// The state of an empty sequence, or a copy of `original`.
    fn new_state(&mut self, shape: RecurrenceShape, original: Option<&Self::State>) -> Result<Self::State>;

    /// Replaces a buffer's contents with whole rows.
    fn write(&mut self, values: &[f32], out: &mut Self::Buffer);

    /// One row of a buffer.
    fn read<'a>(&'a self, buffer: &'a Self::Buffer, row: usize) -> &'a [f32];

    /// Hints that rows of the buffer are about to be read, which can save a round trip to the device.
    fn request_read(&mut self, _buffer: &mut Self::Buffer) {}

    /// Starts selecting each row's [`top_logits`](Self::top_logits) on the device.
    fn select_top_logits(&mut self, _logits: &mut Self::Buffer) {}

    /// A row's highest logits, best first, after [`select_top_logits`](Self::select_top_logits). Every other logit is
    /// below the last of them, and is not NaN. `None` means that the caller must read the whole row.
    fn top_logits<'a>(&'a self, _logits: &'a Self::Buffer, _row: usize) -> Option<&'a [Candidate]> {
        None
    }

    /// Runs all deferred operations, and waits for them.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// An error once the device is [lost](Error::Lost).
    fn health(&self) -> Result<()> {
        Ok(())
    }

    /// Copies each `(buffer, row)` into the next row of `out`, starting at `column`. Other columns are unchanged.
    fn gather<'a>(
        &mut self,
        rows: impl ExactSizeIterator<Item = (&'a Self::Buffer, usize)>,
        column: usize,
        out: &mut Self::Buffer,
    );

    /// Copies the rows of `input` into `out`, from row `first` on. The other rows of `out` are kept.
    fn copy_rows(&mut self, input: &Self::Buffer, first: usize, out: &mut Self::Buffer);

    /// Looks up one row of `table` for each token.
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Buffer);

    /// Normalises each row.
    fn normalize(&mut self, input: &Self::Buffer, norm: &Norm<Self::Buffer>, out: &mut Self::Buffer);

    /// Applies a layer norm to each row.
    fn layer_norm(&mut self, input: &Self::Buffer, norm: &LayerNorm<Self::Buffer>, out: &mut Self::Buffer);

    /// `sum = activation(sum + addend)`. An `addend` of one row, such as a bias, is added to every row.
    fn add(&mut self, addend: &Self::Buffer, activation: Activation, sum: &mut Self::Buffer);

    /// `out = matrix · input`, for several matrices that read one input.
    fn project<const N: usize>(
        &mut self,
        input: Input<'_, Self::Buffer>,
        products: [(&Self::Matrix, &mut Self::Buffer); N],
    );

    /// As [`project`](Self::project), for some groups of [`GROUP_ROWS`] rows, in rising order. The other
    /// outputs are negative infinity.
    fn project_groups(
        &mut self,
        input: Input<'_, Self::Buffer>,
        matrix: &Self::Matrix,
        groups: &[usize],
        out: &mut Self::Buffer,
    );

    /// `sum += matrix · input`.
    fn project_add(&mut self, input: &Self::Buffer, matrix: &Self::Matrix, sum: &mut Self::Buffer);

    /// `out = silu(gate · input) * (up · input)`.
    fn project_gated(
        &mut self,
        input: Input<'_, Self::Buffer>,
        gate: &Self::Matrix,
        up: &Self::Matrix,
        out: &mut Self::Buffer,
    );

    /// Normalises each head if there is a `norm`, then applies rotary position embedding. A row of `cos_sin` holds the
    /// cosines for that row's position and then the sines; elements beyond those pairs are unchanged.
    fn rope(
        &mut self,
        heads: &mut Self::Buffer,
        head_size: usize,
        norm: Option<&Norm<Self::Buffer>>,
        pairs: RotaryPairs,
        cos_sin: &Self::Buffer,
    );

    /// Stores the segments' rows of keys and values in their open pages, and seals those that are then full.
    fn store_kv(&mut self, entries: &KvEntries<'_, Self>, segments: &mut [Segment<'_, Self>]);

    /// Computes each row's attention over its sequence's KV pages. The segments cover the step's rows in order.
    fn attend(
        &mut self,
        attention: &Attention<'_, Self>,
        segments: &[Segment<'_, Self>],
        out: &mut Self::Buffer,
    );

    /// See [`FullAttention`].
    fn attend_fully(&mut self, attention: &FullAttention<'_, Self::Buffer>, out: &mut Self::Buffer);

    /// Advances each segment's state over its rows, a token at a time. The segments are in row order, and with a
    /// `readout` they cover all the step's rows.
    fn delta_net(
        &mut self,
        recurrence: &Recurrence<'_, Self>,
        segments: &mut [RecurrentSegment<'_, Self>],
        readout: Option<Readout<'_, Self>>,
    );

    /// See [`Convolution`].
    fn convolve(&mut self, convolution: &Convolution<'_, Self>, input: &Self::Buffer, out: &mut Self::Buffer);

    /// Measures the device's limits. Bandwidth is measured by streaming `matrices`.
    fn measure_limits(&mut self, matrices: &[&Self::Matrix]) -> Limits;

    /// Starts to time each operation. They are cut up as for `threads` threads, but run on one. Only the CPU does this.
    fn start_profile(&mut self, _threads: usize) {}

    /// Ends the profile, and returns its operations in order. The last stands for all the time between the others.
    fn take_profile(&mut self) -> Vec<TimedOperation> {
        Vec::new()
    }
}
