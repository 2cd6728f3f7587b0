//! Rescores a block's logits for one position, once the token before that position is known.

use shohin_backend::Backend;

use super::weights::{Markov, RescorerWeights, Selector};
use crate::model::attached::DraftScores;
use crate::model::attached::head::VocabLayers;
use crate::model::layers::project_head;
use crate::model::sequence::DraftPosition;
use crate::sampler::best;
use crate::{Result, Token};

pub struct Rescorer<B: Backend> {
    weights: RescorerWeights<B::Matrix>,
    /// Scratch rows as wide as the rank of the rescorer's tables.
    codes: B::Buffer,
    /// Scratch for the Markov head's logits, as wide as the output head.
    bigrams: B::Buffer,
}

impl<B: Backend> Rescorer<B> {
    pub fn new(
        backend: &mut B,
        weights: RescorerWeights<B::Matrix>,
        head_rows: usize,
        rows: usize,
    ) -> Result<Self> {
        let codes = match &weights {
            RescorerWeights::Selector(selector) => {
                backend.new_buffer(rows.max(selector.candidates), selector.rank)?
            }
            RescorerWeights::Markov(markov) => backend.new_buffer(1, markov.rank)?,
        };
        Ok(Self { weights, codes, bigrams: backend.new_buffer(1, head_rows)? })
    }

    /// Whether rescoring can promote any token. If not, the top few logits are enough.
    pub fn needs_all_logits(&self) -> bool {
        matches!(self.weights, RescorerWeights::Markov(_))
    }

    /// Turns the stack's outputs into the hidden rows that [`score`](Self::score) needs.
    pub fn project_hidden<'a>(
        &'a mut self,
        backend: &mut B,
        outputs: &'a mut B::Buffer,
    ) -> &'a mut B::Buffer {
        let RescorerWeights::Selector(selector) = &self.weights else { return outputs };
        backend.project((&*outputs).into(), [(&selector.hidden, &mut self.codes)]);
        &mut self.codes
    }

    /// The scores for the position that `position` was made for, given the `previous` token.
    pub fn score(
        &mut self,
        backend: &mut B,
        vocab: &VocabLayers<B>,
        position: &DraftPosition,
        previous: Token,
        groups: Option<&[usize]>,
    ) -> DraftScores {
        let Self { weights, codes, bigrams } = self;
        match weights {
            RescorerWeights::Selector(Selector { predecessors, successors, candidates, .. }) => {
                let mut logits = vocab.by_token_id(position.logits.clone());
                let candidates = best(&logits, *candidates);
                backend.embed(predecessors, &[previous], codes);
                let context: Vec<_> =
                    backend.read(codes, 0).iter().zip(&position.hidden).map(|(a, b)| a * b).collect();
                backend.embed(
                    successors,
                    &Vec::from_iter(candidates.iter().map(|candidate| candidate.token)),
                    codes,
                );
                backend.request_read(codes);
                logits.fill(f32::NEG_INFINITY);
                for (row, candidate) in candidates.into_iter().enumerate() {
                    logits[candidate.token as usize] =
                        candidate.logit + dot(&context, backend.read(codes, row));
                }
                DraftScores { logits, confidence: None }
            }
            RescorerWeights::Markov(Markov { table, head, confidence, .. }) => {
                backend.embed(table, &[previous], codes);
                project_head(backend, (&*codes).into(), head, vocab.usable_groups(groups), bigrams);
                let logits =
                    position.logits.iter().zip(backend.read(bigrams, 0)).map(|(a, b)| a + b).collect();
                let confidence = confidence.split_last().map(|(bias, weights)| {
                    let logit = bias + dot(weights, &[&position.hidden, backend.read(codes, 0)].concat());
                    1.0 / (1.0 + libm::expf(-logit))
                });
                DraftScores { logits: vocab.by_token_id(logits), confidence }
            }
        }
    }
}

/// A dot product over the length of the shorter slice.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
