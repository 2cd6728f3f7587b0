//! The chat page: its files, and the Markdown that it has rendered here.
//!
//! Rendering on the server lets cargo bring in a kept-up parser, highlighter, maths converter and sanitiser, where a page
//! would need copies of all four in the repository.

mod highlight;
mod markdown;
mod maths;

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::response::Response;
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::json;

use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::output::json_response;
use crate::parse::parse;
use crate::state::App;

macro_rules! script {
    ($name:literal) => {
        (
            concat!("/page/", $name),
            "text/javascript; charset=utf-8",
            include_str!(concat!("../../page/", $name)),
        )
    };
}

/// Each file's route, type and text.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("../../page/style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("../../page/icon.svg")),
    script!("answers.js"),
    script!("app.js"),
    script!("attachments.js"),
    script!("composer.js"),
    script!("connection.js"),
    script!("dom.js"),
    script!("markdown.js"),
    script!("migrate.js"),
    script!("models.js"),
    script!("server.js"),
    script!("settings.js"),
    script!("sidebar.js"),
    script!("store.js"),
    script!("thread.js"),
    script!("transfer.js"),
    script!("tree.js"),
    script!("turn.js"),
];
/// Whatever gets past the sanitiser can still neither run nor reach out.
const POLICY: &str =
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const MAX_MARKDOWN_BYTES: usize = 1 << 20;

pub fn files() -> Router<Arc<App>> {
    FILES.iter().fold(Router::new(), |routes, &(path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, text)))
    })
}

pub fn is_file(path: &str) -> bool {
    FILES.iter().any(|file| file.0 == path)
}

pub fn markdown_route() -> Router<Arc<App>> {
    Router::new().route("/page/markdown", post(markdown))
}

#[derive(Deserialize)]
struct MarkdownRequest {
    text: String,
}

async fn markdown(body: Body) -> Result<Response> {
    body.parse(|caller, body| {
        let MarkdownRequest { text } = parse(body)?;
        if text.len() > MAX_MARKDOWN_BYTES {
            return Err(ApiError::field("text", "it is over the limit of 1 MiB"));
        }
        let mut lease = caller.connection.lease("its HTML");
        json_response(
            &caller.connection,
            &json!({"html": markdown::render(&text, |bytes| lease.grow(bytes))?}),
        )
    })
    .await
    .map(|parsed| parsed.request)
}
