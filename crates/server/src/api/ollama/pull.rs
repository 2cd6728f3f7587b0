//! `POST /api/pull`. As in Ollama, the download stops when its client hangs up, and a later one resumes it.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use shohin_catalog::DownloadState;
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};

use super::NDJSON;
use crate::api::shared::model_name;
use crate::body::Body;
use crate::caller::Caller;
use crate::error::{ApiError, Result};
use crate::guard::check_may_change_disk;
use crate::respond::stream_response;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub async fn pull(caller: Caller, body: Body) -> Result<Response> {
    check_may_change_disk(&caller.app)?;
    let (is_streamed, name) =
        body.parse(|caller, body| Ok((body["stream"] != false, model_name(caller, body)?))).await?.request;
    let mut download = match caller.app.catalog()?.download(&name, false) {
        Ok(download) => download,
        // Some clients pull whatever they are about to use, also by the name under which it is listed.
        Err(error) => {
            return caller.find_exactly(Some(&name)).await.map(|_| success()).map_err(|_| error.into());
        }
    };
    let busy = caller.connection.busy();
    if !is_streamed {
        let ended = download
            .wait_for(|state| state.outcome.is_some())
            .await
            .ok()
            .and_then(|state| state.outcome.clone());
        return ended.ok_or_else(lost)?.map(|_| success()).map_err(Into::into);
    }
    let ping_interval = caller.app.config.ping_interval;
    let progress = stream::unfold(Some((download, busy)), move |pull| async move {
        let (mut download, busy) = pull?;
        let (lines, is_last) = next_lines(&mut download, ping_interval).await;
        Some((to_bytes(&lines), (!is_last).then_some((download, busy))))
    });
    Ok(stream_response(NDJSON, stream::iter([to_bytes(&[status("pulling manifest")])]).chain(progress)))
}

/// The lines for the download's next state, and whether they are the last.
async fn next_lines(download: &mut Receiver<DownloadState>, patience: Duration) -> (Vec<Value>, bool) {
    sleep(PROGRESS_INTERVAL).await;
    let is_abandoned = matches!(timeout(patience, download.changed()).await, Ok(Err(_)));
    let DownloadState { files, outcome } = download.borrow_and_update().clone();
    let mut lines = Vec::from_iter(files.iter().map(|file| {
        json!({"status": format!("pulling {:.12}", file.hash), "digest": format!("sha256:{}", file.hash), "total": file.total, "completed": file.done})
    }));
    match &outcome {
        Some(Ok(_)) => lines.extend(["verifying sha256 digest", "writing manifest", "success"].map(status)),
        Some(Err(error)) => lines.push(ApiError::from(error.clone()).ollama_body()),
        None if is_abandoned => lines.push(lost().ollama_body()),
        None if lines.is_empty() => lines.push(status("pulling manifest")),
        None => {}
    }
    (lines, outcome.is_some() || is_abandoned)
}

fn status(text: &str) -> Value {
    json!({"status": text})
}

fn success() -> Response {
    Json(status("success")).into_response()
}

fn lost() -> ApiError {
    shohin_catalog::Error::Failed("the download met an internal error, which is in the log".to_owned()).into()
}

fn to_bytes(lines: &[Value]) -> Bytes {
    String::from_iter(lines.iter().map(|line| format!("{line}\n"))).into()
}
