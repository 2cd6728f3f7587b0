//! `draft-mtp` and `draft-dflash`: drafters that are attached to the target, and so never have to catch up with it.

use super::draft::Draft;
use super::proposer::{Proposer, ProposerProfile, StepContext, StepOutput, Work};
use crate::{AttachedInfo, DraftQuery, ModelInfo, Result};

pub struct AttachedProposer(AttachedInfo);

impl AttachedProposer {
    pub fn new(own: &AttachedInfo, target: &ModelInfo) -> (Self, ProposerProfile) {
        let size = own.streamed_bytes as f64 / target.streamed_bytes as f64;
        let head = (own.head_rows, own.head_bytes as f64 / own.streamed_bytes as f64);
        let profile = ProposerProfile {
            // A drafter's weights usually have 8 bits where the target's have 2, so it has a quarter as many for its
            // size.
            size: [size, size / 4.0],
            prunable_head: (own.head_rows == target.config.vocabulary).then_some(head),
            page_bytes: 0,
            state_bytes: 0,
            max_lookahead: own.block.unwrap_or(1),
        };
        (Self(own.clone()), profile)
    }

    /// How many tokens a block drafter should prepare, counted from the start of the draft.
    fn width(&self, draft: &Draft<'_>, ahead: usize) -> usize {
        let wanted = (draft.state.len() + ahead).max(draft.min_tokens()).min(draft.max_tokens());
        wanted.min(self.0.block.unwrap_or(1))
    }
}

impl Proposer for AttachedProposer {
    fn work(&self, draft: &Draft<'_>, ahead: usize) -> Option<Work> {
        let sequence = &draft.kv.target;
        let tokens = draft.state.len() + 1;
        let work = || Work { rows: self.0.rows(sequence, tokens, self.width(draft, ahead)), backlog: 0 };
        self.0.can_answer(sequence, tokens).then(work)
    }

    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        ahead: usize,
        groups: Option<&[usize]>,
        context: &mut StepContext<'_>,
    ) -> Result<StepOutput> {
        let share = context.target.info().logit_rows / drafts.len();
        let mut outcome = StepOutput::default();
        let mut queries = Vec::new();
        let mut indices = Vec::new();
        for (index, draft) in drafts.iter_mut().enumerate() {
            let width = self.width(draft, ahead).min(share - 1);
            let tokens = &draft.tokens[draft.kv.target.len()..];
            let sequence = &mut draft.kv.target;
            if context.memory.reserve(context.target, sequence, self.0.kv_rows(tokens.len(), width)).is_ok() {
                outcome.rows += self.0.rows(sequence, tokens.len(), width);
                queries.push(DraftQuery { sequence, tokens, width });
                indices.push(index);
            }
        }
        for (scores, index) in context.target.draft(&mut queries, groups)?.into_iter().zip(indices) {
            let Some(scores) = scores else { continue };
            let draft = &mut drafts[index];
            let (token, lead) = draft.sampler.predict(&scores.logits, draft.tokens);
            outcome.predictions.push((index, token, scores.confidence.map_or(lead, f64::from)));
        }
        Ok(outcome)
    }
}
