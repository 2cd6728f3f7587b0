//! Drafters that read the model's hidden states, and so are loaded as a part of it.
//!
//! Every step of the model writes their keys and values too, whether or not anything is being drafted:
//! those could not be made later without running the model again.

mod dflash;
mod head;
mod mtp;
mod plan;
mod token_map;

use shohin_backend::{AttentionShape, Backend};

use self::dflash::Dflash;
pub use self::dflash::upgrade_drafter;
use self::mtp::Mtp;
pub use self::plan::{Plan, check_lone_drafter};
use super::weights::Weights;
use super::{DrafterKind, Sequence, Span, has_overflowed};
use crate::Token;

/// A question for an attached drafter. Until the sequence is run again, each must add to the one before.
pub struct Ask<'a> {
    /// It must have been run since it was last cut.
    pub sequence: &'a mut Sequence,
    /// What follows it: the token that was sampled last, and the guesses so far.
    pub tokens: &'a [Token],
    /// How many guesses a [block](AttachedInfo::block) drafter is to prepare, on the first question.
    pub width: usize,
}

/// A drafter's answer.
#[derive(Debug)]
pub struct Scores {
    /// By the model's token ids; negative infinity for those that it does not draft.
    pub logits: Vec<f32>,
    /// Its own estimate of being right, if it makes one.
    pub confidence: Option<f32>,
}

/// Facts about an attached drafter.
#[derive(Clone, Debug)]
pub struct AttachedInfo {
    /// How it guesses.
    pub kind: DrafterKind,
    /// Its layers and heads.
    pub attention: AttentionShape,
    /// The most tokens it guesses in its one pass, unless it takes a pass for each.
    pub block: Option<usize>,
    /// The rows of its output head.
    pub head_rows: usize,
    /// The memory its own matrices take.
    pub weight_bytes: usize,
    /// About what a pass reads, borrowed matrices included.
    pub streamed_bytes: usize,
    /// The part of that which is the head.
    pub head_bytes: usize,
}

impl AttachedInfo {
    /// The positions past its sequence that an [`Ask`] of so many tokens may write.
    pub fn reach(&self, tokens: usize, width: usize) -> usize {
        self.block.map_or(tokens, |_| width + 1)
    }

    /// About how many rows it runs to answer one.
    pub fn rows(&self, sequence: &Sequence, tokens: usize, width: usize) -> usize {
        match self.block {
            Some(_) if sequence.sketch.is_empty() => width + 1,
            Some(_) => 0,
            None => tokens - sequence.sketch.len(),
        }
    }

    /// Whether it could answer one. A block drafter has nothing to say past the block it prepared.
    pub fn can_answer(&self, sequence: &Sequence, tokens: usize) -> bool {
        self.block.is_none_or(|most| {
            tokens <= if sequence.sketch.is_empty() { most } else { sequence.sketch.len() }
        })
    }
}

/// The device, and the model's weights for a drafter to borrow from.
pub struct Trunk<'a, B: Backend> {
    pub backend: &'a mut B,
    pub weights: &'a Weights<B::Matrix, B::Buffer>,
}

pub enum Attached<B: Backend> {
    Mtp(Box<Mtp<B>>),
    Dflash(Box<Dflash<B>>),
}

impl<B: Backend> Attached<B> {
    /// Shows it the input of each of the model's blocks, and the output of the last.
    pub fn tap(&mut self, backend: &mut B, block: usize, residual: &B::Buffer, rows: usize) {
        if let Self::Dflash(drafter) = self {
            drafter.taps.offer(backend, block, residual, rows);
        }
    }

    /// Stores its keys and values for the step that has just run.
    pub fn record(
        &mut self,
        trunk: Trunk<'_, B>,
        residual: &B::Buffer,
        spans: &mut [Span<'_>],
        tokens: &[Token],
    ) {
        match self {
            Self::Mtp(drafter) => drafter.record(trunk, residual, spans, tokens),
            Self::Dflash(drafter) => drafter.record(trunk.backend, spans),
        }
    }

    /// `sequence` now ends with that row of the last step.
    pub fn accept(&self, backend: &B, sequence: &mut Sequence, last_row: usize) {
        if let Self::Mtp(drafter) = self {
            drafter.accept(backend, sequence, last_row);
        }
    }

    pub fn draft(
        &mut self,
        trunk: Trunk<'_, B>,
        asks: &mut [Ask<'_>],
        groups: Option<&[usize]>,
    ) -> Vec<Option<Scores>> {
        let mut answers = match self {
            _ if asks.is_empty() => Vec::new(),
            Self::Mtp(drafter) => drafter.draft(trunk, asks, groups),
            Self::Dflash(drafter) => drafter.draft(trunk, asks, groups),
        };
        // A drafter that overflows has no opinion.
        let overflowed = |scores: &mut Scores| {
            has_overflowed(&scores.logits) || has_overflowed(scores.confidence.as_slice())
        };
        answers.iter_mut().for_each(|answer| _ = answer.take_if(overflowed));
        answers
    }
}

/// The segments of a step's spans, in the drafter's pages.
fn segments_of<'a, B: Backend>(spans: &'a mut [Span<'_>]) -> Vec<shohin_backend::Segment<'a, B>> {
    let mut end = 0;
    let lend = |span: &'a mut Span<'_>| {
        end += span.tokens.len();
        span.sequence.lend_to_drafter(0, end - span.tokens.len()..end)
    };
    spans.iter_mut().map(lend).collect()
}
