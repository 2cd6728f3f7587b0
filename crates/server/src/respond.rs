//! From a request to its answer, whole or as server-sent events.

use std::convert::Infallible;

use axum::body::{Body as Stream, Bytes};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use shohin_chat::Update;
use tokio::time::{Instant, timeout_at};

use crate::api::shared::CommonFields;
use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::generation::{Choice, Job, RunningJob};
use crate::json;
use crate::output::{Output, json_response};
use crate::parse::parse;
use crate::state::{Caller, Context, off_thread};

/// The fields of a body that are of no more use once it has a prompt.
const PROMPT_FIELDS: [&str; 4] = ["prompt", "messages", "input", "system"];
/// The events of a request that holds more memory than this may be large, so they are encoded on a worker thread.
const HEAVY_BYTES: usize = 1 << 20;
/// `x-accel-buffering` stops nginx from holding events back.
const STREAM_HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];

/// The body of a route that generates, apart from the [`CommonFields`].
pub trait Endpoint: DeserializeOwned + 'static {
    type Encoder: ResponseEncoder;
    /// The field to blame for a prompt that is too long.
    const PROMPT_FIELD: &str = "prompt";

    fn parse(body: Value) -> Result<Self> {
        parse(body)
    }

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Self::Encoder)>;

    /// Writes the events that tell a streaming client that its prompt is too long, if the API has such. Otherwise that is a 400.
    fn stream_overflow(_context: &Context, _error: &ApiError, _out: &mut Output) {}
}

/// Writes a job's answers in one API's shapes.
pub trait ResponseEncoder: Send + 'static {
    /// Whether a stream's last event is `[DONE]`.
    const ENDS_WITH_DONE: bool = false;

    /// The response to a request that is not streamed.
    fn whole<'a>(&'a self, choices: &'a [Choice]) -> impl Serialize;

    /// What a stream starts with, before anything has run.
    fn opening(&mut self, _choices: &[Choice], _out: &mut Output) {}

    fn update(&mut self, choice: &Choice, update: &Update, out: &mut Output);

    /// What a stream ends with, once every choice is done.
    fn closing(&mut self, _choices: &[Choice], _out: &mut Output) {}

    /// Called when the answers are done, before their last event is sent, or when their client has left.
    fn on_finished(&self, _choices: &[Choice]) {}

    fn failure(&mut self, error: &ApiError, out: &mut Output) {
        out.event(&error.body());
    }

    /// Writes a keep-alive. An API whose clients ignore comments writes an event instead.
    fn ping(&mut self, out: &mut Output) {
        out.text(": keep-alive\n\n");
    }
}

/// The handler of every route that generates.
pub async fn answer<E: Endpoint>(body: Body) -> Result<Response> {
    let start = |caller: Caller, body: Value| {
        let kept_bytes = json::bytes_apart_from(&body, &PROMPT_FIELDS);
        let common = CommonFields::parse(&body)?;
        let is_streamed = common.stream;
        let request = E::parse(body)?;
        let context = caller.with_model()?;
        let started = request
            .translate(&context, common)
            .and_then(|(job, encoder)| Ok((RunningJob::start(context.clone(), job, kept_bytes)?, encoder)));
        Ok(started.map_err(|error| refusal::<E>(&context, error, is_streamed)))
    };
    let (mut job, encoder) = match body.read(start).await? {
        Ok(started) => started,
        Err(refusal) => return Ok(*refusal),
    };
    if job.is_streamed {
        return Ok(Streamer { job, encoder, has_opened: false }.into_response());
    }
    while job.next().await?.is_some() {}
    off_thread(move || {
        encoder.on_finished(&job.choices);
        json_response(job.context.connection(), &encoder.whole(&job.choices))
    })
    .await
}

fn refusal<E: Endpoint>(context: &Context, error: ApiError, is_streamed: bool) -> Box<Response> {
    let error = error.blaming_overflow_on(E::PROMPT_FIELD);
    let mut events = Output::new(context.connection());
    if is_streamed && error.is_overflow() {
        E::stream_overflow(context, &error, &mut events);
    }
    Box::new(match events.finish() {
        Ok(events) if !events.is_empty() => (STREAM_HEADERS, events).into_response(),
        _ => error.into_response(),
    })
}

struct Streamer<W: ResponseEncoder> {
    job: RunningJob,
    encoder: W,
    has_opened: bool,
}

/// What a stream has to send next.
enum StreamItem {
    Opening,
    /// An update, and the index of its choice.
    Update(usize, Update),
    Silence,
    Closing,
    Failure(ApiError),
}

impl<W: ResponseEncoder> Streamer<W> {
    /// The next text to send, and the streamer again unless that text is the last.
    async fn next(mut self) -> (Bytes, Option<Self>) {
        let deadline = Instant::now() + self.job.context.config().ping_interval;
        loop {
            let item = self.next_item(deadline).await;
            let (text, rest) = if self.job.context.connection().held_bytes() > HEAVY_BYTES
                && !matches!(item, StreamItem::Failure(_))
            {
                off_thread(move || Ok(self.encode(item))).await.unwrap_or_default()
            } else {
                self.encode(item)
            };
            match rest {
                Some(streamer) if text.is_empty() => self = streamer,
                rest => return (text, rest),
            }
        }
    }

    async fn next_item(&mut self, deadline: Instant) -> StreamItem {
        if !std::mem::replace(&mut self.has_opened, true) {
            return StreamItem::Opening;
        }
        match timeout_at(deadline, self.job.next()).await {
            Ok(Ok(Some((index, update)))) => StreamItem::Update(index, update),
            Ok(Ok(None)) => StreamItem::Closing,
            Ok(Err(error)) => StreamItem::Failure(error),
            Err(_) => StreamItem::Silence,
        }
    }

    /// The text for `item`, which may be empty, and the streamer again unless that text is the last.
    fn encode(mut self, item: StreamItem) -> (Bytes, Option<Self>) {
        let mut out = Output::new(self.job.context.connection());
        let is_failure = matches!(item, StreamItem::Failure(_));
        let is_last = is_failure || matches!(item, StreamItem::Closing);
        match item {
            StreamItem::Opening => self.encoder.opening(&self.job.choices, &mut out),
            StreamItem::Update(index, update) => {
                self.encoder.update(&self.job.choices[index], &update, &mut out)
            }
            StreamItem::Silence => self.encoder.ping(&mut out),
            StreamItem::Closing => self.encoder.closing(&self.job.choices, &mut out),
            StreamItem::Failure(error) => self.encoder.failure(&error, &mut out),
        }
        if is_last && W::ENDS_WITH_DONE {
            out.text("data: [DONE]\n\n");
        }
        match out.finish() {
            Err(refusal) if !is_failure => self.encode(StreamItem::Failure(refusal)),
            text => (text.unwrap_or_default(), (!is_last).then_some(self)),
        }
    }
}

impl<W: ResponseEncoder> Drop for Streamer<W> {
    fn drop(&mut self) {
        self.encoder.on_finished(&self.job.choices);
    }
}

impl<W: ResponseEncoder> IntoResponse for Streamer<W> {
    fn into_response(self) -> Response {
        let next = async |streamer: Option<Self>| {
            let (text, rest) = streamer?.next().await;
            Some((Ok::<_, Infallible>(text), rest))
        };
        (STREAM_HEADERS, Stream::from_stream(stream::unfold(Some(self), next))).into_response()
    }
}
