//! The checks of a request's origin, host and API key.
//!
//! Any page in a browser can send a request to a local port, and can point its own name at 127.0.0.1 to
//! read the answer. So a foreign `Origin` is refused outright, and on a loopback address a foreign `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConditionallySelectable, ConstantTimeEq};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Result};
use crate::state::{App, KeyIndex};
use crate::{Pattern, page};

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn is_listed(list: &[Pattern], name: &str) -> bool {
    list.iter().any(|listed| listed.matches(name))
}

fn check_host(app: &App, headers: &HeaderMap) -> Result<()> {
    let Some(host) = text(headers, header::HOST).filter(|_| app.address.ip().is_loopback()) else {
        return Ok(());
    };
    let name = host.parse::<Authority>().map_or(String::new(), |authority| authority.host().to_lowercase());
    let is_local = name == "localhost"
        || name.ends_with(".localhost")
        || name
            .trim_matches(['[', ']'])
            .parse()
            .is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified());
    if is_local || is_listed(&app.config.hosts, &name) {
        return Ok(());
    }
    Err(ApiError::new(
        StatusCode::FORBIDDEN,
        format!("Host: {host:.80?} is not this machine; allow it with --allowed-host"),
    ))
}

fn check_origin(app: &App, headers: &HeaderMap) -> Result<()> {
    let Some(origin) = text(headers, header::ORIGIN) else { return Ok(()) };
    let is_own = origin.split_once("://").is_some_and(|(_, host)| Some(host) == text(headers, header::HOST));
    if is_own || is_listed(&app.config.origins, origin) {
        return Ok(());
    }
    Err(ApiError::new(
        StatusCode::FORBIDDEN,
        format!("Origin: pages at {origin:.80?} may not ask; allow them with --cors-origin"),
    ))
}

/// A browser sends no `Origin` for a link, an image or a script. A link to the chat page is harmless.
fn check_fetch_site(app: &App, request: &Request) -> Result<()> {
    let headers = request.headers();
    let is_foreign =
        text(headers, "sec-fetch-site") == Some("cross-site") && !headers.contains_key(header::ORIGIN);
    if is_foreign
        && !page::is_file(request.uri().path())
        && !app.config.origins.iter().any(Pattern::matches_all)
    {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "Sec-Fetch-Site: another site may ask only with an Origin that --cors-origin allows",
        ));
    }
    Ok(())
}

pub async fn check_source(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response> {
    check_host(&app, request.headers())?;
    check_fetch_site(&app, &request)?;
    check_origin(&app, request.headers())?;
    Ok(next.run(request).await)
}

/// Downloading and deleting change the disk. Without a key, only programs on this machine may ask for them.
pub fn check_may_change_disk(app: &App) -> Result<()> {
    if !app.catalog()?.has_many() {
        let fault = "this server offers only the model that it was given, so it neither downloads nor deletes; start it with no model named";
        return Err(ApiError::new(StatusCode::NOT_FOUND, fault));
    }
    let config = &app.config;
    let is_private = app.address.ip().is_loopback() && config.origins.is_empty() && config.hosts.is_empty();
    if is_private || !config.api_keys.is_empty() {
        return Ok(());
    }
    let fault = "other machines or sites can reach this server, so downloading and deleting need a key; start it with --api-key";
    Err(ApiError::new(StatusCode::FORBIDDEN, fault))
}

/// The headers that let the allowed origins read answers. CORS alone would not stop the others from asking.
pub fn cors(app: &App) -> CorsLayer {
    let origins = app.config.origins.clone();
    let is_allowed =
        move |origin: &HeaderValue, _: &_| origin.to_str().is_ok_and(|origin| is_listed(&origins, origin));
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(is_allowed))
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
}

pub async fn check_key(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Result<Response> {
    let headers = request.headers();
    let keys = &app.config.api_keys;
    let bearer = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    // Digests are compared, and all of them, so the time tells neither a key's length nor which one matched.
    let mut is_known = Choice::from(u8::from(keys.is_empty()));
    let mut matched = 0_u64;
    for given in bearer.into_iter().chain(text(headers, "x-api-key")).map(Sha256::digest) {
        for (key, index) in keys.iter().zip(0..) {
            let is_equal = Sha256::digest(key)[..].ct_eq(&given[..]);
            matched.conditional_assign(&index, is_equal);
            is_known |= is_equal;
        }
    }
    if !bool::from(is_known) {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "Invalid API Key; send one as Authorization: Bearer or x-api-key",
        ));
    }
    request.extensions_mut().insert(KeyIndex(matched as usize));
    Ok(next.run(request).await)
}
