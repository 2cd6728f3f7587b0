//! Embeddings of many texts, which run together.

use std::iter::Enumerate;
use std::sync::{Arc, mpsc};
use std::vec;

use shohin_engine::{Error, Pooler, Pooling, QueueSlot, Request, Result, Ticket, Token};

use crate::LoadedModel;

/// The vectors of one text: one, unless there is no pooling.
pub type Vectors = Vec<Vec<f32>>;
/// A text's number in its batch, and its result.
pub type EmbeddedText = (usize, Result<Vectors>);

/// Texts on their way through the engine, a few steps' worth at a time. Dropping it cancels them.
pub struct EmbeddingBatch<'a> {
    model: &'a LoadedModel,
    pooling: Pooling,
    backlog: Enumerate<vec::IntoIter<Request>>,
    slot: QueueSlot,
    report: Arc<dyn Fn(EmbeddedText) + Send + Sync>,
    tickets: Vec<Ticket>,
    unfinished: usize,
    /// The vectors of each text, once it is [done](Self::is_done).
    pub results: Vec<Vectors>,
}

impl<'a> EmbeddingBatch<'a> {
    /// `report` is called on the engine's thread, and must pass each result on to [`take`](Self::take).
    pub fn start(
        model: &'a LoadedModel,
        requests: Vec<Request>,
        report: impl Fn(EmbeddedText) + Send + Sync + 'static,
    ) -> Result<Self> {
        let engine = model.engine();
        let pooling = model.pooling()?;
        requests.iter().try_for_each(|request| engine.check(request))?;
        let mut batch = Self {
            model,
            pooling,
            slot: engine.reserve_slot(requests.first().map_or(0, |request| request.scope.owner()))?,
            report: Arc::new(report),
            tickets: Vec::new(),
            unfinished: requests.len(),
            results: vec![Vec::new(); requests.len()],
            backlog: requests.into_iter().enumerate(),
        };
        // With some texts waiting beyond those that can run, every step is full.
        (0..4 * engine.capacity().parallel).try_for_each(|_| batch.submit_next())?;
        Ok(batch)
    }

    /// Keeps a result, and starts on another text.
    pub fn take(&mut self, (index, vectors): EmbeddedText) -> Result<()> {
        self.results[index] = vectors?;
        self.unfinished -= 1;
        self.submit_next()
    }

    /// Whether every text has its result.
    pub fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    fn submit_next(&mut self) -> Result<()> {
        let Some((index, request)) = self.backlog.next() else { return Ok(()) };
        let (report, mut pooler) = (self.report.clone(), Pooler::new(self.pooling));
        let listener =
            move |event| pooler.push(event).into_iter().for_each(|vectors| report((index, vectors)));
        let ticket = self.model.engine().submit_in(self.slot.clone(), request, listener);
        self.tickets.push(ticket.map_err(|error| self.model.engines.explain(error))?);
        Ok(())
    }
}

impl LoadedModel {
    /// How it makes embeddings, or the error for a model that makes none.
    pub fn pooling(&self) -> Result<Pooling> {
        let fault = "this is not an embedding model, since its file states no pooling";
        self.engine().info().config.pooling.ok_or_else(|| Error::InvalidRequest(fault.to_owned()))
    }

    /// The vectors of each text, for a caller that waits for them on its own thread.
    pub fn embed(&self, texts: Vec<Vec<Token>>) -> Result<Vec<Vectors>> {
        let (sender, finished) = mpsc::channel();
        let requests = texts.into_iter().map(Request::embedding).collect();
        let mut batch = EmbeddingBatch::start(self, requests, move |text| _ = sender.send(text))?;
        while !batch.is_done() {
            batch.take(finished.recv().map_err(|_| Error::Stopped)?)?;
        }
        Ok(batch.results)
    }
}
