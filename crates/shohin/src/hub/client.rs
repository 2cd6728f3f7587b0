//! The hub's HTTP interface.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{Error, Result};
use crate::progress;

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_PAGES: usize = 100;
/// For one request to a server that limits its rate.
const MAX_WAIT_SECONDS: u64 = 60;

pub struct Client {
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

impl Client {
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        #[cfg(feature = "ring")]
        #[expect(deprecated, reason = "it has no post-quantum key exchange, but runs on any processor")]
        let provider = rustls::crypto::ring::default_provider();
        #[cfg(not(feature = "ring"))]
        let provider = rustls_graviola::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("shohin/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(Duration::from_secs(10)))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(120)))
            // This ends a stalled download. One that is merely long resumes where it was.
            .timeout_recv_body(Some(Duration::from_secs(120)));
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').to_owned(), token }
    }

    pub fn list(&self, repo: &str) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let api = format!("{}/api/models/{repo}", self.endpoint);
        let Revision { sha: commit } = json(self.get(repo, format!("{api}/revision/main"), 0)?)?;
        if !is_hash(&commit) {
            return Err(Error::BadAnswer(format!("{commit:.80?} is not a commit")));
        }
        let files_at = |revision: &str| self.all_pages(repo, format!("{api}/tree/{revision}?recursive=true"));
        let mut files = match files_at(&commit) {
            // A mirror's listings can lag behind. A file that has changed since then fails its checksum.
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

    fn all_pages(&self, repo: &str, mut url: String) -> Result<Vec<RemoteFile>> {
        let mut files = Vec::new();
        for _ in 0..MAX_LISTING_PAGES {
            let response = self.get(repo, url, 0)?;
            let next = next_page(&response);
            files.extend(json::<Vec<RemoteFile>>(response)?);
            let Some(next) = next else { return Ok(files) };
            url = next;
        }
        Err(Error::BadAnswer(format!("the listing has over {MAX_LISTING_PAGES} pages")))
    }

    /// A file's bytes, and the offset they start at: `from`, or 0 if the server will not resume.
    pub fn read(&self, listing: &Listing, file: &RemoteFile, from: u64) -> Result<(impl Read + use<>, u64)> {
        let escape = |byte: u8| match byte {
            b'-' | b'_' | b'.' | b'/' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => {
                char::from(byte).to_string()
            }
            _ => format!("%{byte:02X}"),
        };
        let path: String = file.path.bytes().map(escape).collect();
        let url = format!("{}/{}/resolve/{}/{path}", self.endpoint, listing.repo, listing.commit);
        let response = self.get(&listing.repo, url, from)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    /// Follows redirects itself, so that the token goes to the hub and to no other server.
    fn get(&self, repo: &str, mut url: String, from: u64) -> Result<Response<Body>> {
        for _ in 0..MAX_REDIRECTS {
            if url.starts_with("https:") && !cfg!(feature = "ring") && !graviola::util::is_cpu_supported() {
                return Err(Error::NoTls);
            }
            let response = self.get_patiently(&url, from)?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200..300, _) => return Ok(response),
                (300..400, Some(path)) if path.starts_with('/') => url = origin(&url) + path,
                (300..400, Some(elsewhere)) => url = elsewhere.to_owned(),
                (status @ (408 | 500..), _) => {
                    return Err(Error::Unreachable(format!("HTTP {status}")));
                }
                (status, _) => return Err(Error::Refused { repo: repo.to_owned(), status }),
            }
        }
        Err(Error::BadAnswer("too many redirects".to_owned()))
    }

    /// Waits out a rate limit, if it is short.
    fn get_patiently(&self, url: &str, from: u64) -> Result<Response<Body>> {
        let mut waited = 0;
        loop {
            let mut request = self.agent.get(url);
            if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
                request = request.header("Authorization", format!("Bearer {}", token.trim()));
            }
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            let response = request.call().map_err(|error| Error::Unreachable(error.to_string()))?;
            let asked = seconds_to_wait(&response);
            // Each wait is at least as long as all before it.
            let seconds = asked.unwrap_or(0).max(waited).max(1);
            match (response.status(), seconds <= MAX_WAIT_SECONDS - waited) {
                (StatusCode::TOO_MANY_REQUESTS, true) => {}
                (StatusCode::TOO_MANY_REQUESTS, false) => return Err(Error::RateLimited(seconds)),
                (StatusCode::SERVICE_UNAVAILABLE, true) if asked.is_some() => {}
                _ => return Ok(response),
            }
            progress::paused(|| log::warn!("the hub is limiting requests, so waiting {seconds} s"));
            std::thread::sleep(Duration::from_secs(seconds));
            waited += seconds;
        }
    }
}

/// From `Retry-After`, or from the hub's own `RateLimit: "api";r=0;t=55`.
fn seconds_to_wait(response: &Response<Body>) -> Option<u64> {
    let reset = header(response, "ratelimit")
        .and_then(|limits| limits.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    header(response, "retry-after").into_iter().chain(reset).find_map(|seconds| seconds.trim().parse().ok())
}

/// Scheme, host and port.
fn origin(url: &str) -> String {
    let parts =
        url.parse::<Uri>().map(Uri::into_parts).ok().and_then(|parts| parts.scheme.zip(parts.authority));
    parts.map_or_else(String::new, |(scheme, authority)| format!("{scheme}://{authority}"))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn next_page(response: &Response<Body>) -> Option<String> {
    let link = header(response, "link")?.split(',').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('<')?.1.split_once('>')?.0.to_owned())
}

fn json<T: DeserializeOwned>(mut response: Response<Body>) -> Result<T> {
    let bytes = response.body_mut().read_to_vec().map_err(|error| Error::Unreachable(error.to_string()))?;
    serde_json::from_slice(&bytes).map_err(|error| Error::BadAnswer(error.to_string()))
}
