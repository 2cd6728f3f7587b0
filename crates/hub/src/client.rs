//! The hub's HTTP interface.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::ConfigBuilder;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body};
use url::{Host, Url};

use crate::progress;
use crate::{Error, FileProgress, Result, proxy};

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_PAGES: usize = 100;
/// The longest total wait for a rate limit, for one request.
const MAX_WAIT_SECONDS: u64 = 60;

#[derive(Clone)]
pub struct Client {
    pub watcher: Option<Arc<dyn Fn(FileProgress) -> bool + Send + Sync>>,
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// A repository at the head of its main branch.
pub struct Listing {
    pub repo: String,
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Deserialize)]
pub struct RemoteFile {
    pub path: String,
    #[serde(default)]
    pub size: u64,
    #[serde(default)]
    r#type: String,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl RemoteFile {
    /// A large file's SHA-256, or a small one's Git hash.
    pub fn hash(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |large| &large.oid)
    }
}

/// Whether `text` is a hash, and so safe as a file name.
pub fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn base_config() -> ConfigBuilder<AgentScope> {
    #[cfg(feature = "ring")]
    #[expect(deprecated, reason = "it has no post-quantum key exchange, but runs on any processor")]
    let provider = rustls::crypto::ring::default_provider();
    #[cfg(not(feature = "ring"))]
    let provider = rustls_graviola::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(provider));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("shohin/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(Duration::from_secs(10)))
        .timeout_connect(Some(Duration::from_secs(10)))
}

fn check_tls(url: &Url) -> Result<()> {
    let has_tls = cfg!(feature = "ring") || graviola::util::is_cpu_supported();
    if url.scheme() == "https" && !has_tls { Err(Error::NoTls) } else { Ok(()) }
}

/// An HTTP client for a short request to a server other than the hub. It has the same certificates and proxy rules,
/// but calls a loopback address directly. It follows no redirect, and takes no status for an error.
pub fn agent_for(url: &Url) -> Result<Agent> {
    check_tls(url)?;
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    let proxy = if is_loopback { None } else { proxy::for_url(url, crate::env_var)? };
    Ok(base_config().proxy(proxy).timeout_global(Some(Duration::from_secs(30))).build().into())
}

