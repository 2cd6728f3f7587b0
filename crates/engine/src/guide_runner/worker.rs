//! Runs a request's guide, on the engine's thread or on its own.

use std::sync::{Arc, Mutex, PoisonError};

use shohin_text::{Allowed, Guide, Interrupter, Result};

use crate::Token;

pub enum Command {
    /// Compute the constraint on the answer's first token.
    Begin,
    /// Accept this sampled token, and compute the constraint on the next.
    Advance(Token),
    /// Check this draft token, without accepting it.
    CheckDraft(Token),
}

pub enum Reply {
    /// The reply to [`Command::Begin`] and [`Command::Advance`].
    Next(Result<Constraint>),
    /// The draft token is allowed. Holds the token that must follow it, if there is no choice.
    Allowed(Option<Token>),
    /// The drafted token is not allowed.
    Rejected,
}

/// What the grammar allows for the answer's next token.
pub struct Constraint {
    /// `None` if anything may come.
    pub allowed: Option<Allowed>,
    /// The token, if there is no choice.
    pub forced: Option<Token>,
    /// Whether a stop string may end the answer there.
    pub may_stop: bool,
}

/// Interrupts a [`GuideWorker`]'s current computation from another thread.
#[derive(Clone, Default)]
pub struct CancelHandle(Arc<Mutex<CancelState>>);

#[derive(Default)]
struct CancelState {
    current: Interrupter,
    is_cancelled: bool,
}

impl CancelHandle {
    pub fn cancel(&self) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.is_cancelled = true;
        state.current.interrupt();
    }

    fn attach(&self, guide: &Guide) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.current = guide.interrupter();
        if state.is_cancelled {
            state.current.interrupt();
        }
    }
}

pub struct GuideWorker {
    guide: Guide,
    /// A copy of the guide that has gone ahead along the draft.
    draft_guide: Option<Guide>,
    pub cancel_handle: CancelHandle,
}

impl GuideWorker {
    pub fn new(guide: Guide) -> Self {
        Self { guide, draft_guide: None, cancel_handle: CancelHandle::default() }
    }

    pub fn execute(&mut self, command: Command) -> Reply {
        match command {
            Command::Begin => Reply::Next(self.constraint()),
            Command::Advance(token) => {
                self.draft_guide = None;
                Reply::Next(self.guide.advance(token).and_then(|()| self.constraint()))
            }
            Command::CheckDraft(token) => {
                let draft_guide = self.draft_guide.get_or_insert_with(|| self.guide.clone());
                if draft_guide.advance(token).is_err() {
                    return Reply::Rejected;
                }
                self.cancel_handle.attach(draft_guide);
                Reply::Allowed(draft_guide.forced())
            }
        }
    }

    fn constraint(&mut self) -> Result<Constraint> {
        self.cancel_handle.attach(&self.guide);
        let forced = self.guide.forced();
        Ok(Constraint { allowed: self.guide.allowed()?, forced, may_stop: self.guide.admits_stops() })
    }
}
