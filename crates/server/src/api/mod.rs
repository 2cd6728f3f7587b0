//! The routes, with a folder for each API.

mod anthropic;
mod llama;
mod ollama;
mod openai;
pub mod shared;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{delete, get, post};

use self::llama::{models, status, text};
use self::openai::responses::history;
use crate::error::ApiError;
use crate::respond::answer;
use crate::state::App;
use crate::{guard, page};

/// Whose conventions a route follows, in its errors and its names.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// llama-server's routes have OpenAI's too.
    OpenAi,
    Anthropic,
    Ollama,
}

impl Dialect {
    pub fn of(path: &str) -> Self {
        if path.starts_with("/v1/messages") {
            Self::Anthropic
        } else if path.starts_with("/api/") {
            Self::Ollama
        } else {
            Self::OpenAi
        }
    }
}

pub fn routes(app: &Arc<App>) -> Router {
    let keyed = Router::new()
        .route("/v1/chat/completions", post(answer::<openai::ChatRequest>))
        .route("/chat/completions", post(answer::<openai::ChatRequest>))
        .route("/v1/completions", post(answer::<openai::CompletionsRequest>))
        .route("/v1/responses", post(answer::<openai::ResponsesRequest>))
        .route("/v1/responses/{id}", get(history::retrieve).delete(history::delete))
        .route("/responses", post(answer::<openai::ResponsesRequest>))
        .route("/v1/messages", post(answer::<anthropic::MessagesRequest>))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/completion", post(answer::<llama::CompletionRequest>))
        .route("/completions", post(answer::<llama::CompletionRequest>))
        .route("/infill", post(answer::<llama::InfillRequest>))
        .route("/v1/embeddings", post(openai::embeddings::embeddings))
        .route("/embedding", post(llama::embedding::embedding))
        .route("/embeddings", post(llama::embedding::embedding))
        .route("/tokenize", post(text::tokenize))
        .route("/detokenize", post(text::detokenize))
        .route("/apply-template", post(text::apply_template))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::describe))
        .route("/models", get(models::list).post(models::download).delete(models::delete))
        .route("/models/load", post(models::load))
        .route("/models/unload", post(models::unload))
        .route("/models/sse", get(models::events))
        .route("/api/version", get(ollama::models::version))
        .route("/api/tags", get(ollama::models::tags))
        .route("/api/ps", get(ollama::models::loaded))
        .route("/api/show", post(ollama::models::show))
        .route("/api/chat", post(ollama::answer::<ollama::ChatRequest>))
        .route("/api/generate", post(ollama::answer::<ollama::GenerateRequest>))
        .route("/api/embed", post(ollama::embed))
        .route("/api/embeddings", post(ollama::embed))
        .route("/api/pull", post(ollama::pull))
        .route("/api/delete", delete(ollama::models::delete))
        .route("/props", get(status::props))
        .route("/slots", get(status::slots))
        .route("/slots/{slot}", post(status::slot_action))
        .route("/metrics", get(status::metrics));
    let open = Router::new().route("/health", get(status::health)).route("/v1/health", get(status::health));
    let (keyed, open) = if app.config.hides_page {
        (keyed, open)
    } else {
        (keyed.merge(page::markdown_route()), open.merge(page::files()))
    };
    open.merge(keyed.route_layer(from_fn_with_state(app.clone(), guard::check_key)))
        .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
        .method_not_allowed_fallback(async |method, uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .layer(from_fn_with_state(app.clone(), ollama::greet))
        .layer(guard::cors(app))
        .layer(from_fn_with_state(app.clone(), guard::check_source))
        .with_state(app.clone())
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> ApiError {
    let routes = "POST /v1/chat/completions, /v1/responses, /v1/messages, /v1/completions, /completion, /infill, /api/chat and /api/generate";
    ApiError::new(
        status,
        format!("there is no route {method} {:.100}; answers come from {routes}", uri.path()),
    )
}
