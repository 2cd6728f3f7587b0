//! The rows that one forward pass takes.

use std::ops::Range;

use shohin_backend::Backend;

use super::rope::RopePosition;
use super::{Sequence, Span};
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
        let pictures = sequence.pictures.as_deref().unwrap_or_default();
        self.positions.extend(kv_indices.map(|index| RopePosition::new(index, pictures)));
        first_row..self.tokens.len()
    }
}

/// Replaces the embeddings of the tokens that stand for pictures with those pictures' rows. `staging` is overwritten.
pub fn insert_images<B: Backend>(
    backend: &mut B,
    spans: &[Span<'_>],
    staging: &mut B::Buffer,
    embeddings: &mut B::Buffer,
) {
    let mut first_row = 0;
    for span in spans {
        if let Some(image) = span.image {
            backend.write(image.values, staging);
            backend.copy_rows(staging, first_row + image.offset, embeddings);
        }
        first_row += span.tokens.len();
    }
}
