//! The chat page: its files, and the Markdown that it has rendered here.
//!
//! Rendering on the server lets cargo bring in a kept-up parser and sanitiser, where a page would need
//! copies of both in the repository.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::response::Response;
use axum::routing::{get, post};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use serde::Deserialize;
use serde_json::json;

use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::output::json_response;
use crate::parse::parse;
use crate::state::App;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("../page/style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("../page/icon.svg")),
    ("/page/app.js", SCRIPT, include_str!("../page/app.js")),
    ("/page/dom.js", SCRIPT, include_str!("../page/dom.js")),
    ("/page/server.js", SCRIPT, include_str!("../page/server.js")),
    ("/page/settings.js", SCRIPT, include_str!("../page/settings.js")),
    ("/page/store.js", SCRIPT, include_str!("../page/store.js")),
    ("/page/turn.js", SCRIPT, include_str!("../page/turn.js")),
];
/// Whatever gets past the sanitiser can still neither run nor reach out.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const MAX_MARKDOWN_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 64;
/// The most that the parser takes for a byte of Markdown, and the sanitiser for a tag with its text.
const PARSER_BYTES: usize = 96;
const TAG_BYTES: usize = 256;

pub fn files() -> Router<Arc<App>> {
    FILES.into_iter().fold(Router::new(), |routes, (path, kind, text)| {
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
        json_response(&caller.connection, &json!({"html": render(&text, |bytes| lease.grow(bytes))?}))
    })
    .await
    .map(|parsed| parsed.request)
}

/// HTML in an answer is shown as text, and an image as a link to it. `reserve` is asked for memory before it is taken.
fn render(markdown: &str, mut reserve: impl FnMut(usize) -> Result<()>) -> Result<String> {
    reserve(PARSER_BYTES * markdown.len())?;
    let mut html = String::new();
    let mut depth = 0;
    let events =
        Parser::new_ext(markdown, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH).filter(|event| {
            // The sanitiser takes time in the square of the depth.
            depth += usize::from(matches!(event, Event::Start(_)));
            let is_kept = depth <= MAX_NESTING || !matches!(event, Event::Start(_) | Event::End(_));
            depth -= usize::from(matches!(event, Event::End(_)));
            is_kept
        });
    let tame = |event| match event {
        Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
        Event::Start(Tag::HtmlBlock) => Event::Start(Tag::Paragraph),
        Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::Paragraph),
        Event::Start(Tag::Image { link_type, dest_url, title, id }) => {
            Event::Start(Tag::Link { link_type, dest_url, title, id })
        }
        Event::End(TagEnd::Image) => Event::End(TagEnd::Link),
        Event::SoftBreak => Event::HardBreak,
        other => other,
    };
    pulldown_cmark::html::push_html(&mut html, events.map(tame));
    reserve(TAG_BYTES * html.matches('<').count())?;
    Ok(ammonia::Builder::default()
        .add_tag_attributes("code", ["class"])
        .set_tag_attribute_value("a", "target", "_blank")
        .clean(&html)
        .to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(markdown: &str) -> String {
        super::render(markdown, |_| Ok(())).unwrap()
    }

    #[test]
    fn markdown_is_rendered_and_nothing_in_it_can_run_or_load() {
        assert_eq!(render("**a** `<b>`"), "<p><strong>a</strong> <code>&lt;b&gt;</code></p>\n");
        let html = render(
            "<script>x</script>\n\n<img src=x onerror=y> [a](javascript:z) ![b](http://example.com/c.png)",
        );
        assert!(
            !["<script", "<img", "javascript:"].iter().any(|text| html.contains(text))
                && html.contains("&lt;script&gt;"),
            "{html}"
        );
        assert_eq!(render(&">".repeat(10_000)).matches("<blockquote>").count(), MAX_NESTING);
    }
}
