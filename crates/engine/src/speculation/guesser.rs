//! What the policy needs of a drafter that has weights.

use super::draft::Draft;
use crate::memory::Memory;
use crate::{Model, Result, Token};

/// What a drafter may need for a step.
pub struct Means<'a> {
    pub target: &'a mut dyn Model,
    pub memory: &'a mut Memory,
}

/// The memory that a step's requests leave for a drafter.
pub struct Room {
    pub bytes: usize,
    /// The target's pages that they take.
    pub pages: usize,
    pub requests: usize,
}

/// Facts about a drafter.
pub struct Profile {
    /// Over the target's, the time of a one-row step and of a row in a long one, going by their sizes.
    pub size: [f64; 2],
    /// The rows of its head, and the share of a step that they take, if they can be left out by token id.
    pub prunable_head: Option<(usize, f64)>,
    /// The memory that it takes beside each page of the target's.
    pub page_bytes: usize,
    /// And for each request, whatever its length.
    pub state_bytes: usize,
    /// The most guesses that one step prepares.
    pub foresight: usize,
}

/// What an answer takes.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// 0 if it has been prepared.
    pub rows: usize,
    /// Further rows, which later rounds will not have to run again.
    pub backlog: usize,
}

/// One step of a drafter.
#[derive(Default)]
pub struct Outcome {
    pub rows: usize,
    /// For some of the drafts, by their index: a token, and how sure the drafter is.
    pub predictions: Vec<(usize, Token, f64)>,
}

pub trait Guesser: Send {
    /// The model that it is, if it has sequences of its own.
    fn model(&mut self) -> Option<&mut dyn Model> {
        None
    }

    /// For the next token of `draft`, preparing so many guesses from there on. `None` if it cannot say.
    fn work(&self, draft: &Draft<'_>, ahead: usize) -> Option<Work>;

    /// Takes one step for all of `drafts`, with logits for only some `groups` of tokens if given.
    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        ahead: usize,
        groups: Option<&[usize]>,
        means: &mut Means<'_>,
    ) -> Result<Outcome>;
}
