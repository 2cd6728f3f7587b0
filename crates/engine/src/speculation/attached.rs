//! `draft-mtp` and `draft-dflash`: a drafter that is part of the target, and is always caught up.

use super::draft::Draft;
use super::guesser::{Guesser, Means, Outcome, Profile, Work};
use crate::{Ask, AttachedInfo, ModelInfo, Result};

pub struct AttachedGuesser(AttachedInfo);

impl AttachedGuesser {
    pub fn new(own: &AttachedInfo, target: &ModelInfo) -> (Self, Profile) {
        let size = own.streamed_bytes as f64 / target.streamed_bytes as f64;
        let head = (own.head_rows, own.head_bytes as f64 / own.streamed_bytes as f64);
        let profile = Profile {
            // Its weights are most often of 8 bits where the target's are of 2.
            size: [size, size / 4.0],
            prunable_head: (own.head_rows == target.config.vocabulary).then_some(head),
            page_bytes: 0,
            state_bytes: 0,
            foresight: own.block.unwrap_or(1),
        };
        (Self(own.clone()), profile)
    }

    /// The guesses of a block, counted from the draft's start.
    fn width(&self, draft: &Draft<'_>, ahead: usize) -> usize {
        let wanted = (draft.state.len() + ahead).max(draft.fewest_tokens()).min(draft.most_tokens());
        wanted.min(self.0.block.unwrap_or(1))
    }
}

impl Guesser for AttachedGuesser {
    fn work(&self, draft: &Draft<'_>, ahead: usize) -> Option<Work> {
        let (sequence, tokens) = (&draft.kv.target, draft.state.len() + 1);
        let work = || Work { rows: self.0.rows(sequence, tokens, self.width(draft, ahead)), backlog: 0 };
        self.0.can_answer(sequence, tokens).then(work)
    }

    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        ahead: usize,
        groups: Option<&[usize]>,
        means: &mut Means<'_>,
    ) -> Result<Outcome> {
        let share = means.target.info().step_rows / drafts.len();
        let (mut outcome, mut asks, mut asked) = (Outcome::default(), Vec::new(), Vec::new());
        for (index, draft) in drafts.iter_mut().enumerate() {
            let width = self.width(draft, ahead).min(share - 1);
            let (tokens, sequence) = (&draft.tokens[draft.kv.target.len()..], &mut draft.kv.target);
            if means.memory.reserve(means.target, sequence, self.0.reach(tokens.len(), width)).is_ok() {
                outcome.rows += self.0.rows(sequence, tokens.len(), width);
                asks.push(Ask { sequence, tokens, width });
                asked.push(index);
            }
        }
        for (scores, index) in means.target.draft(&mut asks, groups)?.into_iter().zip(asked) {
            let (Some(scores), draft) = (scores, &mut drafts[index]) else { continue };
            let (token, lead) = draft.sampler.predict(&scores.logits, draft.tokens);
            outcome.predictions.push((index, token, scores.confidence.map_or(lead, f64::from)));
        }
        Ok(outcome)
    }
}
