//! The inputs of Gated DeltaNet.
//!
//! Each value head keeps a matrix `M`, and each token does this to it:
//!
//! ```text
//! q, k, v = silu(convolution of the last few inputs), with q and k scaled to unit length
//! decay   = exp(rate * softplus(alpha + bias))
//! delta   = sigmoid(beta) * (v - decay * M·k)
//! M       = decay * M + delta ⊗ k
//! out     = norm(M·q / sqrt(head size)) * silu(gate)
//! ```

use std::ops::Range;

use crate::{Backend, Norm};

/// The shape of a model's recurrent layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrenceShape {
    /// Layers that keep a state.
    pub layers: usize,
    /// Query and key heads. Value head `j` uses number `j % key_heads`.
    pub key_heads: usize,
    /// Value heads: a multiple of `key_heads`.
    pub value_heads: usize,
    /// The size of any head: a multiple of 16, up to [`MAX_HEAD_SIZE`](Self::MAX_HEAD_SIZE).
    pub head_size: usize,
    /// The convolution's kernel size, which includes the current input.
    pub taps: usize,
}

impl RecurrenceShape {
    /// The largest head that a back end must handle.
    pub const MAX_HEAD_SIZE: usize = 256;

    /// The width of the convolution's input: all queries, then all keys, then all values.
    pub const fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_size
    }

    /// The width of the output.
    pub const fn value_width(&self) -> usize {
        self.value_heads * self.head_size
    }

    /// The size of a sequence's state: in every layer, the matrices and the convolution's earlier inputs.
    pub const fn state_bytes(&self) -> usize {
        self.layers
            * (self.value_width() * self.head_size + (self.taps - 1) * self.channels())
            * size_of::<f32>()
    }
}

/// One layer's weights, apart from its matrices.
pub struct RecurrenceWeights<Buffer> {
    /// The convolution's weights: a row for each tap, the oldest first.
    pub convolution: Buffer,
    /// One row, with a negative number for each value head.
    pub decay_rates: Buffer,
    /// One row, with a bias for each value head.
    pub decay_biases: Buffer,
    /// Keeps the length of a query or key away from zero.
    pub epsilon: f32,
}

/// One layer's inputs for one step. Advancing a state over the same inputs always gives the same bits.
pub struct Recurrence<'a, B: Backend> {
    /// The model's shape.
    pub shape: RecurrenceShape,
    /// Which layer of each state to use.
    pub layer: usize,
    /// The layer's weights.
    pub weights: &'a RecurrenceWeights<B::Buffer>,
    /// Queries, keys and values, before the convolution.
    pub qkv: &'a B::Buffer,
    /// The decay logit of each value head.
    pub alphas: &'a B::Buffer,
    /// The write-strength logit of each value head.
    pub betas: &'a B::Buffer,
}

/// The rows of a step that continue one sequence, and that sequence's state.
pub struct RecurrentSegment<'a, B: Backend> {
    /// The segment's rows in the step's buffers.
    pub rows: Range<usize>,
    /// The state before the first row.
    pub state: &'a mut B::State,
    /// Whether to leave the state unchanged, as when the rows are draft tokens that may be rejected.
    pub tentative: bool,
}

/// How a recurrence's outputs are made, and where they go.
pub struct Readout<'a, B: Backend> {
    /// The norm applied to each head's output.
    pub norm: &'a Norm<B::Buffer>,
    /// The output gates, as wide as the output.
    pub gates: &'a B::Buffer,
    /// Whether the heads of `out` are ordered by their key head, rather than by their own number.
    pub grouped: bool,
    /// The output, with a row for each of the step's rows.
    pub out: &'a mut B::Buffer,
}
