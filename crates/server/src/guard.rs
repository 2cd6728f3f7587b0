//! Who may ask.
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
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::error::{ApiError, Result};
use crate::state::App;

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|listed| listed == "*" || listed.trim_end_matches('/').eq_ignore_ascii_case(name))
}

fn check_host(app: &App, headers: &HeaderMap) -> Result<()> {
    let Some(host) = text(headers, header::HOST).filter(|_| app.address.ip().is_loopback()) else {
        return Ok(());
    };
    let name = host.parse::<Authority>().map_or(String::new(), |authority| authority.host().to_lowercase());
    let is_local = name == "localhost"
        || name.ends_with(".localhost")
        || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if is_local || is_listed(&app.settings.hosts, &name) {
        return Ok(());
    }
    Err(ApiError::new(
        StatusCode::FORBIDDEN,
        format!("Host: {host:.80?} is not this machine; allow it with --allowed-host"),
    ))
}

/// The origin, if it is a foreign one that is allowed.
fn check_origin(app: &App, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
    let Some(origin) = text(headers, header::ORIGIN) else { return Ok(None) };
    if origin.split_once("://").is_some_and(|(_, host)| Some(host) == text(headers, header::HOST)) {
        Ok(None)
    } else if is_listed(&app.settings.origins, origin) {
        Ok(headers.get(header::ORIGIN).cloned())
    } else {
        Err(ApiError::new(
            StatusCode::FORBIDDEN,
            format!("Origin: pages at {origin:.80?} may not ask; allow them with --cors-origin"),
        ))
    }
}

pub async fn check_source(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response> {
    check_host(&app, request.headers())?;
    let Some(origin) = check_origin(&app, request.headers())? else { return Ok(next.run(request).await) };
    let mut response = if request.method() == Method::OPTIONS {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let allowed = asked.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]);
        (StatusCode::NO_CONTENT, allowed, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")], ())
            .into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("Origin"));
    Ok(response)
}

pub async fn check_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response> {
    let (headers, keys) = (request.headers(), &app.settings.api_keys);
    let bearer = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    // Digests are compared, and all of them, so the time tells neither a key's length nor which one matched.
    let mut is_known = Choice::from(u8::from(keys.is_empty()));
    for given in bearer.into_iter().chain(text(headers, "x-api-key")).map(Sha256::digest) {
        keys.iter().for_each(|key| is_known |= Sha256::digest(key)[..].ct_eq(&given[..]));
    }
    if !bool::from(is_known) {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "Invalid API Key; send one as Authorization: Bearer or x-api-key",
        ));
    }
    Ok(next.run(request).await)
}
