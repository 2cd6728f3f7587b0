//! Reading a request's body.

use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::timeout;

use crate::connections::Lease;
use crate::error::{ApiError, Result};
use crate::json;
use crate::state::{App, Caller, off_thread};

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
        let headers = request.headers();
        let declared =
            headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let awaits_permission = headers.contains_key(header::EXPECT);
        let caller = Caller::new(app, request.extensions());
        let mut body = Self { bytes: Vec::new(), lease: caller.connection.lease("its body"), caller };
        let mut chunks = request.into_body().into_data_stream();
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

impl Body {
    /// Hands it to `work` on another thread, as a JSON object, whatever the content type said.
    pub async fn read<T: Send + 'static>(
        self,
        work: impl FnOnce(Caller, Value) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { mut bytes, lease, caller } = self;
        let _busy = caller.connection.busy();
        let turns = caller.app.large_body_permits.clone();
        let turn = if bytes.len() > SMALL_BYTES { turns.acquire_owned().await.ok() } else { None };
        off_thread(move || {
            let _turn = turn;
            let mut parsed = caller.connection.lease("its JSON");
            let body = json::parse(&mut bytes, |needed| parsed.grow(needed))?;
            drop((bytes, lease));
            parsed.grow(COPIES * json::bytes_apart_from(&body, &UNCOPIED_FIELDS))?;
            work(caller, body)
        })
        .await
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
