//! A model on a thread of its own, serving requests in the order they come.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use shohin_formats::Metadata;

use crate::generation::Generator;
use crate::{Error, Event, Language, Model, ModelInfo, Request, Result, Sampling, Token};

/// A running model. Dropping it waits for the requests whose tickets are still held.
pub struct Engine {
    info: ModelInfo,
    language: Arc<Language>,
    /// What [`request`](Self::request) starts from, with no prompt.
    defaults: Request,
    /// Taken on drop, to close the queue before joining the thread.
    worker: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

struct Job {
    request: Request,
    cancelled: Arc<AtomicBool>,
    listener: Box<dyn FnMut(Event) + Send>,
}

/// A request under way. Dropping it cancels the request.
#[derive(Debug)]
pub struct Ticket(Arc<AtomicBool>);

impl Ticket {
    /// Ends the request after the current step, with [`Finish::Cancelled`](crate::Finish::Cancelled).
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Engine {
    /// Starts the thread. Requests default to the sampling that `metadata` recommends.
    pub fn start(model: Box<dyn Model>, language: Language, metadata: &Metadata) -> Result<Self> {
        let defaults = Request {
            prompt: Vec::new(),
            max_tokens: None,
            sampling: Sampling::recommended_by(metadata)?,
            stop: Vec::new(),
            ignore_end: false,
            log_probabilities: None,
            reuse_prefix: true,
        };
        let (info, language) = (model.info().clone(), Arc::new(language));
        let (queue, jobs) = mpsc::channel();
        let shared_language = language.clone();
        let serve = move || serve(Generator::new(model), &shared_language, jobs);
        let thread = thread::Builder::new()
            .name("shohin-engine".to_owned())
            .spawn(serve)
            .map_err(|_| Error::Stopped)?;
        Ok(Self { info, language, defaults, worker: Some((queue, thread)) })
    }

    /// Facts about the model.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The model's tokenizer and chat template.
    pub fn language(&self) -> &Language {
        &self.language
    }

    /// Changes the settings that requests start from.
    pub fn set_defaults(&mut self, change: impl FnOnce(&mut Request)) -> Result<()> {
        change(&mut self.defaults);
        self.defaults.sampling.check(self.info.config.vocabulary)
    }

    /// A request with the default settings.
    pub fn request(&self, prompt: Vec<Token>) -> Request {
        Request { prompt, ..self.defaults.clone() }
    }

    /// Checks a request and queues it. `listener` is called on the engine's thread, so it must not block.
    pub fn submit(&self, request: Request, listener: impl FnMut(Event) + Send + 'static) -> Result<Ticket> {
        if request.prompt.is_empty() {
            return Err(Error::InvalidRequest("the prompt is empty".to_owned()));
        }
        self.info.check_tokens(&request.prompt, request.prompt.len())?;
        request.sampling.check(self.info.config.vocabulary)?;
        let cancelled = Arc::new(AtomicBool::new(false));
        let job = Job { request, cancelled: cancelled.clone(), listener: Box::new(listener) };
        self.worker.as_ref().and_then(|(queue, _)| queue.send(job).ok()).ok_or(Error::Stopped)?;
        Ok(Ticket(cancelled))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.worker.take() {
            drop(queue);
            // If it panicked, that has been reported, and requests have failed with `Stopped`.
            let _ = thread.join();
        }
    }
}

fn serve(mut generator: Generator, language: &Language, jobs: mpsc::Receiver<Job>) {
    for Job { request, cancelled, mut listener } in jobs {
        let outcome =
            generator.generate(request, language, &cancelled, |token| listener(Event::Token(token)));
        listener(outcome.map_or_else(Event::Failed, Event::Done));
    }
}
