//! A hub on loopback that behaves like the public one: it lists files in pages, and sends downloads
//! to another port.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use sha2::Digest;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE_FILES: usize = 3;

#[derive(Default)]
pub struct State {
    pub repo: String,
    pub files: Vec<(String, Vec<u8>)>,
    pub required_token: Option<String>,
    /// For each coming download, the bytes after which to hang up.
    pub cuts: Vec<usize>,
    pub corrupts: bool,
    pub ignores_ranges: bool,
    pub lists_only_the_branch: bool,
    /// For each coming request, the header of a 429, or `None` to answer it.
    pub limits: Vec<Option<&'static str>>,
    /// No download is answered until this many have been requested.
    pub awaited_downloads: usize,
    /// The requests to the download server: the file, the offset, and whether a token was sent.
    pub downloads: Vec<(String, usize, bool)>,
    api_url: String,
    pub storage_url: String,
}

pub struct MockHub(Arc<Mutex<State>>);

struct Request {
    path: String,
    from: usize,
    token: Option<String>,
}

/// The status with any headers, the body, and the number of body bytes to send before hanging up.
type Reply = (String, Vec<u8>, usize);

impl MockHub {
    pub fn start(repo: &str, files: Vec<(String, Vec<u8>)>) -> Self {
        let hub = Self(Arc::new(Mutex::new(State { repo: repo.into(), files, ..State::default() })));
        let urls = [State::api as fn(&mut State, Request) -> Reply, State::storage].map(|answer| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let state = hub.0.clone();
            let url = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || {
                let mut held = Vec::new();
                for client in listener.incoming().flatten() {
                    let request = read_request(&client);
                    let mut state = state.lock().unwrap();
                    held.push((client, state.limit().unwrap_or_else(|| answer(&mut state, request))));
                    if held.last().is_some_and(|(_, reply)| reply.0.starts_with('2'))
                        && (1..state.awaited_downloads).contains(&state.downloads.len())
                    {
                        continue;
                    }
                    drop(state);
                    for (mut client, (head, body, cut)) in held.drain(..) {
                        let head = format!(
                            "HTTP/1.1 {head}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                            body.len()
                        );
                        let _ = client.write_all(&[head.as_bytes(), &body[..cut.min(body.len())]].concat());
                    }
                }
            });
            url
        });
        let mut state = hub.state();
        [state.api_url, state.storage_url] = urls;
        drop(state);
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn url(&self) -> String {
        self.state().api_url.clone()
    }
}

fn read_request(client: &TcpStream) -> Request {
    let lines: Vec<_> =
        BufReader::new(client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| {
        lines.iter().find_map(|line| line.to_lowercase().strip_prefix(start).map(str::to_owned))
    };
    Request {
        path: lines[0].split(' ').nth(1).unwrap().into(),
        from: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        token: header("authorization: bearer "),
    }
}

pub fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn describe((path, bytes): &(String, Vec<u8>)) -> Value {
    let git_hash = hex(&sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()));
    let mut entry = json!({"type": "file", "path": path, "size": bytes.len(), "oid": git_hash});
    if !path.ends_with(".json") {
        entry["lfs"] = json!({"oid": hex(&sha2::Sha256::digest(bytes))});
    }
    entry
}

impl State {
    fn limit(&mut self) -> Option<Reply> {
        let header = (!self.limits.is_empty()).then(|| self.limits.remove(0))??;
        Some((format!("429 Too Many Requests\r\n{header}"), Vec::new(), 0))
    }

    fn api(&mut self, Request { path, token, .. }: Request) -> Reply {
        let api = format!("/api/models/{}", self.repo);
        let tree = format!("{api}/tree/{}", if self.lists_only_the_branch { "main" } else { COMMIT });
        let (head, body) = if self.required_token.is_some() && token != self.required_token {
            ("401 Unauthorized".into(), Value::Null)
        } else if path == format!("{api}/revision/main") {
            ("200 OK".into(), json!({"sha": COMMIT}))
        } else if let Some(query) = path.strip_prefix(&format!("{tree}?")) {
            let first: usize = query.strip_prefix("cursor=").map_or(0, |cursor| cursor.parse().unwrap());
            let link =
                format!("\r\nLink: <{}{tree}?cursor={}>; rel=\"next\"", self.api_url, first + PAGE_FILES);
            let head = format!("200 OK{}", if first + PAGE_FILES < self.files.len() { &link } else { "" });
            (head, self.files[first..].iter().take(PAGE_FILES).map(describe).collect())
        } else if path.starts_with(&format!("{api}/")) {
            ("404 Not Found".into(), Value::Null)
        } else if let Some(file) = path.strip_prefix(&format!("/{}/resolve/{COMMIT}/", self.repo)) {
            (format!("307 Temporary Redirect\r\nLocation: /moved/{file}"), Value::Null)
        } else if let Some(file) = path.strip_prefix("/moved/") {
            (format!("302 Found\r\nLocation: {}/{file}", self.storage_url), Value::Null)
        } else {
            ("403 Forbidden".into(), Value::Null)
        };
        (head, body.to_string().into(), usize::MAX)
    }

    fn storage(&mut self, Request { path, from, token }: Request) -> Reply {
        let (name, bytes) = self.files.iter().find(|(name, _)| *name == path[1..]).unwrap();
        self.downloads.push((name.clone(), from, token.is_some()));
        let from = if self.ignores_ranges { 0 } else { from };
        let mut body = bytes[from..].to_vec();
        body[0] ^= u8::from(self.corrupts);
        let cut = if self.cuts.is_empty() { usize::MAX } else { self.cuts.remove(0) };
        ((if from > 0 { "206 Partial Content" } else { "200 OK" }).into(), body, cut)
    }
}
