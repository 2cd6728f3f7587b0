//! Reading a request's body.

use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde_json::Value;
use shohin_catalog::ModelLease;
use tokio::time::timeout;

use crate::caller::{Caller, Context};
use crate::connections::Lease;
use crate::error::{ApiError, Result};
use crate::json;
use crate::state::{App, off_thread};

/// Room for the longest context, spelled in JSON escapes.
const MAX_BYTES: usize = 32 << 20;
/// Most clients see no answer until they have sent all, so a body is read this far only to be refused.
const DISCARDED_BYTES: usize = 8 * MAX_BYTES;
/// How long to wait for the next piece of a body that is refused anyway.
const DISCARDING_PATIENCE: Duration = Duration::from_secs(1);
/// A larger body can take a thread for seconds.
const SMALL_BYTES: usize = 256 << 10;
/// About how many times messages, tools and schemas are copied on their way to a prompt or a grammar.
const COPIES: usize = 4;
/// The fields that are tokenised or spelled straight from the body.
const UNCOPIED_FIELDS: [&str; 3] = ["prompt", "content", "tokens"];

/// A request's body. It is not parsed yet, since that too is work to keep off the server's thread.
pub struct Body {
    bytes: Vec<u8>,
    lease: Lease,
    caller: Caller,
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let (request, content) = request.into_parts();
        let headers = &request.headers;
        let declared =
            headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let awaits_permission = headers.contains_key(header::EXPECT);
        let caller = Caller::new(app, &request);
        let mut body = Self { bytes: Vec::new(), lease: caller.connection.lease("its body"), caller };
        let mut chunks = content.into_data_stream();
        let refusal = match body.make_room(declared.unwrap_or(0)) {
            Err(refusal) if awaits_permission || declared > Some(DISCARDED_BYTES) => return Err(refusal),
            Err(refusal) => refusal,
            Ok(()) => loop {
                let stalled =
                    |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body stalled; see --timeout");
                let Some(chunk) = timeout(app.config.timeout, chunks.next()).await.map_err(stalled)? else {
                    return Ok(body);
                };
                let chunk =
                    chunk.map_err(|error| ApiError::invalid(format!("the body broke off: {error}")))?;
                match body.make_room(body.bytes.len() + chunk.len()) {
                    Ok(()) => body.bytes.extend_from_slice(&chunk),
                    Err(refusal) => break refusal,
                }
            },
        };
        drop(body);
        discard(chunks).await;
        Err(refusal)
    }
}

async fn discard(mut chunks: BodyDataStream) {
    let mut total = 0;
    while total <= DISCARDED_BYTES
        && let Ok(Some(Ok(chunk))) = timeout(DISCARDING_PATIENCE, chunks.next()).await
    {
        total += chunk.len();
    }
}

/// A body that has been parsed, and that waits for its model without holding a thread.
pub struct Parsed<T> {
    pub request: T,
    /// The name of the model that it asks for.
    pub model: Option<String>,
    pub caller: Caller,
    is_large: bool,
    _memory: Lease,
}

impl<T: Send + 'static> Parsed<T> {
    /// Hands it to `work` on another thread, once its model is loaded.
    pub async fn run<U: Send + 'static>(
        self,
        keep_alive: Option<Duration>,
        work: impl FnOnce(Context, ModelLease, T) -> Result<U> + Send + 'static,
    ) -> Result<U> {
        let Self { request, model, caller, is_large, _memory } = self;
        let offer = caller.find(model.as_deref()).await?;
        let (context, lease) = caller.clone().with_model(&offer, keep_alive).await?;
        in_turn(&caller, is_large, move || {
            let _memory = _memory;
            work(context, lease, request)
        })
        .await
    }
}

/// Runs `work` on another thread. Only a few threads at a time take large bodies.
async fn in_turn<T: Send + 'static>(
    caller: &Caller,
    is_large: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let _busy = caller.connection.busy();
    let turns = caller.app.large_body_permits.clone();
    let turn = if is_large { turns.acquire_owned().await.ok() } else { None };
    off_thread(move || {
        let _turn = turn;
        work()
    })
    .await
}

impl Body {
    /// Hands it to `parse` on another thread, as a JSON object, whatever the content type said.
    pub async fn parse<T: Send + 'static>(
        self,
        parse: impl FnOnce(&Caller, Value) -> Result<T> + Send + 'static,
    ) -> Result<Parsed<T>> {
        let Self { mut bytes, lease, caller } = self;
        let is_large = bytes.len() > SMALL_BYTES;
        in_turn(&caller.clone(), is_large, move || {
            let mut memory = caller.connection.lease("its JSON");
            let body = json::parse(&mut bytes, |needed| memory.grow(needed))?;
            drop((bytes, lease));
            memory.grow(COPIES * json::bytes_apart_from(&body, &UNCOPIED_FIELDS))?;
            let model = body["model"].as_str().map(str::to_owned);
            Ok(Parsed { request: parse(&caller, body)?, model, caller, is_large, _memory: memory })
        })
        .await
    }

    /// For a route that needs a model and generates nothing: [parses](Self::parse) it, and [runs](Parsed::run) `work`.
    pub async fn answer<T: Send + 'static, U: Send + 'static>(
        self,
        parse: fn(Value) -> Result<T>,
        work: fn(&Context, T) -> Result<U>,
    ) -> Result<U> {
        let parsed = self.parse(move |_, body| parse(body)).await?;
        parsed.run(None, move |context, _lease, request| work(&context, request)).await
    }

    fn make_room(&mut self, total: usize) -> Result<()> {
        if total > MAX_BYTES {
            let fault = format!("the body is over the limit of {} MiB", MAX_BYTES >> 20);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, fault));
        }
        self.lease.grow_to(total)?;
        self.bytes.reserve(total - self.bytes.len());
        Ok(())
    }
}
