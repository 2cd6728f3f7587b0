//! Checking requests, and queueing them for the scheduler.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};

use super::Capacity;
use super::slots::{QueueSlot, QueueSlots};
use crate::{Clock, Error, Event, Generation, ModelInfo, Request, Result, Vocabulary};

/// Submits requests to a [`Scheduler`](super::Scheduler), from any thread.
pub struct SchedulerHandle {
    pub(super) info: ModelInfo,
    pub(super) vocabulary: Arc<Vocabulary>,
    pub(super) capacity: Capacity,
    pub(super) speculates: bool,
    pub(super) steps: Arc<AtomicU64>,
    pub(super) commands: Arc<mpsc::Sender<Command>>,
    pub(super) slots: QueueSlots,
    pub(super) clock: Clock,
}

/// A message to the scheduler's thread.
pub enum Command {
    Run(Box<Submission>),
    /// Take a step even if idle, because another engine wants memory.
    Wake,
    /// Cancel all requests, and stop serving.
    Stop,
}

/// A request that has been checked.
pub struct Submission {
    pub request: Request,
    pub cancelled: Arc<AtomicBool>,
    pub listener: Box<dyn FnMut(Event) + Send>,
    pub slot: QueueSlot,
}

/// A request under way. Dropping it cancels the request.
#[derive(Debug)]
pub struct Ticket(Arc<AtomicBool>);

impl Ticket {
    /// Ends the request after the current step, with [`Finish::Cancelled`](crate::Finish::Cancelled).
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl SchedulerHandle {
    /// Facts about the model.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The model's tokenizer and special tokens.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The scheduler's limits.
    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    /// The most tokens that a request can have: the context, unless the memory holds fewer.
    pub fn window(&self) -> usize {
        self.info.context.min(self.info.tokens_in(self.capacity.budget.limit()))
    }

    /// Whether there is any drafter.
    pub fn speculates(&self) -> bool {
        self.speculates
    }

    /// The steps that the model has taken.
    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// Checks a request and queues it. `listener` is called between steps, so it must not block.
    pub fn submit(&self, request: Request, listener: impl FnMut(Event) + Send + 'static) -> Result<Ticket> {
        self.submit_in(self.reserve_slot(request.scope.owner())?, request, listener)
    }

    /// Reserves one slot in the queue, for any number of choices that a client asked for together.
    pub fn reserve_slot(&self, owner: usize) -> Result<QueueSlot> {
        self.slots.take(owner)
    }

    /// As [`submit`](Self::submit), for one of the choices that share `slot`.
    pub fn submit_in(
        &self,
        slot: QueueSlot,
        request: Request,
        listener: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        self.check(&request)?;
        let cancelled = Arc::new(AtomicBool::new(false));
        let submission =
            Submission { request, cancelled: cancelled.clone(), listener: Box::new(listener), slot };
        self.info.heartbeat.set_busy(&self.clock);
        self.commands.send(Command::Run(submission.into())).map_err(|_| Error::Stopped)?;
        Ok(Ticket(cancelled))
    }

    /// Whether a request is valid, and could fit.
    pub fn check(&self, request: &Request) -> Result<()> {
        let tokens = &request.input.tokens;
        if tokens.is_empty() {
            return Err(Error::InvalidRequest("the prompt is empty".to_owned()));
        }
        self.info.check_tokens(tokens, tokens.len())?;
        let generation = request.output.generation.as_ref();
        if self.info.config.is_encoder() && !request.output.states {
            return Err(Error::OnlyEmbeddings);
        }
        generation.map_or(Ok(()), |generation| self.check_generation(generation))?;
        // The last token of an answer is never run.
        let answer = generation.map_or(0, Generation::certain_tokens).saturating_sub(1);
        let tokens = tokens.len().saturating_add(answer).min(self.info.context);
        let needed = self.info.bytes_for(tokens);
        let limit = self.capacity.budget.limit();
        if needed > limit { Err(Error::MemoryExceeded { tokens, needed, limit }) } else { Ok(()) }
    }

    /// Whether the settings of a generation are valid for this model.
    pub fn check_generation(&self, generation: &Generation) -> Result<()> {
        generation.sampling.check(self.info.config.vocabulary)?;
        generation.drafts.check()
    }

    pub(crate) fn stop(&self) {
        // This fails only if the scheduler has stopped already.
        let _ = self.commands.send(Command::Stop);
    }
}
