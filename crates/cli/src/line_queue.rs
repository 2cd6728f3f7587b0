//! A bounded queue of lines that a background thread writes out. When the queue is full, new lines are dropped.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

const QUEUED_LINES: usize = 1024;

pub struct LineQueue {
    lines: SyncSender<String>,
    counts: Arc<Counts>,
    /// The total of dropped lines, shared by all queues.
    dropped: Arc<AtomicU64>,
}

#[derive(Default)]
struct Counts {
    /// The lines that are queued or being written.
    unwritten: AtomicU64,
    /// The dropped lines that no warning in the output has counted yet.
    unreported: AtomicU64,
}

impl LineQueue {
    pub fn start(mut out: impl Write + Send + 'static, dropped: Arc<AtomicU64>) -> io::Result<Self> {
        let (lines, queued) = mpsc::sync_channel::<String>(QUEUED_LINES);
        let counts = Arc::<Counts>::default();
        let shared = counts.clone();
        let write_all = move || {
            for line in queued {
                // There is nowhere to report that a write failed.
                let _ = out.write_all(line.as_bytes());
                if let missed @ 1.. = shared.unreported.swap(0, Relaxed) {
                    let _ = out.write_all(
                        format!("warning: the log was not being read, so {missed} lines were dropped\n")
                            .as_bytes(),
                    );
                }
                shared.unwritten.fetch_sub(1, Relaxed);
            }
        };
        thread::Builder::new().name("shohin-log".to_owned()).spawn(write_all)?;
        Ok(Self { lines, counts, dropped })
    }

    /// Queues `line`, or drops it if the queue is full. Never blocks.
    pub fn push(&self, line: String) {
        self.counts.unwritten.fetch_add(1, Relaxed);
        if self.lines.try_send(line).is_err() {
            self.counts.unwritten.fetch_sub(1, Relaxed);
            self.counts.unreported.fetch_add(1, Relaxed);
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Waits for what is queued to be written, but not past `deadline`.
    pub fn flush(&self, deadline: Instant) {
        while self.counts.unwritten.load(Relaxed) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
