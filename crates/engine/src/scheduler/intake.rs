//! Checking requests, and queueing them for the scheduler.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, mpsc};

use super::Capacity;
use crate::{Error, Event, Language, ModelInfo, Request, Result};

/// The way in to a [`Scheduler`](super::Scheduler), from any thread.
pub struct Intake {
    pub(crate) info: ModelInfo,
    language: Arc<Language>,
    pub(crate) capacity: Capacity,
    pub(crate) steps: Arc<AtomicU64>,
    jobs: mpsc::Sender<Job>,
    places_taken: Arc<AtomicUsize>,
}

/// A request that has been checked.
pub struct Job {
    pub request: Request,
    pub cancelled: Arc<AtomicBool>,
    pub listener: Box<dyn FnMut(Event) + Send>,
    pub place: Place,
}

/// A place among the running and waiting requests, given up on drop.
pub struct Place(Arc<AtomicUsize>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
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

impl Intake {
    pub(super) fn new(
        info: ModelInfo,
        language: Arc<Language>,
        capacity: Capacity,
        jobs: mpsc::Sender<Job>,
    ) -> Self {
        Self { info, language, capacity, steps: Arc::default(), jobs, places_taken: Arc::default() }
    }

    /// The model's tokenizer and chat template.
    pub fn language(&self) -> &Language {
        &self.language
    }

    /// Checks a request and queues it. `listener` is called between steps, so it must not block.
    pub fn submit(&self, request: Request, listener: impl FnMut(Event) + Send + 'static) -> Result<Ticket> {
        if request.prompt.is_empty() {
            return Err(Error::InvalidRequest("the prompt is empty".to_owned()));
        }
        self.info.check_tokens(&request.prompt, request.prompt.len())?;
        self.check_settings(&request)?;
        self.check_memory(&request)?;
        let cancelled = Arc::new(AtomicBool::new(false));
        let job = Job {
            request,
            cancelled: cancelled.clone(),
            listener: Box::new(listener),
            place: self.take_place()?,
        };
        self.jobs.send(job).map_err(|_| Error::Stopped)?;
        Ok(Ticket(cancelled))
    }

    pub(crate) fn check_settings(&self, request: &Request) -> Result<()> {
        request.sampling.check(self.info.config.vocabulary)?;
        request.drafts.check()
    }

    /// Clients ask for far more tokens than they get, so the answer counts only if it cannot end early.
    fn check_memory(&self, request: &Request) -> Result<()> {
        let certain = request.max_tokens.filter(|_| request.ignore_end && request.stop.is_empty());
        // The last token of an answer is never run.
        let answer = certain.map_or(0, |tokens| tokens.saturating_sub(1));
        let tokens = request.prompt.len().saturating_add(answer).min(self.info.context);
        let needed = self.info.bytes_for(tokens);
        let limit = self.capacity.kv_bytes;
        if needed > limit { Err(Error::MemoryExceeded { tokens, needed, limit }) } else { Ok(()) }
    }

    fn take_place(&self) -> Result<Place> {
        let places = self.capacity.parallel.saturating_add(self.capacity.queue);
        let take = |taken: usize| (taken < places).then_some(taken + 1);
        self.places_taken.fetch_update(Relaxed, Relaxed, take).map_err(Error::Busy)?;
        Ok(Place(self.places_taken.clone()))
    }
}
