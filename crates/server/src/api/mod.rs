//! The routes.

mod chat;
mod completions;
mod messages;
mod native;
mod prompts;
pub mod report;
mod responses;
mod status;
mod text;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};

use crate::error::{self, ApiError};
use crate::respond::answer;
use crate::state::App;
use crate::{guard, page};

pub fn routes(app: &Arc<App>) -> Router {
    let chat = post(|served, body| answer(served, body, chat::prepare));
    let native = post(|served, body| answer(served, body, native::prepare));
    let responses = post(|served, body| answer(served, body, responses::prepare));
    let keyed = Router::new()
        .route("/v1/chat/completions", chat.clone())
        .route("/chat/completions", chat)
        .route("/v1/completions", post(|served, body| answer(served, body, completions::prepare)))
        .route("/completion", native.clone())
        .route("/completions", native)
        .route("/v1/responses", responses.clone())
        .route("/responses", responses)
        .route("/v1/messages", post(|served, body| answer(served, body, messages::prepare)))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/tokenize", post(text::tokenize))
        .route("/detokenize", post(text::detokenize))
        .route("/apply-template", post(text::apply_template))
        .route("/v1/models", get(status::models))
        .route("/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/props", get(status::props))
        .route("/slots", get(status::slots))
        .route("/slots/{slot}", post(status::slot_action))
        .route("/metrics", get(status::metrics));
    let open = Router::new().route("/health", get(status::health)).route("/v1/health", get(status::health));
    let (keyed, open) = if app.settings.hides_page {
        (keyed, open)
    } else {
        (keyed.merge(page::markdown_route()), open.merge(page::files()))
    };
    open.merge(keyed.route_layer(from_fn_with_state(app.clone(), guard::check_key)))
        .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
        .method_not_allowed_fallback(async |method, uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .layer(from_fn_with_state(app.clone(), guard::check_source))
        .layer(from_fn(error::reword))
        .with_state(app.clone())
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> ApiError {
    let routes = "POST /v1/chat/completions, /v1/responses, /v1/messages, /v1/completions and /completion";
    ApiError::new(
        status,
        format!("there is no route {method} {:.100}; answers come from {routes}", uri.path()),
    )
}
