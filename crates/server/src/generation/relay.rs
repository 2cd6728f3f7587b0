//! Passing events from the engine's thread to the server's, and paying for the memory that they take.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shohin_catalog::ModelLease;
use shohin_engine::{Error, Event, Input, LogProbabilities, Token};
use tokio::sync::mpsc::UnboundedSender;

use super::Job;
use crate::connections::{Connection, Lease};
use crate::error::Result;
use crate::monitor::Watch;

/// What is kept of a token, with its events while they wait to be read.
const TOKEN_BYTES: usize = 256;
/// About what a token and its probability take as JSON.
const PROBABILITY_TEXT_BYTES: usize = 100;

/// An event and the index of its choice, or why there will be no more.
pub type Message = Result<(usize, Event)>;

/// The memory of all the answers to one request.
pub struct AnswerMemory {
    kept: Lease,
    /// Reserved token by token for the JSON of an answer that is not streamed, so that one that is too large fails early.
    text: Option<Lease>,
}

impl AnswerMemory {
    pub fn new(connection: &Arc<Connection>, is_streamed: bool) -> Self {
        Self {
            kept: connection.lease("its answer"),
            text: (!is_streamed).then(|| connection.lease("its answer")),
        }
    }

    /// Refuses a job whose answers are sure to be too large, in a context of `window` tokens.
    pub fn check_possible(&self, job: &Job, window: usize) -> Result<()> {
        // Without log-probabilities an answer grows slowly, and its client may stop it long before it is large.
        let Some(alternatives) = job.generation.log_probabilities else { return Ok(()) };
        let (kept, text) = token_bytes(Some(alternatives));
        let each = kept + if self.text.is_some() { text } else { 0 };
        let certain_tokens = |Input { tokens: prompt, .. }: &Input| {
            let scored = if job.scores_prompts { prompt.len() } else { 0 };
            scored + job.generation.certain_tokens().min(window.saturating_sub(prompt.len()))
        };
        let tokens: usize = job.prompts.iter().map(certain_tokens).sum();
        self.kept.check_possible(tokens.saturating_mul(each * job.choices))
    }

    /// Frees the memory that was held for the text, so that the text itself can take it.
    pub fn release_text(&mut self) {
        self.text = None;
    }

    fn add_token(&mut self, probabilities: Option<&LogProbabilities>) -> Result<()> {
        let (kept, text) = token_bytes(probabilities.map(|probabilities| probabilities.top.len()));
        self.kept.grow(kept)?;
        self.text.as_mut().map_or(Ok(()), |lease| lease.grow(text))
    }
}

/// The bytes that are kept for one token with this many alternatives, and the bytes of their JSON.
fn token_bytes(alternatives: Option<usize>) -> (usize, usize) {
    let entries = alternatives.map_or(0, |count| count + 1);
    (TOKEN_BYTES + entries * size_of::<(Token, f32)>(), entries * PROBABILITY_TEXT_BYTES)
}

pub fn lock(account: &Mutex<AnswerMemory>) -> MutexGuard<'_, AnswerMemory> {
    account.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Receives the events of one choice, on the engine's thread.
pub struct Relay {
    pub index: usize,
    /// Given up at the last event, so that a client that is slow to read keeps no model loaded.
    pub model_lease: Option<ModelLease>,
    /// `None` after the last event, and after one that there was no room for.
    pub sender: Option<UnboundedSender<Message>>,
    pub account: Arc<Mutex<AnswerMemory>>,
    pub watch: Watch,
}

impl Relay {
    pub fn pass(&mut self, event: Event) {
        self.watch.note(&event);
        let is_last = matches!(event, Event::Done(_) | Event::Failed(_));
        self.model_lease.take_if(|_| is_last);
        let Some(sender) = self.sender.take() else { return };
        let paid = match &event {
            Event::Token(token) => lock(&self.account).add_token(token.log_probabilities.as_ref()),
            Event::PromptScores(scores) => lock(&self.account).add_token(Some(scores)),
            _ => Ok(()),
        };
        let goes_on = paid.is_ok() && !is_last;
        // Nobody listens to a cancelled request.
        let _ = sender.send(paid.map(|()| (self.index, event)));
        self.sender = goes_on.then_some(sender);
    }
}

impl Drop for Relay {
    /// An engine that panics may drop a request with no last event.
    fn drop(&mut self) {
        if let Some(sender) = &self.sender {
            let _ = sender.send(Ok((self.index, Event::Failed(Error::Stopped))));
        }
    }
}
