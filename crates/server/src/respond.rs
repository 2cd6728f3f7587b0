//! From a request to its answer, whole or as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body as Stream;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::generation::{Choice, Generation, Job, Update};
use crate::state::{Served, off_thread};

/// How an API frames its events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    Bare,
    /// With `[DONE]` after the last.
    Terminated,
    /// Each is named after its `type`.
    Named,
}

/// How one route words its answers.
pub trait Wording: Send + 'static {
    const FRAMING: Framing;

    fn whole(&mut self, choices: &[Choice]) -> Value;
    /// What a stream starts with, before anything has run.
    fn opening(&mut self, choices: &[Choice]) -> Vec<Value>;
    fn update(&mut self, choice: &Choice, update: Update) -> Vec<Value>;
    fn closing(&mut self, choices: &[Choice]) -> Vec<Value>;

    fn failure(&mut self, error: &ApiError) -> Value {
        error.body()
    }

    /// For clients that count only events as signs of life. Others get a comment.
    fn ping(&mut self) -> Option<Value> {
        None
    }
}

pub async fn answer<W: Wording>(
    served: Served,
    body: Body,
    prepare: fn(&Served, &Field<'_>) -> Result<(Job, W)>,
) -> Result<Response> {
    let ping_interval = served.settings.ping_interval;
    let start = move |body: &Field<'_>| {
        let (streamed, (job, wording)) = (body.get("stream").flag()?, prepare(&served, body)?);
        Ok((streamed, Generation::start(&served, job)?, wording))
    };
    let (streamed, mut generation, mut wording) = body.read(start).await?;
    if streamed {
        return Ok(Streamer { generation, wording, ping_interval }.into_response());
    }
    while generation.next().await?.is_some() {}
    let json = off_thread(move || Ok(wording.whole(&generation.choices).to_string())).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

struct Streamer<W> {
    generation: Generation,
    wording: W,
    ping_interval: Duration,
}

impl<W: Wording> Streamer<W> {
    fn frame(events: Vec<Value>) -> String {
        let frame = |event: Value| match event["type"].as_str().filter(|_| W::FRAMING == Framing::Named) {
            Some(name) => format!("event: {name}\ndata: {event}\n\n"),
            None => format!("data: {event}\n\n"),
        };
        events.into_iter().map(frame).collect()
    }

    /// The next text to send, and itself unless that is the last.
    async fn next(mut self) -> (String, Option<Self>) {
        let deadline = Instant::now() + self.ping_interval;
        let last = loop {
            let text = match timeout_at(deadline, self.generation.next()).await {
                Ok(Ok(Some((index, update)))) => {
                    Self::frame(self.wording.update(&self.generation.choices[index], update))
                }
                Ok(Ok(None)) => break self.wording.closing(&self.generation.choices),
                Ok(Err(error)) => break vec![self.wording.failure(&error)],
                Err(_) => {
                    self.wording.ping().map_or(": keep-alive\n\n".to_owned(), |ping| Self::frame(vec![ping]))
                }
            };
            if !text.is_empty() {
                return (text, Some(self));
            }
        };
        (Self::frame(last) + if W::FRAMING == Framing::Terminated { "data: [DONE]\n\n" } else { "" }, None)
    }
}

impl<W: Wording> IntoResponse for Streamer<W> {
    fn into_response(mut self) -> Response {
        let opening = stream::iter([Self::frame(self.wording.opening(&self.generation.choices))]);
        let rest = stream::unfold(Some(self), async |streamer| Some(streamer?.next().await));
        // The last header stops nginx from holding events back.
        let headers = [
            ("content-type", "text/event-stream"),
            ("cache-control", "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        (headers, Stream::from_stream(opening.chain(rest).map(Ok::<_, Infallible>))).into_response()
    }
}
