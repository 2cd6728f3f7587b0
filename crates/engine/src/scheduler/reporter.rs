//! Reports to a request's listener, and keeps the request's counts and times.

use std::time::Duration;

use super::misses::CacheLookup;
use super::slots::QueueSlot;
use crate::{Clock, Event, Finish, GeneratedToken, Result, Summary};

pub struct Reporter {
    /// The counts so far. The times, the cache miss and the reason for finishing are filled in when it is reported.
    pub summary: Summary,
    /// `None` until the request has started.
    pub cache_lookup: Option<CacheLookup>,
    /// The tokens that were run again after a preemption.
    pub recomputed_tokens: usize,
    listener: Box<dyn FnMut(Event) + Send>,
    pub slot: QueueSlot,
    clock: Clock,
    started_at: Option<Duration>,
    first_token_at: Option<Duration>,
}

impl Reporter {
    pub fn new(seed: u64, listener: Box<dyn FnMut(Event) + Send>, slot: QueueSlot, clock: Clock) -> Self {
        let summary = Summary {
            finish: Finish::Cancelled,
            seed,
            reused_tokens: 0,
            diverged_at: None,
            cache_miss: None,
            read_tokens: 0,
            prompt_time: Duration::ZERO,
            generated_tokens: 0,
            generation_time: Duration::ZERO,
            drafted_tokens: 0,
            accepted_tokens: 0,
        };
        Self {
            summary,
            cache_lookup: None,
            recomputed_tokens: 0,
            listener,
            slot,
            clock,
            started_at: None,
            first_token_at: None,
        }
    }

    /// Starts the clock. Time in the queue does not count.
    pub fn start(&mut self) {
        self.started_at.get_or_insert_with(|| self.clock.now());
    }

    pub fn report(&mut self, event: Event) {
        (self.listener)(event);
    }

    pub fn report_progress(&mut self) {
        self.report(Event::Progress(self.timed_summary()));
    }

    pub fn report_token(&mut self, token: GeneratedToken) {
        self.summary.generated_tokens += 1;
        self.first_token_at.get_or_insert_with(|| self.clock.now());
        self.report(Event::Token(token));
    }

    /// Sends the last event.
    pub fn close(mut self, outcome: Result<Finish>) {
        let summary = self.timed_summary();
        // The queue slot is freed first, since the listener may submit again at once.
        drop(self.slot);
        (self.listener)(
            outcome.map_or_else(Event::Failed, |finish| Event::Done(Summary { finish, ..summary })),
        );
    }

    fn timed_summary(&self) -> Summary {
        let now = self.clock.now();
        let first_token_at = self.first_token_at.unwrap_or(now);
        let prompt_time = first_token_at - self.started_at.unwrap_or(now);
        let cache_miss =
            self.cache_lookup.as_ref().and_then(|lookup| lookup.miss(&self.summary, self.recomputed_tokens));
        Summary { cache_miss, prompt_time, generation_time: now - first_token_at, ..self.summary.clone() }
    }
}
