//! From a request to its answer, whole or as a stream.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use shohin_chat::Update;
use tokio::time::{Instant, timeout_at};

use crate::api::shared::CommonFields;
use crate::body::{Body, Parsed};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::generation::{Choice, Job, RunningJob};
use crate::json;
use crate::output::{Output, json_response};
use crate::parse::parse;
use crate::state::off_thread;

/// The fields of a body that are of no more use once it has a prompt.
const PROMPT_FIELDS: [&str; 4] = ["prompt", "messages", "input", "system"];
/// The events of a request that holds more memory than this may be large, so they are encoded on a worker thread.
const HEAVY_BYTES: usize = 1 << 20;
pub const EVENT_STREAM: &str = "text/event-stream";

/// The body of a route that generates, apart from the [`CommonFields`].
pub trait Endpoint: DeserializeOwned + Send + 'static {
    type Encoder: ResponseEncoder;
    /// The field to blame for a prompt that is too long.
    const PROMPT_FIELD: &str = "prompt";

    fn parse(body: Value) -> Result<Self> {
        parse(body)
    }

    fn common_fields(body: &Value) -> Result<CommonFields> {
        CommonFields::parse(body)
    }

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Self::Encoder)>;

    /// Writes the events that tell a streaming client that its prompt is too long, if the API has such. Otherwise that is a 400.
    fn stream_overflow(_context: &Context, _error: &ApiError, _out: &mut Output) {}
}

/// Writes a job's answers in one API's shapes.
pub trait ResponseEncoder: Send + 'static {
    /// The content type of a stream.
    const STREAM_TYPE: &str = EVENT_STREAM;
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

/// Reads a body as a route's own fields and the common ones.
pub fn parse_endpoint<E: Endpoint>(body: Value) -> Result<(E, CommonFields)> {
    let common = E::common_fields(&body)?;
    Ok((E::parse(body)?, common))
}

/// A request that generates, before its model has been found.
pub struct Question<E> {
    pub endpoint: E,
    common: CommonFields,
    /// The memory of the fields that stay until it is answered.
    kept_bytes: usize,
}

pub async fn read_question<E: Endpoint>(body: Body) -> Result<Parsed<Question<E>>> {
    body.parse(|_, body| {
        let kept_bytes = json::bytes_apart_from(&body, &PROMPT_FIELDS);
        parse_endpoint(body).map(|(endpoint, common)| Question { endpoint, common, kept_bytes })
    })
    .await
}

/// The handler of every route that generates.
pub async fn answer<E: Endpoint>(body: Body) -> Result<Response> {
    answer_question(read_question::<E>(body).await?, None).await
}

/// Its model then stays loaded for `keep_alive`.
pub async fn answer_question<E: Endpoint>(
    question: Parsed<Question<E>>,
    keep_alive: Option<Duration>,
) -> Result<Response> {
    let start = |context: Context, lease, Question::<E> { endpoint, common, kept_bytes }| {
        let is_streamed = common.stream;
        let started = endpoint.translate(&context, common).and_then(|(job, encoder)| {
            Ok((RunningJob::start(context.clone(), lease, job, kept_bytes)?, encoder))
        });
        Ok(started.map_err(|error| refusal::<E>(&context, error, is_streamed)))
    };
    let (mut job, encoder) = match question.run(keep_alive, start).await? {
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
        Ok(events) if !events.is_empty() => (stream_headers(EVENT_STREAM), events).into_response(),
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
        let next = async |streamer: Option<Self>| Some(streamer?.next().await);
        stream_response(W::STREAM_TYPE, stream::unfold(Some(self), next))
    }
}

/// A response that sends each of `pieces` as it comes.
pub fn stream_response(
    content_type: &'static str,
    pieces: impl Stream<Item = Bytes> + Send + 'static,
) -> Response {
    (stream_headers(content_type), axum::body::Body::from_stream(pieces.map(Ok::<_, Infallible>)))
        .into_response()
}

/// `x-accel-buffering` stops nginx from holding events back.
fn stream_headers(content_type: &'static str) -> [(&'static str, &'static str); 3] {
    [("content-type", content_type), ("cache-control", "no-cache"), ("x-accel-buffering", "no")]
}
