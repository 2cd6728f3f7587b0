//! Drafters that read the model's hidden states, and so are loaded as a part of it.
//!
//! Every step of the model also writes the drafter's keys and values, whether or not anything is being drafted. They
//! could not be computed later without running the model again.

mod dflash;
mod head;
mod loader;
mod mtp;
mod token_map;

use shohin_backend::{AttentionShape, Backend};

use self::dflash::Dflash;
pub use self::loader::{DrafterLoader, check_lone_drafter};
use self::mtp::Mtp;
use super::batch::Batch;
use super::weights::Weights;
use super::{DrafterKind, Sequence, Span, has_overflowed};
use crate::Token;

/// Asks an attached drafter for the next draft token of a sequence. Until the model runs the sequence again, each
/// query's `tokens` must extend those of the query before.
pub struct DraftQuery<'a> {
    /// The sequence, which must have been run since it was last truncated.
    pub sequence: &'a mut Sequence,
    /// The tokens after the sequence: the last sampled token, then the draft so far.
    pub tokens: &'a [Token],
    /// How many draft tokens a [block](AttachedInfo::block) drafter should prepare. Read on the first query only.
    pub width: usize,
}

/// A drafter's scores for the next token.
#[derive(Debug)]
pub struct DraftScores {
    /// Indexed by the model's token ids. Tokens that the drafter cannot draft have negative infinity.
    pub logits: Vec<f32>,
    /// The drafter's estimate that its token will be accepted, if it has a confidence head.
    pub confidence: Option<f32>,
}

/// Facts about an attached drafter.
#[derive(Clone, Debug)]
pub struct AttachedInfo {
    /// The kind of drafter.
    pub kind: DrafterKind,
    /// The shape of its attention layers.
    pub attention: AttentionShape,
    /// The most tokens that a block drafter proposes in its single pass. `None` if it takes a pass for each token.
    pub block: Option<usize>,
    /// The rows of its output head.
    pub head_rows: usize,
    /// The memory its own matrices take.
    pub weight_bytes: usize,
    /// Roughly the bytes that one pass reads, including matrices borrowed from the model.
    pub streamed_bytes: usize,
    /// The output head's share of `streamed_bytes`.
    pub head_bytes: usize,
}

impl AttachedInfo {
    /// How many KV positions past the end of its sequence an [`DraftQuery`] with `tokens` tokens may write.
    pub fn kv_rows(&self, tokens: usize, width: usize) -> usize {
        self.block.map_or(tokens, |_| width + 1)
    }

    /// Roughly how many rows the drafter runs to answer an [`DraftQuery`] with `tokens` tokens.
    pub fn rows(&self, sequence: &Sequence, tokens: usize, width: usize) -> usize {
        match self.block {
            Some(_) if sequence.draft_positions.is_empty() => width + 1,
            Some(_) => 0,
            None => tokens - sequence.draft_positions.len(),
        }
    }

    /// Whether the drafter can answer an [`DraftQuery`] with `tokens` tokens. A block drafter cannot go past the block that
    /// it prepared.
    pub fn can_answer(&self, sequence: &Sequence, tokens: usize) -> bool {
        self.block.is_none_or(|most| {
            tokens <= if sequence.draft_positions.is_empty() { most } else { sequence.draft_positions.len() }
        })
    }
}

/// The device, and the model's weights for a drafter to borrow from.
pub struct Target<'a, B: Backend> {
    pub backend: &'a mut B,
    pub weights: &'a Weights<B::Matrix, B::Buffer>,
}

pub enum Attached<B: Backend> {
    Mtp(Box<Mtp<B>>),
    Dflash(Box<Dflash<B>>),
}

impl<B: Backend> Attached<B> {
    /// Offers the drafter the input of the model's block `block`. One past the last block, `residual` is that block's
    /// output.
    pub fn tap(&mut self, backend: &mut B, block: usize, residual: &B::Buffer, rows: usize) {
        if let Self::Dflash(drafter) = self {
            drafter.taps.capture(backend, block, residual, rows);
        }
    }

    /// Stores the drafter's keys and values for the step that the model has just run.
    pub fn record(
        &mut self,
        target: Target<'_, B>,
        residual: &B::Buffer,
        spans: &mut [Span<'_>],
        batch: &Batch,
    ) {
        match self {
            Self::Mtp(drafter) => drafter.record(target, residual, spans, batch),
            Self::Dflash(drafter) => drafter.record(target.backend, spans, batch),
        }
    }

    /// Notes that `sequence` now ends at row `last_row` of the last step.
    pub fn accept(&self, backend: &B, sequence: &mut Sequence, last_row: usize) {
        if let Self::Mtp(drafter) = self {
            drafter.accept(backend, sequence, last_row);
        }
    }

    pub fn draft(
        &mut self,
        target: Target<'_, B>,
        queries: &mut [DraftQuery<'_>],
        groups: Option<&[usize]>,
    ) -> Vec<Option<DraftScores>> {
        let mut answers = match self {
            _ if queries.is_empty() => Vec::new(),
            Self::Mtp(drafter) => drafter.draft(target, queries, groups),
            Self::Dflash(drafter) => drafter.draft(target, queries, groups),
        };
        // Scores that overflowed are discarded, which ends the draft.
        let overflowed = |scores: &mut DraftScores| {
            has_overflowed(&scores.logits) || has_overflowed(scores.confidence.as_slice())
        };
        answers.iter_mut().for_each(|answer| _ = answer.take_if(overflowed));
        answers
    }
}

/// The segments of a step's spans, in the drafter's pages.
fn segments_of<'a, B: Backend>(spans: &'a mut [Span<'_>]) -> Vec<shohin_backend::Segment<'a, B>> {
    let mut end = 0;
    let segment = |span: &'a mut Span<'_>| {
        end += span.tokens.len();
        span.sequence.drafter_segment(0, end - span.tokens.len()..end)
    };
    spans.iter_mut().map(segment).collect()
}
