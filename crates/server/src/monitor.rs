//! What the engine is doing and has done, for `/slots` and `/metrics`.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use serde_json::Value;
use shohin_engine::{Event, Finish, MissReason, Scope, Summary};

type Seconds = Counter<f64, AtomicU64>;
type Rate = Gauge<f64, AtomicU64>;

/// A place for a running request, and the last request that had it.
#[derive(Clone, Default)]
pub struct Slot {
    pub is_busy: bool,
    /// The name of its model.
    pub model: String,
    /// That request's key and salt.
    pub scope: Scope,
    pub settings: Value,
    pub summary: Option<Summary>,
}

pub struct Monitor {
    /// As many as have ever been busy at once.
    slots: Mutex<Vec<Slot>>,
    registry: Registry,
    read_tokens: Counter,
    read_seconds: Seconds,
    read_rate: Rate,
    cached_tokens: Counter,
    cache_hits: Counter,
    generated_tokens: Counter,
    generated_seconds: Seconds,
    generated_rate: Rate,
    drafted_tokens: Counter,
    accepted_tokens: Counter,
    steps: Counter,
    requests: Counter,
    cancelled: Counter,
    failed: Counter,
    dropped_lines: Counter,
    running: Gauge,
    waiting: Gauge,
    queue_time: Histogram,
    first_token_time: Histogram,
    token_time: Histogram,
    request_time: Histogram,
}

fn add<M: Metric + Clone>(registry: &mut Registry, metric: M, name: &str, help: &str) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Monitor {
    /// Where llama-server has a metric, it has that name, so that dashboards carry over.
    pub fn new() -> Self {
        let mut registry = Registry::default();
        let r = &mut registry;
        let times = || Histogram::new(exponential_buckets(0.001, 2.0, 22));
        Self {
            slots: Mutex::default(),
            read_tokens: add(r, Counter::default(), "llamacpp:prompt_tokens", "Prompt tokens read"),
            read_seconds: add(r, Seconds::default(), "llamacpp:prompt_seconds", "Time on prompts"),
            read_rate: add(
                r,
                Rate::default(),
                "llamacpp:prompt_tokens_seconds",
                "Mean prompt tokens a second",
            ),
            cached_tokens: add(r, Counter::default(), "shohin:cached_prompt_tokens", "Prompt tokens reused"),
            cache_hits: add(r, Counter::default(), "shohin:cache_hits", "Requests that reused any"),
            generated_tokens: add(r, Counter::default(), "llamacpp:tokens_predicted", "Tokens generated"),
            generated_seconds: add(
                r,
                Seconds::default(),
                "llamacpp:tokens_predicted_seconds",
                "Time on answers",
            ),
            generated_rate: add(
                r,
                Rate::default(),
                "llamacpp:predicted_tokens_seconds",
                "Mean generated tokens a second",
            ),
            drafted_tokens: add(
                r,
                Counter::default(),
                "llamacpp:spec_decode_num_draft_tokens",
                "Guesses checked",
            ),
            accepted_tokens: add(
                r,
                Counter::default(),
                "llamacpp:spec_decode_num_accepted_tokens",
                "Guesses accepted",
            ),
            steps: add(r, Counter::default(), "llamacpp:n_decode", "Steps of the model"),
            requests: add(r, Counter::default(), "shohin:requests", "Requests ended"),
            cancelled: add(r, Counter::default(), "shohin:requests_cancelled", "Those whose client left"),
            failed: add(r, Counter::default(), "shohin:requests_failed", "Those that failed"),
            dropped_lines: add(
                r,
                Counter::default(),
                "shohin:log_lines_dropped",
                "Lines that the log had no room for",
            ),
            running: add(r, Gauge::default(), "llamacpp:requests_processing", "Requests running"),
            waiting: add(r, Gauge::default(), "llamacpp:requests_deferred", "Requests waiting"),
            queue_time: add(r, times(), "shohin:queue_seconds", "From submission to start"),
            first_token_time: add(
                r,
                times(),
                "shohin:time_to_first_token_seconds",
                "From submission to the first token",
            ),
            token_time: add(
                r,
                times(),
                "shohin:time_per_output_token_seconds",
                "Each answer's mean time for a token",
            ),
            request_time: add(r, times(), "shohin:request_seconds", "From submission to end"),
            registry,
        }
    }

    pub fn slots(&self) -> MutexGuard<'_, Vec<Slot>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The metrics as OpenMetrics text, for engines that have taken so many steps and a log that has dropped so many lines.
    pub fn encode(&self, steps: u64, dropped_lines: u64) -> String {
        self.dropped_lines.inc_by(dropped_lines.saturating_sub(self.dropped_lines.get()));
        self.steps.inc_by(steps.saturating_sub(self.steps.get()));
        let rate = |tokens: &Counter, seconds: &Seconds| {
            if seconds.get() > 0.0 { tokens.get() as f64 / seconds.get() } else { 0.0 }
        };
        self.read_rate.set(rate(&self.read_tokens, &self.read_seconds));
        self.generated_rate.set(rate(&self.generated_tokens, &self.generated_seconds));
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }

    /// Starts to follow a request that has these `settings`.
    pub fn watch(self: &Arc<Self>, model: &str, settings: Value, scope: Scope) -> Watch {
        self.waiting.inc();
        Watch {
            monitor: self.clone(),
            model: model.to_owned(),
            settings,
            scope,
            submitted: Instant::now(),
            status: Status::Waiting,
            has_started: false,
            has_token: false,
        }
    }

    fn count(&self, summary: &Summary) {
        let counts = [
            (&self.read_tokens, summary.read_tokens),
            (&self.cached_tokens, summary.reused_tokens),
            (&self.cache_hits, summary.reused_tokens.min(1)),
            (&self.generated_tokens, summary.generated_tokens),
            (&self.drafted_tokens, summary.drafted_tokens),
            (&self.accepted_tokens, summary.accepted_tokens),
            (&self.cancelled, (summary.finish == Finish::Cancelled).into()),
        ];
        for (counter, count) in counts {
            counter.inc_by(count as u64);
        }
        self.read_seconds.inc_by(summary.prompt_time.as_secs_f64());
        self.generated_seconds.inc_by(summary.generation_time.as_secs_f64());
        if summary.generation_rate() > 0.0 {
            self.token_time.observe(1.0 / summary.generation_rate());
        }
    }
}

