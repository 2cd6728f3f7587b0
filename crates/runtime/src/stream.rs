//! Waiting for an answer without an async runtime.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use shohin_chat::{Answer, Block, Change, Result};
use shohin_engine::{Engine, Error, Event, Request, Ticket};

/// An answer as it is written. Dropping it cancels the request.
pub struct AnswerStream {
    /// The answer so far.
    pub answer: Answer,
    /// `None` once the last event has been taken.
    events: Option<Receiver<Event>>,
    ticket: Ticket,
}

impl AnswerStream {
    pub(crate) fn start(engine: &Engine, request: Request, answer: Answer) -> shohin_engine::Result<Self> {
        let (sender, events) = mpsc::channel();
        // Sending fails only after the stream was dropped.
        let ticket = engine.submit(request, move |event| _ = sender.send(event))?;
        Ok(Self { answer, events: Some(events), ticket })
    }

    /// Ends the answer after the step under way. What was written still comes.
    pub fn cancel(&self) {
        self.ticket.cancel();
    }

    /// Waits up to `patience` for an event, and gives the new text and any complete calls, of which there may be none. `None` after the end.
    pub fn next_parts(&mut self, patience: Duration) -> Option<Result<Vec<Block>>> {
        let event = match self.events.as_ref()?.recv_timeout(patience) {
            Ok(event) => event,
            Err(RecvTimeoutError::Timeout) => return Some(Ok(Vec::new())),
            Err(RecvTimeoutError::Disconnected) => Event::Failed(Error::Stopped),
        };
        if matches!(event, Event::Done(_) | Event::Failed(_)) {
            self.events = None;
        }
        Some(self.answer.push(event).map(|update| {
            let changes = update.iter().flat_map(|update| update.changes());
            changes.filter_map(|change| self.new_part(change)).collect()
        }))
    }

    fn new_part(&self, change: &Change) -> Option<Block> {
        match change {
            Change::Delta(block, text) => match self.answer.blocks[*block] {
                Block::Reasoning(_) => Some(Block::Reasoning(text.clone())),
                Block::Content(_) => Some(Block::Content(text.clone())),
                Block::Call(_) => None,
            },
            &Change::End(block) => Some(&self.answer.blocks[block])
                .filter(|block| matches!(block, Block::Call(call) if call.is_complete))
                .cloned(),
            Change::Start(_) => None,
        }
    }
}
