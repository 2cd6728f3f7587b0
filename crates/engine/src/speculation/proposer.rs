//! The interface between the drafting policy and a drafter that has weights.

use super::draft::Draft;
use crate::memory::KvManager;
use crate::{Model, Result, Token};

/// What a drafter may need for a step.
pub struct StepContext<'a> {
    pub target: &'a mut dyn Model,
    pub memory: &'a mut KvManager,
}

/// The KV memory that a step's requests leave for a draft model.
pub struct FreeMemory {
    pub bytes: usize,
    /// The target's pages that they take.
    pub pages: usize,
    pub requests: usize,
}

/// Facts about a drafter.
pub struct ProposerProfile {
    /// Estimates of its time relative to the target's, from their sizes: for a one-row step, and per row of a long one.
    pub size: [f64; 2],
    /// The rows of its output head and their share of a step's time, if rows can be skipped by token id.
    pub prunable_head: Option<(usize, f64)>,
    /// The memory that it needs for each of the target's pages.
    pub page_bytes: usize,
    /// The memory that it needs for each request, whatever the length.
    pub state_bytes: usize,
    /// The most draft tokens that one step prepares.
    pub max_lookahead: usize,
}

/// The rows that a drafter must run to propose a token.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// 0 if an earlier step has prepared the token.
    pub rows: usize,
    /// Further rows to catch up with the target, which later rounds will not run again.
    pub backlog: usize,
}

/// The result of one step of a drafter.
#[derive(Default)]
pub struct StepOutput {
    pub rows: usize,
    /// The index of a draft, its next token, and the drafter's confidence. Some drafts may have none.
    pub predictions: Vec<(usize, Token, f64)>,
}

pub trait Proposer: Send {
    /// The draft model, if the drafter has KV of its own.
    fn model(&mut self) -> Option<&mut dyn Model> {
        None
    }

    /// The work to propose the next token of `draft` while preparing `ahead` tokens. `None` if it cannot propose one.
    fn work(&self, draft: &Draft<'_>, ahead: usize) -> Option<Work>;

    /// Takes one step for all of `drafts`, with logits for only some `groups` of tokens if given.
    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        ahead: usize,
        groups: Option<&[usize]>,
        context: &mut StepContext<'_>,
    ) -> Result<StepOutput>;
}
