//! The inputs of the operations that only encoders use: transformers that see a whole sequence at once, and keep no cache.

use std::ops::Range;

/// A layer norm: `weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias`.
pub struct LayerNorm<Buffer> {
    /// One row, as wide as what is normalised. The width is a multiple of 16.
    pub weight: Buffer,
    /// Likewise.
    pub bias: Buffer,
    /// Keeps the divisor away from zero.
    pub epsilon: f32,
}

/// A function that is applied to each value. The numbers must match `add.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// The value as it is.
    Identity = 0,
    /// GELU, by the error function.
    Gelu = 1,
    /// GELU's approximation by tanh.
    GeluTanh = 2,
}

/// Attention with no mask and no cache: each query attends to all the keys of its own sequence.
pub struct FullAttention<'a, Buffer> {
    /// The size of a head: a multiple of 4, up to [`MAX_FULL_HEAD_SIZE`].
    pub head_size: usize,
    /// Some rows of one or more sequences.
    pub queries: &'a Buffer,
    /// All the rows of those sequences.
    pub keys: &'a Buffer,
    /// Likewise.
    pub values: &'a Buffer,
    /// They cover the queries' rows in order.
    pub segments: &'a [FullSegment],
}

/// The largest head in [`FullAttention`].
pub const MAX_FULL_HEAD_SIZE: usize = 128;

/// The rows of one sequence in [`FullAttention`].
#[derive(Clone, Debug)]
pub struct FullSegment {
    /// Its rows among the queries.
    pub queries: Range<usize>,
    /// Its rows among the keys and the values.
    pub keys: Range<usize>,
}
