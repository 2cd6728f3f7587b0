//! A scheduler on a thread of its own.

use std::sync::atomic::Ordering;
use std::thread;

use crate::worker::Worker;
use crate::{
    Capacity, Error, Event, Intake, Language, ModelInfo, Request, Result, Sampling, Scheduler, Ticket, Token,
};

/// A running model. Dropping it waits for the requests whose tickets are still held, and for a cache on disk
/// to be written.
pub struct Engine {
    // The fields drop in order: closing the intake is what lets the thread end.
    intake: Intake,
    worker: Worker,
    /// What [`request`](Self::request) starts from, with no prompt.
    defaults: Request,
    speculates: bool,
}

impl Engine {
    /// Starts the thread. Requests default to `sampling`.
    pub fn start((scheduler, intake): (Scheduler, Intake), sampling: Sampling) -> Result<Self> {
        let speculates = scheduler.speculates();
        let thread = thread::Builder::new().name("shohin-engine".to_owned()).spawn(move || scheduler.serve());
        let worker = Worker::new(thread.map_err(|_| Error::Stopped)?);
        Ok(Self { intake, worker, defaults: Request::new(Vec::new(), sampling), speculates })
    }

    /// Whether it can still answer.
    pub fn is_running(&self) -> bool {
        self.worker.is_running()
    }

    /// Facts about the model.
    pub fn info(&self) -> &ModelInfo {
        &self.intake.info
    }

    /// How much it takes on.
    pub fn capacity(&self) -> Capacity {
        self.intake.capacity
    }

    /// The most tokens that a request can have: the context, unless the memory holds fewer.
    pub fn window(&self) -> usize {
        self.info().context.min(self.info().tokens_in(self.capacity().kv_bytes))
    }

    /// Whether it has any drafter.
    pub fn speculates(&self) -> bool {
        self.speculates
    }

    /// The steps that the model has taken.
    pub fn steps(&self) -> u64 {
        self.intake.steps.load(Ordering::Relaxed)
    }

    /// The model's tokenizer and chat template.
    pub fn language(&self) -> &Language {
        self.intake.language()
    }

    /// Changes the settings that requests start from.
    pub fn set_defaults(&mut self, change: impl FnOnce(&mut Request)) -> Result<()> {
        change(&mut self.defaults);
        self.intake.check_settings(&self.defaults)
    }

    /// A request with the default settings.
    pub fn request(&self, prompt: Vec<Token>) -> Request {
        Request { prompt, ..self.defaults.clone() }
    }

    /// See [`Intake::submit`].
    pub fn submit(&self, request: Request, listener: impl FnMut(Event) + Send + 'static) -> Result<Ticket> {
        self.intake.submit(request, listener)
    }
}
