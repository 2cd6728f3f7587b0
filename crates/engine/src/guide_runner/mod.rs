//! Runs a request's [`Guide`], its grammar, without delaying the other requests.
//!
//! A client's grammar can take any amount of time for one token. So each guide runs on a thread of its own, and the
//! engine waits for it only briefly. A request whose guide is late skips steps, and a draft whose guide is late ends
//! there. Neither changes a token.

mod thread;
mod worker;

use std::time::Duration;

use shohin_text::Guide;

use self::thread::GuideThread;
pub use self::worker::Constraint;
use self::worker::{Command, GuideWorker, Reply};
use crate::{Error, Result, Token};

/// The engine's side of a request's guide.
pub struct GuideRunner {
    executor: Executor,
    /// The constraint on the next token, from when it is computed until that token is sampled.
    next: Option<Result<Constraint>>,
    /// The token that must follow the draft so far, if any must.
    forced: Option<Token>,
}

enum Executor {
    /// Runs the guide on the caller's thread, for platforms without threads.
    Inline(Box<GuideWorker>),
    Thread(GuideThread),
}

impl GuideRunner {
    /// With a `timeout`, the guide gets a thread and is waited for at most that long.
    pub fn start(guide: Guide, timeout: Option<Duration>) -> Result<Self> {
        let worker = GuideWorker::new(guide);
        let executor =
            match timeout {
                None => Executor::Inline(worker.into()),
                Some(timeout) => Executor::Thread(GuideThread::spawn(worker, timeout).map_err(|error| {
                    Error::Step(format!("cannot start a thread for the grammar: {error}"))
                })?),
            };
        let mut guide_runner = Self { executor, next: None, forced: None };
        guide_runner.request_constraint(Command::Begin);
        Ok(guide_runner)
    }

    /// Whether the next token's constraint is known. Waits for it until the timeout.
    pub fn is_ready(&mut self) -> bool {
        while self.next.is_none()
            && let Executor::Thread(thread) = &mut self.executor
        {
            match thread.receive() {
                Ok(Some(reply)) => self.store_reply(reply),
                Ok(None) => break,
                Err(error) => self.next = Some(Err(error)),
            }
        }
        self.next.is_some()
    }

    /// The constraint on the token that is about to be sampled. It must be [ready](Self::is_ready).
    pub fn take_constraint(&mut self) -> Result<Constraint> {
        self.next.take().expect("a request gets rows only when its guide is ready")
    }

    /// Accepts `token`, and starts computing the constraint on the next.
    pub fn advance(&mut self, token: Token) {
        self.request_constraint(Command::Advance(token));
    }

    /// The token that must follow the draft so far, if any must.
    pub fn forced(&self) -> Option<Token> {
        self.forced
    }

    /// Extends the draft by `token`, and says whether that is known to be allowed. If not, the draft must end.
    pub fn advance_draft(&mut self, token: Token) -> bool {
        let reply = match &mut self.executor {
            Executor::Inline(worker) => Some(worker.execute(Command::CheckDraft(token))),
            Executor::Thread(thread) => {
                thread.send(Command::CheckDraft(token));
                thread.receive().ok().flatten()
            }
        };
        let Some(Reply::Allowed(forced)) = reply else { return false };
        self.forced = forced;
        true
    }

    /// How long the request must pause to keep its guide within its share of CPU time, when `guides` are running.
    pub fn throttle_delay(&mut self, guides: usize) -> Duration {
        match &mut self.executor {
            Executor::Inline(_) => Duration::ZERO,
            Executor::Thread(thread) => thread.throttle_delay(guides),
        }
    }

    pub fn reset_throttle(&mut self) {
        if let Executor::Thread(thread) = &mut self.executor {
            thread.reset_throttle();
        }
    }

    fn request_constraint(&mut self, command: Command) {
        match &mut self.executor {
            Executor::Inline(worker) => {
                let reply = worker.execute(command);
                self.store_reply(reply);
            }
            Executor::Thread(thread) => thread.send(command),
        }
    }

    /// Stores a constraint. A reply about a draft token that arrives here has timed out, and is dropped.
    fn store_reply(&mut self, reply: Reply) {
        if let Reply::Next(next) = reply {
            self.forced = next.as_ref().ok().and_then(|next| next.forced);
            self.next = Some(next.map_err(Error::from));
        }
    }
}
