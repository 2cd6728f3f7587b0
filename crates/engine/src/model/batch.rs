//! The rows that one forward pass takes.

use std::ops::Range;

use super::Sequence;
use super::rope::RopePosition;
use crate::Token;

/// A token and a rotary position for each row. The rows' KV indices are in the step's
/// [`Segment`](shohin_backend::Segment)s, and need not equal these positions.
#[derive(Default)]
pub struct Batch {
    pub tokens: Vec<Token>,
    pub positions: Vec<RopePosition>,
}

impl Batch {
    /// Appends `tokens`, which start `offset` past the accepted tokens of `sequence`, and returns their rows.
    pub fn push(&mut self, sequence: &Sequence, offset: usize, tokens: &[Token]) -> Range<usize> {
        let first_row = self.tokens.len();
        let kv_indices = (sequence.len() + offset..).take(tokens.len());
        self.tokens.extend_from_slice(tokens);
        self.positions.extend(kv_indices.map(RopePosition::of_text));
        first_row..self.tokens.len()
    }
}
