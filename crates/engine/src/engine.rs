//! A scheduler on a thread of its own.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;

use crate::worker::Worker;
use crate::{
    Capacity, Error, Event, Intake, Language, ModelInfo, Request, Result, Sampling, Scheduler, Ticket, Token,
};

/// Loads the model again on the CPU, if its device is lost. It says why if it cannot.
pub type Standby = Box<dyn FnOnce() -> Option<(Scheduler, Intake)> + Send>;

/// A running model. Dropping it waits for the requests whose tickets are still held, and for a cache on disk
/// to be written.
pub struct Engine {
    // The fields drop in order: closing the intakes is what lets the thread end.
    intakes: Arc<Intakes>,
    worker: Worker,
    /// What [`request`](Self::request) starts from, with no prompt.
    defaults: Request,
    speculates: bool,
}

struct Intakes {
    first: Intake,
    /// Why that one takes no more.
    loss: OnceLock<String>,
    successor: OnceLock<Intake>,
}

impl Engine {
    /// Starts the thread. Requests default to `sampling`.
    pub fn start(
        (scheduler, first): (Scheduler, Intake),
        sampling: Sampling,
        standby: Option<Standby>,
    ) -> Result<Self> {
        let speculates = scheduler.speculates();
        let intakes = Arc::new(Intakes { first, loss: OnceLock::new(), successor: OnceLock::new() });
        let weak = Arc::downgrade(&intakes);
        let thread = thread::Builder::new()
            .name("shohin-engine".to_owned())
            .spawn(move || serve(scheduler, &weak, standby));
        let worker = Worker::new(thread.map_err(|_| Error::Stopped)?);
        Ok(Self { intakes, worker, defaults: Request::new(Vec::new(), sampling), speculates })
    }

    fn intake(&self) -> &Intake {
        self.intakes.successor.get().unwrap_or(&self.intakes.first)
    }

    /// Whether it can still answer.
    pub fn is_running(&self) -> bool {
        self.worker.is_running()
    }

    /// Facts about the model.
    pub fn info(&self) -> &ModelInfo {
        &self.intake().info
    }

    /// How much it takes on.
    pub fn capacity(&self) -> Capacity {
        self.intake().capacity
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
        self.intake().steps.load(Ordering::Relaxed)
    }

    /// The model's tokenizer and chat template.
    pub fn language(&self) -> &Language {
        self.intake().language()
    }

    /// Changes the settings that requests start from.
    pub fn set_defaults(&mut self, change: impl FnOnce(&mut Request)) -> Result<()> {
        change(&mut self.defaults);
        self.intake().check_settings(&self.defaults)
    }

    /// A request with the default settings.
    pub fn request(&self, prompt: Vec<Token>) -> Request {
        Request { prompt, ..self.defaults.clone() }
    }

    /// See [`Intake::submit`].
    pub fn submit(&self, request: Request, listener: impl FnMut(Event) + Send + 'static) -> Result<Ticket> {
        self.intake().submit(request, listener).map_err(|error| match (error, self.intakes.loss.get()) {
            (Error::Stopped, Some(loss)) if self.is_running() => Error::Interrupted(format!(
                "{loss}; the model is being loaded on the CPU, so try again shortly"
            )),
            (Error::Stopped, Some(loss)) => Error::Interrupted(format!("{loss}; start again")),
            (error, _) => error,
        })
    }
}

fn serve(scheduler: Scheduler, intakes: &Weak<Intakes>, standby: Option<Standby>) {
    let Err(error) = scheduler.serve() else { return };
    match standby {
        Some(_) => log::warn!("{error}; later requests will run on the CPU, where a seed gives other text"),
        None => log::error!("{error}; start again, or use --device cpu"),
    }
    let is_wanted = intakes.upgrade().is_some_and(|intakes| intakes.loss.set(error.to_string()).is_ok());
    if let Some((scheduler, intake)) = standby.filter(|_| is_wanted).and_then(|load| load())
        && intakes.upgrade().is_some_and(|intakes| intakes.successor.set(intake).is_ok())
    {
        serve(scheduler, intakes, None);
    }
}
