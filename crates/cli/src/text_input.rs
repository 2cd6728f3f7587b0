//! Text from a file or a pipe.

use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use shohin_formats::{decode_text, decode_verbatim};

/// How long to wait for standard input before warning. A script may pass on a pipe that nothing ever writes to.
const WARN_AFTER: Duration = Duration::from_secs(1);

/// The text of a file, or of standard input for `-`. Line breaks become `\n`, and as in llama.cpp a
/// final one is dropped.
pub fn read(path: &Path) -> Result<String> {
    let text = read_with(path, decode_text)?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

/// Like [`read`], but leaves line breaks unchanged.
pub fn read_verbatim(path: &Path) -> Result<String> {
    read_with(path, decode_verbatim)
}

pub fn is_stdin(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd/0"].iter().any(|name| path == *name)
}

fn read_with(path: &Path, decode: fn(&[u8]) -> Result<String, String>) -> Result<String> {
    let (bytes, name) = if is_stdin(path) {
        (read_stdin(), "standard input".to_owned())
    } else {
        (std::fs::read(path), path.display().to_string())
    };
    let text = bytes.map_err(Into::into).and_then(|bytes| decode(&bytes).map_err(|fault| anyhow!(fault)));
    text.with_context(|| format!("cannot read {name}"))
}

/// Reads standard input to its end. There is no timeout, because a slow writer's text must not be lost.
fn read_stdin() -> io::Result<Vec<u8>> {
    let (reading, done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            if done.recv_timeout(WARN_AFTER) == Err(RecvTimeoutError::Timeout) && !io::stdin().is_terminal() {
                log::warn!(
                    "waiting for the end of standard input; if it has nothing to send, add </dev/null"
                );
            }
        });
        let mut bytes = Vec::new();
        let read = io::stdin().read_to_end(&mut bytes);
        drop(reading);
        read.map(|_| bytes)
    })
}
