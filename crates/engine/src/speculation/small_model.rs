//! `draft-simple`: a smaller model with the same tokens.
//!
//! It reads nothing until it is asked for a guess, and then catches up. So a drafter that does not pay
//! costs nothing, not even the prompt.

use super::draft::Draft;
use super::guesser::{Guesser, Means, Outcome, Profile, Work};
use crate::model::spread_best;
use crate::{Model, ModelInfo, Result, Span, Token};

pub struct SmallModel {
    model: Box<dyn Model>,
    /// The ids that both models have.
    vocabulary: usize,
}

impl SmallModel {
    pub fn new(model: Box<dyn Model>, target: &ModelInfo) -> (Self, Profile) {
        let (own, config) = (model.info(), &model.info().config);
        let head = (config.width * config.vocabulary) as f64;
        let profile = Profile {
            size: [
                own.streamed_bytes as f64 / target.streamed_bytes as f64,
                own.parameters as f64 / target.parameters as f64,
            ],
            prunable_head: Some((config.vocabulary, head / (head + config.block_weights() as f64))),
            page_bytes: own.page_bytes(),
            state_bytes: config.state_bytes(),
            foresight: 1,
        };
        (Self { vocabulary: config.vocabulary.min(target.config.vocabulary), model }, profile)
    }

    /// The last tokens of `draft` that it must not accept. A hybrid could not take wrong guesses back, so
    /// it runs them again for every further one.
    fn withheld(&self, draft: &Draft<'_>) -> usize {
        if self.model.info().config.recurrence.is_some() { draft.state.len() } else { 0 }
    }
}

impl Guesser for SmallModel {
    fn model(&mut self) -> Option<&mut dyn Model> {
        Some(&mut *self.model)
    }

    fn work(&self, draft: &Draft<'_>, _ahead: usize) -> Option<Work> {
        let rows = unread(draft).min(self.withheld(draft).max(2));
        Some(Work { rows, backlog: unread(draft) - rows })
    }

    /// Runs the drafts' unread tokens, as far as a step holds them. Those that are then caught up get a guess.
    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        _ahead: usize,
        groups: Option<&[usize]>,
        means: &mut Means<'_>,
    ) -> Result<Outcome> {
        let share = self.model.info().step_rows / drafts.len();
        // The target may have padding that the drafter lacks. Any token will do in its place.
        let known = |&token: &Token| if (token as usize) < self.vocabulary { token } else { 0 };
        let mut members = Vec::new();
        for (index, draft) in drafts.iter_mut().enumerate() {
            let tokens: Vec<_> =
                draft.tokens[draft.kv.drafter.len()..].iter().take(share).map(known).collect();
            let (kept, catches_up) =
                (tokens.len().min(unread(draft) - self.withheld(draft)), unread(draft) <= share);
            if means.memory.reserve(&mut *self.model, &mut draft.kv.drafter, tokens.len()).is_ok() {
                members.push(Member { index, draft, tokens, kept, catches_up });
            }
        }
        if members.is_empty() {
            return Ok(Outcome::default());
        }
        self.model.run_pruned(&mut members.iter_mut().map(Member::span).collect::<Vec<_>>(), groups)?;

        let mut outcome = Outcome::default();
        for Member { index, draft, tokens, kept, catches_up } in members {
            self.model.accept(&mut draft.kv.drafter, kept);
            outcome.rows += tokens.len();
            if catches_up {
                // An overflow is a wrong guess like any other.
                let mut predict =
                    |logits: &[f32]| draft.sampler.predict(&logits[..self.vocabulary], draft.tokens);
                let row = outcome.predictions.len();
                let (token, confidence) = match self.model.best_logits(row) {
                    Some(best) => predict(&spread_best(best, self.vocabulary)),
                    None => self.model.logits(row).map_or((0, 0.0), predict),
                };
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
        }
    }
}

fn unread(draft: &Draft<'_>) -> usize {
    draft.tokens.len() - draft.kv.drafter.len()
}
