//! `draft-simple`: a smaller model with the same tokens.
//!
//! It runs nothing until it is asked for a proposal, and then catches up. So a draft model that is not worth using
//! costs nothing, not even the prefill.

use super::draft::Draft;
use super::proposer::{Proposer, ProposerProfile, StepContext, StepOutput, Work};
use crate::{Model, ModelInfo, Result, Span, Token};

pub struct DraftModelProposer {
    model: Box<dyn Model>,
    /// The number of token ids that both models have.
    vocabulary: usize,
}

impl DraftModelProposer {
    pub fn new(model: Box<dyn Model>, target: &ModelInfo) -> (Self, ProposerProfile) {
        let own = model.info();
        let config = &model.info().config;
        let head = (config.width * config.vocabulary) as f64;
        let profile = ProposerProfile {
            size: [
                own.streamed_bytes as f64 / target.streamed_bytes as f64,
                own.parameters as f64 / target.parameters as f64,
            ],
            prunable_head: Some((config.vocabulary, head / (head + config.block_weights() as f64))),
            page_bytes: own.page_bytes(),
            state_bytes: config.state_bytes(),
            max_lookahead: 1,
        };
        (Self { vocabulary: config.vocabulary.min(target.config.vocabulary), model }, profile)
    }

    /// How many trailing tokens of `draft` the model must not accept. A hybrid cannot roll back a wrong draft token, so
    /// it runs the draft again for each further token.
    fn unaccepted_len(&self, draft: &Draft<'_>) -> usize {
        if self.model.info().config.recurrence.is_some() { draft.state.len() } else { 0 }
    }
}

impl Proposer for DraftModelProposer {
    fn model(&mut self) -> Option<&mut dyn Model> {
        Some(&mut *self.model)
    }

    fn work(&self, draft: &Draft<'_>, _ahead: usize) -> Option<Work> {
        let rows = unprocessed(draft).min(self.unaccepted_len(draft).max(2));
        Some(Work { rows, backlog: unprocessed(draft) - rows })
    }

    /// Runs as many of each draft's unprocessed tokens as fit in a step. Drafts that are then caught up get a proposal.
    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        _ahead: usize,
        groups: Option<&[usize]>,
        context: &mut StepContext<'_>,
    ) -> Result<StepOutput> {
        let info = self.model.info();
        // A hybrid keeps the inputs of every row of a step that may be cut.
        let share =
            if info.config.recurrence.is_some() { info.logit_rows } else { info.step_rows } / drafts.len();
        // The target may have padding that the drafter lacks. Any token will do in its place.
        let known = |&token: &Token| if (token as usize) < self.vocabulary { token } else { 0 };
        let mut members = Vec::new();
        for (index, draft) in drafts.iter_mut().enumerate() {
            let tokens: Vec<_> =
                draft.tokens[draft.kv.drafter.len()..].iter().take(share).map(known).collect();
            let kept = tokens.len().min(unprocessed(draft) - self.unaccepted_len(draft));
            let catches_up = unprocessed(draft) <= share;
            if context.memory.reserve(&mut *self.model, &mut draft.kv.drafter, tokens.len()).is_ok() {
                members.push(Member { index, draft, tokens, kept, catches_up });
            }
        }
        if members.is_empty() {
            return Ok(StepOutput::default());
        }
        self.model.run_pruned(&mut members.iter_mut().map(Member::span).collect::<Vec<_>>(), groups)?;

        let mut outcome = StepOutput::default();
        for Member { index, draft, tokens, kept, catches_up } in members {
            self.model.accept(&mut draft.kv.drafter, kept);
            outcome.rows += tokens.len();
            if catches_up {
                let row = outcome.predictions.len();
                let from_best = self.model.best_logits(row).and_then(|best| {
                    let known = best.iter().filter(|candidate| (candidate.token as usize) < self.vocabulary);
                    draft.sampler.predict_from_best(known.copied().collect(), draft.tokens)
                });
                // Logits that overflowed only give a wrong proposal.
                let (token, confidence) = from_best.unwrap_or_else(|| {
                    let predict =
                        |logits: &[f32]| draft.sampler.predict(&logits[..self.vocabulary], draft.tokens);
                    self.model.logits(row).map_or((0, 0.0), predict)
                });
                outcome.predictions.push((index, token, confidence));
            }
        }
        Ok(outcome)
    }
}

/// A draft's part in a step.
struct Member<'a, 'd> {
    index: usize,
    draft: &'a mut Draft<'d>,
    tokens: Vec<Token>,
    kept: usize,
    catches_up: bool,
}

impl Member<'_, '_> {
    fn span(&mut self) -> Span<'_> {
        let Self { draft, tokens, kept, catches_up, .. } = self;
        Span {
            sequence: &mut draft.kv.drafter,
            tokens,
            logits: (*catches_up).into(),
            tentative: *kept < tokens.len(),
            image: None,
        }
    }
}

fn unprocessed(draft: &Draft<'_>) -> usize {
    draft.tokens.len() - draft.kv.drafter.len()
}
