//! Ollama's API.

mod embed;
pub mod models;
mod pull;
mod request;
mod response;
mod settings;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

pub use self::embed::embed;
pub use self::pull::pull;
pub use self::request::{ChatRequest, GenerateRequest};
use self::response::Route;
use crate::body::Body;
use crate::error::Result;
use crate::respond::{Endpoint, answer_question, read_question};
use crate::state::App;

const OLLAMA_PORT: u16 = 11_434;
const NDJSON: &str = "application/x-ndjson";

/// A body of `/api/chat` or `/api/generate`.
pub trait OllamaEndpoint: Endpoint {
    const ROUTE: Route;

    /// How long the model is to stay loaded afterwards.
    fn keep_alive(&self) -> Option<Duration>;

    /// Whether it has no prompt, and so only asks for its model to be loaded or unloaded.
    fn is_empty(&self) -> bool;
}

pub async fn answer<E: OllamaEndpoint>(body: Body) -> Result<Response> {
    let question = read_question::<E>(body).await?;
    let keep_alive = question.request.endpoint.keep_alive();
    if !question.request.endpoint.is_empty() {
        return answer_question(question, keep_alive).await;
    }
    let caller = question.caller;
    let offer = caller.find(question.model.as_deref()).await?;
    let reason = if keep_alive == Some(Duration::ZERO) {
        caller.app.catalog()?.residency.unload(&offer);
        "unload"
    } else {
        caller.with_model(&offer, keep_alive).await?;
        "load"
    };
    Ok(Json(response::without_answer(E::ROUTE, &offer.name, reason)).into_response())
}

/// Some programs look for Ollama by the text at its root. A browser still gets the chat page.
pub async fn greet(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let accepted = request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let wants_page = accepted.is_some_and(|types| types.contains("text/html")) && !app.config.hides_page;
    if app.address.port() == OLLAMA_PORT && request.uri().path() == "/" && !wants_page {
        return "Ollama is running".into_response();
    }
    next.run(request).await
}

fn timestamp(time: SystemTime) -> String {
    // The formatter fails past the year 9999, which a file's time may be.
    let latest = SystemTime::UNIX_EPOCH + Duration::from_secs(250_000_000_000);
    humantime::format_rfc3339_micros(time.clamp(SystemTime::UNIX_EPOCH, latest)).to_string()
}
