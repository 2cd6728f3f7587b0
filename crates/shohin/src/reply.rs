//! An answer as it is written.

use std::marker::PhantomData;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::task::Poll;
use std::time::Duration;

use shohin_engine::{Engine, Event, Request, Summary, Ticket};

use crate::{Error, Result};

/// The pieces of an answer, each as soon as it is certain. Dropping it stops the answer.
///
/// ```
/// # let path = shohin_testkit::TinyModel::narrow().gguf().temporary();
/// # let mut options = shohin::Options::default();
/// # options.device = shohin::Device::Cpu;
/// # let model = shohin::Model::load(&path, &options)?;
/// let mut settings = model.settings();
/// settings.max_tokens = Some(8);
/// let mut reply = model.complete("Once upon a", &settings)?;
/// for piece in &mut reply {
///     print!("{}", piece?);
/// }
/// let summary = reply.summary().expect("the answer has ended");
/// assert!(summary.generated_tokens <= 8);
/// # Ok::<(), shohin::Error>(())
/// ```
pub struct Reply<'model> {
    /// `None` once the last event has been taken.
    events: Option<Receiver<Event>>,
    ticket: Ticket,
    summary: Option<Summary>,
    engine: PhantomData<&'model Engine>,
}

impl<'model> Reply<'model> {
    pub(crate) fn start(engine: &'model Engine, request: Request) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        // Sending fails only after the reply was dropped.
        let ticket = engine.submit(request, move |event| _ = sender.send(event)).map_err(Error::of_engine)?;
        Ok(Self { events: Some(events), ticket, summary: None, engine: PhantomData })
    }

    /// Why the answer ended and how fast it came, once the last piece has been taken.
    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    pub(crate) fn cancel(&self) {
        self.ticket.cancel();
    }

    /// As [`next`](Iterator::next), but gives up after `patience` or a token that adds no text.
    pub(crate) fn next_within(&mut self, patience: Duration) -> Poll<Option<Result<String>>> {
        let Some(events) = &self.events else { return Poll::Ready(None) };
        let failure = match events.recv_timeout(patience) {
            Ok(Event::Token(token)) if !token.text.is_empty() => return Poll::Ready(Some(Ok(token.text))),
            Ok(Event::Token(_) | Event::Progress(_) | Event::PromptScores(_) | Event::States(_))
            | Err(RecvTimeoutError::Timeout) => return Poll::Pending,
            Ok(Event::Done(summary)) => {
                self.summary = Some(summary);
                None
            }
            Ok(Event::Failed(error)) => Some(error),
            Err(RecvTimeoutError::Disconnected) => Some(shohin_engine::Error::Stopped),
        };
        self.events = None;
        Poll::Ready(failure.map(|error| Err(Error::of_engine(error))))
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        loop {
            if let Poll::Ready(item) = self.next_within(Duration::MAX) {
                return item;
            }
        }
    }
}