impl Client {
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        let config = base_config()
            .timeout_recv_response(Some(Duration::from_secs(120)))
            // This ends a stalled download. One that is merely long resumes where it was.
            .timeout_recv_body(Some(Duration::from_secs(120)));
        Self {
            watcher: None,
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token,
        }
    }

    /// The URL of `path` under the endpoint, with each segment escaped.
    fn url(&self, path: &str) -> Result<Url> {
        let invalid = || Error::Unreachable(format!("{:.200?} is not a URL", self.endpoint));
        let mut url = Url::parse(&self.endpoint).map_err(|_| invalid())?;
        url.path_segments_mut().map_err(|()| invalid())?.pop_if_empty().extend(path.split('/'));
        Ok(url)
    }

    pub fn list(&self, repo: &str) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let url = self.url(&format!("api/models/{repo}/revision/main"))?;
        let Revision { sha: commit } = json(self.get(repo, url, 0)?)?;
        if !is_hash(&commit) {
            return Err(Error::BadResponse(format!("{commit:.80?} is not a commit")));
        }
        let files_at = |revision: &str| {
            let mut url = self.url(&format!("api/models/{repo}/tree/{revision}"))?;
            url.set_query(Some("recursive=true"));
            self.all_pages(repo, url)
        };
        let mut files = match files_at(&commit) {
            // A mirror's listings can lag behind its commits. A file that changed in between will fail its checksum.
            Err(Error::Refused { status: 404, .. }) => {
                log::warn!("the hub has no listing of {repo} at {commit:.8}, so using that of main");
                files_at("main")?
            }
            listed => listed?,
        };
        let stays_inside = |path: &str| {
            path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':']))
        };
        files.retain(|file| {
            file.r#type != "directory" && stays_inside(&file.path) && !file.path.contains(char::is_control)
        });
        Ok(Listing { repo: repo.to_owned(), commit, files })
    }

    fn all_pages(&self, repo: &str, mut url: Url) -> Result<Vec<RemoteFile>> {
        let mut files = Vec::new();
        for _ in 0..MAX_LISTING_PAGES {
            let response = self.get(repo, url.clone(), 0)?;
            let next = next_page(&response).map(|link| join(&url, link)).transpose()?;
            files.extend(json::<Vec<RemoteFile>>(response)?);
            let Some(next) = next else { return Ok(files) };
            url = next;
        }
        Err(Error::BadResponse(format!("the listing has over {MAX_LISTING_PAGES} pages")))
    }

    /// Starts a download. Returns the body and its offset in the file: `from`, or 0 if the server does not resume.
    pub fn read(&self, listing: &Listing, file: &RemoteFile, from: u64) -> Result<(impl Read + use<>, u64)> {
        let url = self.url(&format!("{}/resolve/{}/{}", listing.repo, listing.commit, file.path))?;
        let response = self.get(&listing.repo, url, from)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    /// Requests `url` from byte `from` on. Redirects are followed here, so that the token is sent only to the hub.
    fn get(&self, repo: &str, mut url: Url, from: u64) -> Result<Response<Body>> {
        for _ in 0..MAX_REDIRECTS {
            check_tls(&url)?;
            let response = self.get_with_backoff(&url, from)?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200..300, _) => return Ok(response),
                (300..400, Some(location)) => url = join(&url, location)?,
                (status @ (408 | 500..), _) => {
                    return Err(Error::Unreachable(format!("HTTP {status}")));
                }
                (status, _) => return Err(Error::Refused { repo: repo.to_owned(), status }),
            }
        }
        Err(Error::BadResponse("too many redirects".to_owned()))
    }

    /// Sends one request, and retries it after a rate limit if the wait is short.
    fn get_with_backoff(&self, url: &Url, from: u64) -> Result<Response<Body>> {
        let proxy = proxy::for_url(url, crate::env_var)?;
        let explain = |error: ureq::Error| match &proxy {
            Some(proxy) => {
                Error::Unreachable(format!("{error}, by way of the proxy {}:{}", proxy.host(), proxy.port()))
            }
            None => Error::Unreachable(error.to_string()),
        };
        let is_hub = url.origin() == self.url("")?.origin();
        let mut waited = 0;
        loop {
            let mut request = self.agent.get(url.as_str()).config().proxy(proxy.clone()).build();
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("Authorization", format!("Bearer {}", token.trim()));
            }
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            let response = request.call().map_err(explain)?;
            let asked = seconds_to_wait(&response);
            // Exponential backoff: each wait is at least as long as all earlier waits together.
            let seconds = asked.unwrap_or(0).max(waited).max(1);
            match (response.status(), seconds <= MAX_WAIT_SECONDS - waited) {
                (StatusCode::TOO_MANY_REQUESTS, true) => {}
                (StatusCode::TOO_MANY_REQUESTS, false) => return Err(Error::RateLimited(seconds)),
                (StatusCode::SERVICE_UNAVAILABLE, true) if asked.is_some() => {}
                _ => return Ok(response),
            }
            progress::suspend(|| log::warn!("the hub is limiting requests, so waiting {seconds} s"));
            std::thread::sleep(Duration::from_secs(seconds));
            waited += seconds;
        }
    }
}

/// The wait that the server asks for, in `Retry-After` or in the hub's own `RateLimit: "api";r=0;t=55`.
fn seconds_to_wait(response: &Response<Body>) -> Option<u64> {
    let reset = header(response, "ratelimit")
        .and_then(|limits| limits.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    header(response, "retry-after").into_iter().chain(reset).find_map(|seconds| seconds.trim().parse().ok())
}

/// Resolves a link or a redirect in the response to `base`.
fn join(base: &Url, link: &str) -> Result<Url> {
    base.join(link).map_err(|error| Error::BadResponse(format!("{link:.200?}: {error}")))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn next_page(response: &Response<Body>) -> Option<&str> {
    let link = header(response, "link")?.split(',').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('<')?.1.split_once('>')?.0)
}

fn json<T: DeserializeOwned>(mut response: Response<Body>) -> Result<T> {
    let bytes = response.body_mut().read_to_vec().map_err(|error| Error::Unreachable(error.to_string()))?;
    serde_json::from_slice(&bytes).map_err(|error| Error::BadResponse(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_escaped_and_kept_under_the_endpoint() {
        let url = Client::new("http://mirror.example/hub/", None).url("o/r/a b#1?%é.gguf").unwrap();
        assert_eq!(url.as_str(), "http://mirror.example/hub/o/r/a%20b%231%3F%25%C3%A9.gguf");
        assert!(Client::new("mirror.example:80", None).url("o/r").is_err());
    }
}
