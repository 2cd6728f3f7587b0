//! An answer on its way from the engine to a client. If the client goes away it is dropped, and that
//! cancels the request.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use shohin_engine::{Engine, Error, Event, GeneratedToken, Request, Summary, Ticket};
use tokio::sync::mpsc;

use crate::error::{ApiError, Result};
use crate::{App, off_thread};

/// How one route words an answer.
pub trait Wording: Send + 'static {
    /// What ends a stream, after the last JSON event.
    const TERMINATOR: Option<&str>;

    fn whole(&self, tokens: &[GeneratedToken], summary: &Summary) -> Value;
    fn opening(&self) -> Option<Value>;
    fn piece(&self, token: GeneratedToken) -> Option<Value>;
    fn closing(&self, summary: &Summary) -> Vec<Value>;
}

pub struct Answer {
    events: mpsc::UnboundedReceiver<Event>,
    _ticket: Ticket,
}

impl Answer {
    pub async fn start(
        app: App,
        prepare: impl FnOnce(&Engine) -> Result<Request> + Send + 'static,
    ) -> Result<Self> {
        let submit = move || {
            let (sender, events) = mpsc::unbounded_channel();
            let ticket = app.engine.submit(prepare(&app.engine)?, move |event| {
                if let Event::Done(summary) = &event {
                    log::info!("{summary}");
                }
                // Nobody listens to a cancelled request.
                let _ = sender.send(event);
            })?;
            Ok(Self { events, _ticket: ticket })
        };
        off_thread(submit).await
    }

    pub async fn respond(self, wording: impl Wording, streamed: bool) -> Result<Response> {
        if streamed { Ok(self.stream(wording)) } else { self.collect(wording).await }
    }

    async fn next(&mut self) -> Event {
        self.events.recv().await.unwrap_or(Event::Failed(Error::Stopped))
    }

    async fn collect(mut self, wording: impl Wording) -> Result<Response> {
        let mut tokens = Vec::new();
        loop {
            match self.next().await {
                Event::Token(token) => tokens.push(token),
                Event::Done(summary) => return Ok(Json(wording.whole(&tokens, &summary)).into_response()),
                Event::Failed(error) => return Err(error.into()),
            }
        }
    }

    fn stream<W: Wording>(self, wording: W) -> Response {
        let opening = stream::iter(wording.opening());
        let rest = stream::unfold(Some((self, wording)), async |state| {
            let (mut answer, wording) = state?;
            Some(match answer.next().await {
                Event::Token(token) => (Vec::from_iter(wording.piece(token)), Some((answer, wording))),
                Event::Done(summary) => (wording.closing(&summary), None),
                Event::Failed(error) => (vec![*ApiError::from(error).body], None),
            })
        });
        let data = opening.chain(rest.flat_map(stream::iter)).map(|json| json.to_string());
        let data = data.chain(stream::iter(W::TERMINATOR.map(str::to_owned)));
        let events = data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        // Comments keep the connection open through a long prompt.
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }
}
