//! The operations a model needs from a device, on buffers it cannot look into.
//!
//! Every operation treats rows independently, or for attention and recurrence depends only on a row's
//! absolute position and the tokens before it. A back end must keep that true to the bit: it is what lets
//! the engine cut, merge and repeat steps freely. `docs/architecture.md` has the arithmetic rules.

mod attention;
mod candidate;
mod kv;
mod recurrence;

use std::any::Any;
use std::io::{self, Read, Write};
use std::ops::Range;

use shohin_formats::Tensor;

pub use self::attention::{
    Attention, AttentionShape, Entries, OpenPage, PAGE_TOKENS, RotaryPairs, Segment, Sight,
};
pub use self::candidate::Candidate;
pub use self::kv::{KV_TYPES, KvType, KvTypes, Panels, Scaling, Side};
pub use self::recurrence::{Readout, Recurrence, RecurrenceShape, RecurrenceWeights, Run};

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
    /// The device has failed, and what it held is gone; the text says how.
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

/// What a matrix multiplies. The norm goes with it so that a device can normalise, rotate and quantise a
/// row in one go.
pub struct Input<'a, Buffer> {
    /// The rows.
    pub rows: &'a Buffer,
    /// What they pass through first.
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
    /// They cover the rows in order. Nothing precedes the first row of a block.
    pub blocks: &'a [Range<usize>],
    /// Whether to add to the output, rather than replace it.
    pub adds: bool,
}

/// The two ceilings on a device's speed, measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// How fast it can stream the weights.
    pub bytes_per_second: f64,
    /// How fast it can multiply and add 8-bit integers.
    pub multiply_adds_per_second: f64,
}

/// Device memory that can be saved and restored, from any thread. Its layout is the back end's own.
pub trait Stored: Any + Send + Sync {
    /// Writes all of it.
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()>;

    /// Reads what one of the same shape wrote.
    fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()>;
}

/// A device that can run a model.
///
/// An operation takes its number of rows from its input and gives its output the same number.
/// Shapes that disagree are a bug of the caller, and panic. A device may put operations off until a result is read. If it
/// fails meanwhile, what is read means nothing, and [`health`](Self::health) says so.
pub trait Backend: Sized + Send + 'static {
    /// Weights, packed however suits the device.
    type Matrix: Send;
    /// Rows of `f32`.
    type Buffer: Send + 'static;
    /// Keys and values of [`PAGE_TOKENS`] tokens in every layer.
    type Page: Stored;
    /// What the recurrent layers remember of a sequence.
    type State: Stored;
    /// The basis in which some matrices are stored.
    type Rotation;

    /// Equal for any two back ends that give the same bits and lay them out alike. It names the kind of device
    /// and the version of its arithmetic, and keeps caches on disk apart.
    fn arithmetic(&self) -> String;

    /// The device.
    fn name(&self) -> String;

    /// The device and the kernels in use, for the log.
    fn describe(&self) -> String;

    /// Makes ready for attention of this shape, or says why it cannot.
    fn prepare_attention(&mut self, _shape: AttentionShape) -> Result<()> {
        Ok(())
    }

    /// The rotation `H(signs * x)`, where `H` is the normalised Hadamard transform of each run of `block`
    /// values. `block` is a power of two that divides the number of signs.
    fn new_rotation(&mut self, block: usize, signs: &[f32]) -> Result<Self::Rotation>;

    /// Says which tensors are about to be loaded, so that they can lie together. It may fail at once if they cannot fit.
    fn expect<'a>(&mut self, _tensors: impl Iterator<Item = &'a Tensor>) -> Result<()> {
        Ok(())
    }

    /// Reads and packs a matrix. If it is stored under a `rotation`, it behaves from here on as if it were
    /// not: products rotate their input, and a row that is looked up is rotated back.
    fn load_matrix(&mut self, tensor: &Tensor, rotation: Option<&Self::Rotation>) -> Result<Self::Matrix>;

    /// The memory a matrix takes.
    fn matrix_bytes(matrix: &Self::Matrix) -> usize;

    /// A buffer of no rows, with room for `capacity`.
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

    /// Says that some of its rows are about to be read, which can save a round trip.
    fn will_read(&mut self, _buffer: &mut Self::Buffer) {}

    /// Says that the [`best`](Self::best) of its rows are about to be wanted.
    fn rank(&mut self, _logits: &mut Self::Buffer) {}

    /// The best of a row of logits that was [ranked](Self::rank), best first, if they are cheaper to get than the whole row.
    /// Every other logit is below the last of them, and is not NaN.
    fn best<'a>(&'a self, _logits: &'a Self::Buffer, _row: usize) -> Option<&'a [Candidate]> {
        None
    }

    /// Does whatever has been put off, and waits for it.
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    /// An error once the device is [lost](Error::Lost).
    fn health(&self) -> Result<()> {
        Ok(())
    }

    /// Copies each of `rows`, a buffer and a row of it, into a row of `out` from `column` on. The other
    /// columns stay.
    fn gather<'a>(
        &mut self,
        rows: impl ExactSizeIterator<Item = (&'a Self::Buffer, usize)>,
        column: usize,
        out: &mut Self::Buffer,
    );

    /// Looks up one row of `table` for each token.
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Buffer);

    /// Normalises each row.
    fn normalize(&mut self, input: &Self::Buffer, norm: &Norm<Self::Buffer>, out: &mut Self::Buffer);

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

    /// Normalises each head if there is a `norm`, then turns its pairs. A row of `turns` holds the
    /// cosines for that row's position and then the sines; elements beyond those pairs stay.
    fn rotate(
        &mut self,
        heads: &mut Self::Buffer,
        head_size: usize,
        norm: Option<&Norm<Self::Buffer>>,
        pairs: RotaryPairs,
        turns: &Self::Buffer,
    );

    /// Stores the segments' rows of keys and values in their open pages, and seals those that are then full.
    fn store(&mut self, entries: &Entries<'_, Self>, segments: &mut [Segment<'_, Self>]);

    /// Lets each row attend to what is stored. The segments cover the step's rows in order.
    fn attend(
        &mut self,
        attention: &Attention<'_, Self>,
        segments: &[Segment<'_, Self>],
        out: &mut Self::Buffer,
    );

    /// Takes each run's state through its rows, a token at a time. The runs are in order, and with a
    /// `readout` they cover the step's rows.
    fn recur(
        &mut self,
        recurrence: &Recurrence<'_, Self>,
        runs: &mut [Run<'_, Self>],
        readout: Option<Readout<'_, Self>>,
    );

    /// See [`Convolution`].
    fn convolve(&mut self, convolution: &Convolution<'_, Self>, input: &Self::Buffer, out: &mut Self::Buffer);

    /// Times the device, streaming these very matrices.
    fn measure_limits(&mut self, matrices: &[&Self::Matrix]) -> Limits;
}
