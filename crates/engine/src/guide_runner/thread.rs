//! A thread for one request's guide, throttled to a share of CPU time.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::worker::{CancelHandle, Command, GuideWorker, Reply};
use crate::Error;

/// All guides together may use 1/`TIME_SHARE` of the time, since they compete with the model for cores.
const TIME_SHARE: u32 = 4;
/// How much unused share a guide can save up, for bursts such as compiling a tool's schema.
const MAX_BURST: Duration = Duration::from_secs(1);

/// Dropping it stops the work, and does not wait for the thread.
pub struct GuideThread {
    commands: Sender<Command>,
    /// Each reply comes with the time that it took.
    replies: Receiver<(Reply, Duration)>,
    cancel_handle: CancelHandle,
    timeout: Duration,
    /// When to stop waiting for the reply to the last command.
    deadline: Instant,
    /// Time spent that has not been added to `throttled_until` yet.
    uncounted_time: Duration,
    /// When the guide will be back within its share.
    throttled_until: Instant,
}

impl GuideThread {
    pub fn spawn(mut worker: GuideWorker, timeout: Duration) -> io::Result<Self> {
        let (commands, received) = mpsc::channel();
        let (reply_sender, replies) = mpsc::channel();
        let cancel_handle = worker.cancel_handle.clone();
        let work = move || {
            for command in received {
                let start = Instant::now();
                let reply = worker.execute(command);
                if reply_sender.send((reply, start.elapsed())).is_err() {
                    break;
                }
            }
        };
        thread::Builder::new().name("shohin-guide".to_owned()).spawn(work)?;
        let now = Instant::now();
        Ok(Self {
            commands,
            replies,
            cancel_handle,
            timeout,
            deadline: now,
            uncounted_time: Duration::ZERO,
            throttled_until: earliest(now),
        })
    }

    pub fn send(&mut self, command: Command) {
        self.deadline = Instant::now() + self.timeout;
        // If the thread has died, `receive` says so.
        let _ = self.commands.send(command);
    }

    /// The next reply, or `None` if the last command's deadline passes first.
    pub fn receive(&mut self) -> crate::Result<Option<Reply>> {
        match self.replies.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
            Ok((reply, time)) => {
                self.uncounted_time += time;
                Ok(Some(reply))
            }
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                Err(Error::Step("the grammar's thread has failed".to_owned()))
            }
        }
    }

    /// How long the guide must pause to stay within its share, when `guides` are running.
    pub fn throttle_delay(&mut self, guides: usize) -> Duration {
        let now = Instant::now();
        let cost = std::mem::take(&mut self.uncounted_time) * TIME_SHARE * guides as u32;
        self.throttled_until = self.throttled_until.max(earliest(now)) + cost;
        self.throttled_until.saturating_duration_since(now)
    }

    pub fn reset_throttle(&mut self) {
        self.throttled_until = self.throttled_until.min(Instant::now());
    }
}

fn earliest(now: Instant) -> Instant {
    now.checked_sub(MAX_BURST).unwrap_or(now)
}

impl Drop for GuideThread {
    fn drop(&mut self) {
        self.cancel_handle.cancel();
    }
}
