//! Reading a request's body.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use tokio::time::timeout;

use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::json;
use crate::state::{App, off_thread};

/// Room for the longest context, spelled in JSON escapes.
const MAX_BYTES: usize = 32 << 20;
/// Most clients see no answer until they have sent all, so a body is read this far only to be refused.
const DISCARDED_BYTES: usize = 8 * MAX_BYTES;

/// Not yet parsed, since that too is work to keep off the server's thread.
pub struct Body(Vec<u8>);

impl FromRequest<Arc<App>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let too_large = || {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the limit of {} MiB", MAX_BYTES >> 20),
            )
        };
        let declared = request
            .headers()
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        if declared
            > Some(if request.headers().contains_key(header::EXPECT) { MAX_BYTES } else { DISCARDED_BYTES })
        {
            return Err(too_large());
        }
        let (mut chunks, mut bytes, mut total) = (request.into_body().into_data_stream(), Vec::new(), 0);
        let mut patience = app.settings.timeout;
        while total <= DISCARDED_BYTES {
            if declared.unwrap_or(total) > MAX_BYTES {
                patience = patience.min(std::time::Duration::from_secs(1));
            }
            match timeout(patience, chunks.next()).await {
                Ok(None) => break,
                Ok(Some(Ok(chunk))) => {
                    total += chunk.len();
                    bytes.extend_from_slice(if total <= MAX_BYTES { &chunk } else { &[] });
                }
                _ if declared.unwrap_or(total) > MAX_BYTES => return Err(too_large()),
                Ok(Some(Err(error))) => {
                    return Err(ApiError::invalid(format!("the body broke off: {error}")));
                }
                Err(_) => {
                    return Err(ApiError::new(
                        StatusCode::REQUEST_TIMEOUT,
                        "the body stalled; see --timeout",
                    ));
                }
            }
        }
        if total > MAX_BYTES { Err(too_large()) } else { Ok(Self(bytes)) }
    }
}

impl Body {
    /// Hands it to `work` as a JSON object, whatever the content type said.
    pub async fn read<T: Send + 'static>(
        self,
        work: impl FnOnce(&Field<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        off_thread(move || work(&Field::root(&json::parse(self.0)?))).await
    }
}
