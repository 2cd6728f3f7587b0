//! The log: one line for each message, on standard error and optionally in a file.
//!
//! `tracing-subscriber` would not replace this. Its non-blocking writer is a further crate, which does not report
//! dropped lines in the log. The line format, the switch to non-blocking writes and the bounded flush would still be
//! written here, and the build would take longer.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::line_queue::LineQueue;

/// How long the program waits at exit for queued lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(250);

struct Logger;

static LOG_FILE: OnceLock<File> = OnceLock::new();
/// A queue for standard error and one for any log file. They exist only after [`make_non_blocking`].
static QUEUES: OnceLock<Vec<LineQueue>> = OnceLock::new();

/// Appends all further lines to the file at `path` too.
pub fn copy_to(path: &Path) -> Result<()> {
    let file = File::options()
        .append(true)
        .create(true)
        .open(path)
        .with_context(|| format!("cannot write the log to {}", path.display()))?;
    LOG_FILE.get_or_init(|| file);
    Ok(())
}

pub fn install(level: LevelFilter) {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(level);
    }
}

/// Makes logging non-blocking, since the log may be a pipe that nobody reads. Returns the counter of dropped lines.
pub fn make_non_blocking() -> io::Result<Arc<AtomicU64>> {
    let dropped = Arc::<AtomicU64>::default();
    let copy = LOG_FILE.get().map(|file| LineQueue::start(file, dropped.clone())).transpose()?;
    let queues = copy.into_iter().chain([LineQueue::start(io::stderr(), dropped.clone())?]).collect();
    QUEUES.get_or_init(|| queues);
    // The default panic hook blocks on standard error. The fuzzer keeps its own hook, which reports the crash.
    if cfg!(not(fuzzing)) {
        std::panic::set_hook(Box::new(|panic| {
            let thread = std::thread::current();
            log::error!(
                "{} {panic}\n{}",
                thread.name().unwrap_or("a thread"),
                std::backtrace::Backtrace::capture()
            );
        }));
    }
    Ok(dropped)
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("shohin")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        let line = format!("{label}{}\n", record.args());
        if let Some(queues) = QUEUES.get() {
            return queues.iter().for_each(|queue| queue.push(line.clone()));
        }
        // There is nowhere to report that a write failed.
        let _ = io::stderr().write_all(line.as_bytes());
        if let Some(mut file) = LOG_FILE.get() {
            let _ = file.write_all(line.as_bytes());
        }
    }

    fn flush(&self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        QUEUES.get().into_iter().flatten().for_each(|queue| queue.flush(deadline));
    }
}
