//! Starting the binary.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use shohin_formats::BlockType;
use shohin_testkit::{GgufFile, TinyModel};
use tempfile::TempDir;

/// An object with the fields of both.
pub fn with(base: &Value, more: Value) -> Value {
    base.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect()
}

/// A folder to work in, which holds the hub cache and a small `model.gguf`.
pub struct Sandbox {
    folder: TempDir,
    pub variables: Vec<(&'static str, String)>,
    /// A command that the binary is started through.
    pub launcher: Vec<String>,
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self::with_model(&TinyModel::new(BlockType::Q2_0).gguf())
    }

    pub fn with_model(model: &GgufFile) -> Self {
        let folder = tempfile::tempdir().unwrap();
        model.write_in(folder.path());
        // No test may reach the real hub, or depend on whether there is a GPU.
        Self {
            folder,
            variables: vec![("HF_HUB_OFFLINE", "1".into()), ("SHOHIN_DEVICE", "cpu".into())],
            launcher: Vec::new(),
        }
    }

    pub fn use_hub(&mut self, url: String) {
        self.variables.retain(|(name, _)| *name != "HF_HUB_OFFLINE");
        self.variables.push(("HF_ENDPOINT", url));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    /// The system kills a process that writes past its limit on a file's size, or fails the write if a `trap` says so.
    #[cfg(unix)]
    pub fn limit_files(&mut self, trap: &str) {
        self.launch_after(&format!("{trap} ulimit -c 0; ulimit -f 20"));
    }

    /// Has the binary started by a shell that has run these commands.
    #[cfg(unix)]
    pub fn launch_after(&mut self, commands: &str) {
        let script = format!("{commands}; exec \"$0\" \"$@\"");
        self.launcher = ["/bin/sh", "-c", &script].map(String::from).to_vec();
    }

    pub fn spawn(&self, line: &str) -> Child {
        let words = [
            self.launcher.clone(),
            vec![env!("CARGO_BIN_EXE_shohin").to_owned()],
            shlex::split(line).unwrap(),
        ]
        .concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&self.folder);
        command
            .env_clear()
            // Windows opens no socket without it.
            .envs(std::env::var_os("SystemRoot").map(|folder| ("SystemRoot", folder)))
            .env("HF_HOME", self.path("hf"))
            .env("XDG_CACHE_HOME", self.path("cache"))
            .envs(self.variables.clone());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn run_with_input(&self, line: &str, input: &[u8]) -> Outcome {
        let mut child = self.spawn(line);
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { code: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn succeed(&self, line: &str) -> Outcome {
        let outcome = self.run_with_input(line, b"");
        assert_eq!(outcome.code, Some(0), "{line}: {}", outcome.stderr);
        outcome
    }

    /// The command must fail with a single line that has all these `words`.
    #[track_caller]
    pub fn assert_refused(&self, line: &str, words: &[&str]) {
        let Outcome { code, stderr, .. } = self.run_with_input(&format!("-q {line}"), b"");
        assert_eq!((code, stderr.lines().count()), (Some(1), 1), "{line}: {stderr}");
        assert!(words.iter().all(|word| stderr.contains(word)), "{line}: {stderr} lacks one of {words:?}");
    }

    pub fn serve(&self, flags: &str) -> Server {
        let (mut server, lines) = self.serve_unread(flags);
        server.later_log = Some(std::thread::spawn(move || lines.collect()));
        server
    }

    /// The server, and the rest of its log, which nobody is reading.
    pub fn serve_unread(&self, flags: &str) -> (Server, impl Iterator<Item = String> + Send + use<>) {
        let mut server = Server {
            child: self.spawn(&format!("serve --port 0 {flags}")),
            client: Client { url: String::new() },
            log: String::new(),
            later_log: None,
        };
        let mut lines = BufReader::new(server.child.stderr.take().unwrap()).lines().map(Result::unwrap);
        while server.url.is_empty() {
            let line = lines.next().unwrap_or_else(|| panic!("the server did not start: {}", server.log));
            server.client.url.extend(line.strip_prefix("listening on "));
            server.log += &(line + "\n");
        }
        (server, lines)
    }
}

pub struct Server {
    pub child: Child,
    client: Client,
    /// What it printed until it was ready.
    pub log: String,
    later_log: Option<std::thread::JoinHandle<Vec<String>>>,
}

impl Server {
    /// Ends it, and returns the lines it printed after it was ready.
    pub fn stop(mut self) -> Vec<String> {
        self.child.kill().unwrap();
        self.later_log.take().unwrap().join().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

pub struct Client {
    pub url: String,
}

impl Client {
    /// A POST if there is a body. Returns the status and the text.
    pub fn call(&self, route: &str, body: Option<&str>) -> (u16, String) {
        let agent: ureq::Agent =
            ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let url = format!("{}{route}", self.url);
        let mut response =
            body.map_or_else(|| agent.get(&url).call(), |body| agent.post(&url).send(body)).unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    /// The status line of the response to a DELETE.
    pub fn delete(&self, route: &str, headers: &str, body: &Value) -> String {
        read_all(self.open(&format!("DELETE {route}"), headers, &body.to_string()))
            .lines()
            .next()
            .unwrap()
            .to_owned()
    }

    /// The lines of one of Ollama's streams.
    #[track_caller]
    pub fn lines(&self, route: &str, body: &Value) -> Vec<Value> {
        let (status, text) = self.call(route, Some(&body.to_string()));
        assert_eq!(status, 200, "{text}");
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Each listed model's name and status.
    pub fn models(&self) -> Vec<String> {
        let describe = |model: &Value| {
            format!("{} {}", model["id"].as_str().unwrap(), model["status"]["value"].as_str().unwrap())
        };
        self.get("/models")["data"].as_array().unwrap().iter().map(describe).collect()
    }

    #[track_caller]
    pub fn post(&self, route: &str, body: &Value) -> Value {
        let (status, text) = self.call(route, Some(&body.to_string()));
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn get(&self, route: &str) -> Value {
        serde_json::from_str(&self.call(route, None).1).unwrap()
    }

    /// The data of each event; anything but JSON comes as a string.
    pub fn stream(&self, route: &str, body: &Value) -> Vec<Value> {
        let (_, text) = self.call(route, Some(&with(body, json!({"stream": true})).to_string()));
        let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
        data.map(|data| serde_json::from_str(data).unwrap_or_else(|_| data.into())).collect()
    }

    /// Sends a request with these very headers, and leaves the answer unread.
    pub fn open(&self, start: &str, headers: &str, body: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.url.trim_start_matches("http://")).unwrap();
        let host = if headers.contains("Host:") { "" } else { "Host: localhost\r\n" };
        write!(
            socket,
            "{start} HTTP/1.1\r\n{host}{headers}Connection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        socket
    }
}

#[cfg(unix)]
pub fn send_signal(child: &Child, name: &str) {
    let command = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
}

/// For what another process does in its own time.
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(start.elapsed().as_secs() < 300, "it never came about");
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

pub fn read_all(mut socket: impl Read) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}

/// Reads lines as far as the first that has `text`.
pub fn read_until(reader: &mut impl BufRead, text: &str) -> String {
    reader
        .lines()
        .map(Result::unwrap)
        .find(|line| line.contains(text))
        .unwrap_or_else(|| panic!("no {text} came"))
}
