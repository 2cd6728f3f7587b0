//! The HTTP server. Each protocol is a thin translation to one [`Request`](shohin_engine::Request) and
//! back from one stream of events.

mod answer;
mod body;
mod chat;
mod completion;
mod error;
mod report;
mod tokenize;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};
use shohin_engine::{Engine, Error};

use self::error::{ApiError, Result};

/// Room for the longest context, spelled in JSON escapes.
const MAX_BODY_BYTES: usize = 32 << 20;

struct Served {
    engine: Engine,
    name: String,
    started: u64,
}

type App = Arc<Served>;

/// Serves `engine`, as the model `name`, until the process ends.
pub fn serve(listener: TcpListener, engine: Engine, name: String) -> io::Result<()> {
    let routes = Router::new()
        .route("/health", get(health))
        .route("/v1/health", get(health))
        .route("/v1/models", get(models))
        .route("/v1/chat/completions", post(chat::handle))
        .route("/completion", post(completion::handle))
        .route("/tokenize", post(tokenize::handle))
        .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
        .method_not_allowed_fallback(async |method, uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(Served { engine, name, started: unix_time() }));
    listener.set_nonblocking(true)?;
    // One thread is plenty, and leaves the cores to the model.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // Without this a token can wait for the one before it to be acknowledged.
        let listener =
            tokio::net::TcpListener::from_std(listener)?.tap_io(|socket| _ = socket.set_nodelay(true));
        axum::serve(listener, routes).await
    })
}

async fn health(State(app): State<App>) -> Result<Json<Value>> {
    if app.engine.is_running() { Ok(Json(json!({"status": "ok"}))) } else { Err(Error::Stopped.into()) }
}

async fn models(State(app): State<App>) -> Json<Value> {
    let info = app.engine.info();
    let meta = json!({
        "n_ctx": info.context,
        "n_ctx_train": info.config.trained_context,
        "n_vocab": info.config.vocabulary,
        "n_embd": info.config.width,
        "n_params": info.parameters,
        "size": info.weight_bytes,
    });
    Json(json!({
        "object": "list",
        "data": [{"id": app.name, "object": "model", "created": app.started, "owned_by": "shohin", "meta": meta}],
        "models": [{"name": app.name, "model": app.name}],
    }))
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> ApiError {
    let routes = "GET /health, /v1/models and POST /v1/chat/completions, /completion, /tokenize";
    ApiError::new(status, format!("there is no route {method} {}; the routes are {routes}", uri.path()))
}

/// For work such as tokenizing a long prompt, which would hold up every stream.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