/// A suffix for the log's line about a cache miss; empty if nothing would help.
fn remedy(reason: MissReason) -> &'static str {
    match reason {
        MissReason::Disabled => "; start without --no-cache-prompt or --cache-ram 0",
        MissReason::OptedOut => "; leave out \"cache_prompt\": false",
        MissReason::Diverged { .. } => "; put what changes at the end of the prompt (-v shows what differs)",
        MissReason::Evicted => "; raise --cache-ram, or keep them on disk with --cache-dir",
        MissReason::Preempted => "; raise --cache-ram",
        _ => "",
    }
}

enum Status {
    Waiting,
    /// With the index of its slot.
    Running(usize),
    Gone,
}

/// Follows one request.
pub struct Watch {
    monitor: Arc<Monitor>,
    model: String,
    settings: Value,
    scope: Scope,
    submitted: Instant,
    status: Status,
    has_started: bool,
    has_token: bool,
}

impl Watch {
    pub fn note(&mut self, event: &Event) {
        let elapsed = self.submitted.elapsed().as_secs_f64();
        match event {
            Event::Progress(summary) => {
                if matches!(self.status, Status::Waiting) {
                    self.start(elapsed);
                }
                self.show(summary);
                return;
            }
            Event::Preempted => {
                self.leave();
                self.monitor.waiting.inc();
                self.status = Status::Waiting;
                return;
            }
            Event::Token(_) if !std::mem::replace(&mut self.has_token, true) => {
                return self.monitor.first_token_time.observe(elapsed);
            }
            Event::Token(_) | Event::PromptScores(_) | Event::States(_) => return,
            Event::Done(summary) => {
                if let Some(miss) = summary.cache_miss {
                    log::info!("{miss}{}", remedy(miss.reason));
                }
                log::info!("{summary}");
                self.show(summary);
                self.monitor.count(summary);
            }
            Event::Failed(_) => _ = self.monitor.failed.inc(),
        }
        self.monitor.requests.inc();
        self.monitor.request_time.observe(elapsed);
        self.leave();
    }

    fn start(&mut self, elapsed: f64) {
        self.leave();
        if !std::mem::replace(&mut self.has_started, true) {
            self.monitor.queue_time.observe(elapsed);
        }
        self.monitor.running.inc();
        let mut slots = self.monitor.slots();
        let index = slots.iter().position(|slot| !slot.is_busy).unwrap_or_else(|| {
            slots.push(Slot::default());
            slots.len() - 1
        });
        slots[index] = Slot {
            is_busy: true,
            model: self.model.clone(),
            scope: self.scope,
            settings: self.settings.clone(),
            summary: None,
        };
        self.status = Status::Running(index);
    }

    fn show(&self, summary: &Summary) {
        if let Status::Running(index) = self.status {
            self.monitor.slots()[index].summary = Some(summary.clone());
        }
    }

    fn leave(&mut self) {
        match std::mem::replace(&mut self.status, Status::Gone) {
            Status::Waiting => _ = self.monitor.waiting.dec(),
            Status::Running(slot) => {
                self.monitor.running.dec();
                self.monitor.slots()[slot].is_busy = false;
            }
            Status::Gone => {}
        }
    }
}

/// A request that was refused gets no last event, so it leaves here.
impl Drop for Watch {
    fn drop(&mut self) {
        self.leave();
    }
}
