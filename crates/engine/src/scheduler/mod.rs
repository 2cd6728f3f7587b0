//! Continuous batching: runs many requests through one model, a step at a time.
//!
//! A step has a row for every request that is decoding. If any request is in prefill, the step also has one chunk of a
//! prompt; otherwise it has draft tokens. No decision here can change a token, so any of them may depend on timing.

mod admission;
mod generator;
mod handle;
mod line_cutter;
mod misses;
mod pictures;
mod reporter;
mod reuse;
mod slots;
mod snapshot_policy;
mod task;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use self::generator::TokenLimit;
use self::handle::{Command, Submission};
pub use self::handle::{SchedulerHandle, Ticket};
use self::pictures::PictureEncoding;
pub use self::slots::QueueSlot;
use self::slots::QueueSlots;
use self::snapshot_policy::{SnapshotPolicy, turn_header};
use self::task::Task;
use crate::kv::Kv;
use crate::memory::{Account, KvManager, ParkedCache, PrefixCache, Shortage, SnapshotReason};
use crate::speculation::{FreeMemory, Speculator, StepContext};
use crate::{
    Budget, Clock, DiskCache, Drafters, Error, Finish, ImageEncoder, Model, Result, Span, Token, Vocabulary,
};

/// The size of a prefill chunk while other requests are decoding. A few dozen rows hide the cost of reading the
/// weights, and more would only delay those requests.
const MIXED_PREFILL_ROWS: usize = 32;
/// A long request's pages are saved to disk at this interval, so that a crash loses little. A hybrid's are saved with
/// its snapshots instead.
const SAVE_INTERVAL_TOKENS: usize = 1024;
/// How long to sleep when every request is waiting for its guide or for the disk.
const BLOCKED_PAUSE: Duration = Duration::from_millis(1);

/// A [`Scheduler`]'s limits.
#[derive(Clone)]
pub struct Capacity {
    /// Requests that run at once: from 1 to the model's [`logit_rows`](crate::ModelInfo::logit_rows).
    pub parallel: usize,
    /// Further requests that may wait.
    pub queue: usize,
    /// The limit on KV and recurrent state, running and cached, the drafter's included. Other engines may share it.
    pub budget: Budget,
    /// Whether the prefix cache is on.
    pub prefix_caching: bool,
    /// The most snapshots of a hybrid's state that one chat keeps. They count towards the budget too.
    pub chat_snapshots: usize,
}

/// Runs the requests that come through its [`SchedulerHandle`].
pub struct Scheduler {
    model: Box<dyn Model>,
    vocabulary: Arc<Vocabulary>,
    speculator: Speculator,
    memory: KvManager,
    pictures: PictureEncoding,
    last_step_time: Duration,
    /// Where to take snapshots; hybrid models only.
    snapshot_policy: Option<SnapshotPolicy>,
    /// The tokens that open a reply in a chat.
    assistant_header: Vec<Token>,
    capacity: Capacity,
    clock: Clock,
    commands: mpsc::Receiver<Command>,
    is_stopping: bool,
    waiting: VecDeque<Task>,
    /// Oldest first.
    running: Vec<Task>,
    /// Set after a preemption for lack of memory, until a request ends. Otherwise requests would keep evicting each
    /// other.
    admission_paused: bool,
    shortest_prefill_next: bool,
    /// How long a step waits for a guide. `None` if guides run on this thread.
    guide_timeout: Option<Duration>,
    /// The number of requests received, which numbers each one.
    requests: u64,
    steps: Arc<AtomicU64>,
}

impl Scheduler {
    /// Returns an idle scheduler, and the handle that submits requests to it.
    pub fn new(
        model: Box<dyn Model>,
        vocabulary: Arc<Vocabulary>,
        drafters: Drafters,
        capacity: Capacity,
        clock: Clock,
    ) -> (Self, SchedulerHandle) {
        let info = model.info().clone();
        assert!((1..=info.logit_rows).contains(&capacity.parallel));
        let (sender, commands) = mpsc::channel();
        let sender = Arc::new(sender);
        // Weak, so that dropping the handle still closes the channel.
        let waker = Arc::downgrade(&sender);
        let wake = move || _ = waker.upgrade().map(|sender| sender.send(Command::Wake));
        let models = drafters.model.iter().chain([&model]);
        let meters = models.map(|model| model.info().kv_meter.clone()).collect();
        let account = Account::open(capacity.budget.clone(), meters, Box::new(wake));
        let scheduler = Self {
            memory: KvManager::new(account, PrefixCache::new(capacity.chat_snapshots)),
            snapshot_policy: (capacity.prefix_caching && info.config.recurrence.is_some())
                .then(|| SnapshotPolicy::new(&vocabulary)),
            pictures: PictureEncoding::default(),
            last_step_time: Duration::ZERO,
            assistant_header: turn_header(&vocabulary, "assistant"),
            speculator: Speculator::new(drafters, &info, vocabulary.end_tokens(), clock.clone()),
            model,
            vocabulary: vocabulary.clone(),
            capacity: capacity.clone(),
            clock: clock.clone(),
            commands,
            is_stopping: false,
            waiting: VecDeque::new(),
            running: Vec::new(),
            admission_paused: false,
            shortest_prefill_next: false,
            guide_timeout: None,
            requests: 0,
            steps: Arc::default(),
        };
        let handle = SchedulerHandle {
            info,
            vocabulary,
            speculates: scheduler.speculator.has_drafters(),
            steps: scheduler.steps.clone(),
            commands: sender,
            slots: QueueSlots::new(capacity.parallel.saturating_add(capacity.queue)),
            capacity,
            clock,
        };
        (scheduler, handle)
    }

    /// Adds a disk tier to the prefix cache.
    pub fn use_disk(&mut self, disk: DiskCache) {
        self.memory.disk = Some(disk);
    }

    /// Lets requests have pictures.
    pub fn use_image_encoder(&mut self, encoder: Box<dyn ImageEncoder>) {
        self.pictures.encoder = Some(encoder);
    }

    /// Starts from the cache of an earlier scheduler, which must have had the same weights, KV types and arithmetic.
    pub fn adopt_cache(&mut self, parked: ParkedCache) {
        self.memory.account.adopt(parked, &mut self.memory.cache);
    }

    /// Runs each request's guide on a thread of its own. A step waits at most `timeout` for it.
    pub fn use_guide_threads(&mut self, timeout: Duration) {
        self.guide_timeout = Some(timeout);
    }

    /// Steps while there is work and sleeps while there is none. Returns its cache when it is stopped or its handle
    /// is dropped, and an error if the device is lost.
    pub fn serve(mut self) -> Result<ParkedCache> {
        while !self.is_stopping
            && let Ok(command) = self.commands.recv()
        {
            self.handle_command(command);
            while catch_unwind(AssertUnwindSafe(|| self.step())).unwrap_or_else(|_| self.recover()) {}
            self.model.health()?;
        }
        // Pages that are still being written to disk count on the account.
        drop(self.memory.disk.take());
        Ok(self.memory.account.park(self.memory.cache))
    }

    /// After a panic, fails the running requests and clears the cache, since their KV may be half written. If none was
    /// running, a waiting request caused the panic, so those fail instead. Returns true, to keep the loop going.
    fn recover(&mut self) -> bool {
        let mut failed = std::mem::take(&mut self.running);
        if failed.is_empty() {
            failed.extend(self.waiting.drain(..));
        }
        self.memory.cache.clear();
        self.pictures.cancel();
        self.admission_paused = false;
        for mut task in failed {
            task.outcome = Some(Err(Error::Step(
                "the engine met an internal error, which is in its log; try again".to_owned(),
            )));
            // The listener may be what panicked.
            let _ = catch_unwind(AssertUnwindSafe(|| task.close()));
        }
        true
    }

    /// Runs one step if there is work. Returns whether any request remains.
    pub fn step(&mut self) -> bool {
        self.model.info().heartbeat.set_busy(&self.clock);
        self.take_commands();
        for task in self.running.iter_mut().chain(&mut self.waiting) {
            if self.is_stopping || task.is_cancelled() {
                task.outcome.get_or_insert(Ok(Finish::Cancelled));
            }
        }
        self.remove_finished();
        self.admit();
        self.restore_prefixes();
        let has_encoded = self.encode_pictures();
        self.await_guides();
        self.schedule_rows();
        self.allocate_kv();
        if self.running.iter().any(|task| task.rows > 0) {
            self.draft();
            self.run();
        } else if !has_encoded
            && (!self.waiting.is_empty() || self.running.iter().any(|task| task.is_blocked))
        {
            std::thread::sleep(BLOCKED_PAUSE);
        }
        self.fail_if_device_lost();
        self.remove_finished();
        self.memory.evict_for_other_engines();
        let is_idle = self.running.is_empty() && self.waiting.is_empty();
        if is_idle {
            self.model.info().heartbeat.set_idle();
            self.memory.account.release_priority();
        }
        !is_idle
    }

    fn take_commands(&mut self) {
        while let Ok(command) = self.commands.try_recv() {
            self.handle_command(command);
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Run(submission) => self.enqueue(*submission),
            Command::Wake => {}
            Command::Stop => self.is_stopping = true,
        }
    }

    fn enqueue(&mut self, submission: Submission) {
        let info = self.model.info();
        // The last token of an answer takes no memory.
        let in_memory = info.tokens_in(self.capacity.budget.limit()) + 1;
        let limit = TokenLimit {
            tokens: info.context.min(in_memory).saturating_sub(submission.request.input.tokens.len()),
            when_full: if info.context <= in_memory { Finish::ContextFull } else { Finish::MemoryFull },
        };
        self.requests += 1;
        let mut task = Task::new(submission, self.requests, &self.vocabulary, limit, self.clock.clone());
        if let Some(encoder) = self.pictures.encoder.as_ref().filter(|_| !task.pictures.is_empty()) {
            task.describe_pictures(&encoder.arithmetic(), &info.config);
        }
        task.may_reuse &= self.capacity.prefix_caching;
        self.waiting.push_back(task);
    }

    /// Fails every request if the device is lost. Another device would give other bits, so none is carried over or
    /// cached.
    fn fail_if_device_lost(&mut self) {
        let Err(error) = self.model.health() else { return };
        self.take_commands();
        for mut task in self.running.drain(..).chain(self.waiting.drain(..)) {
            task.outcome.get_or_insert_with(|| Err(Error::Step(error.to_string())));
            task.close();
        }
    }

    fn remove_finished(&mut self) {
        for mut task in self.running.extract_if(.., |task| task.outcome.is_some()) {
            self.admission_paused = false;
            self.memory.account.release_priority();
            if task.scope.is_private() {
                self.memory.cache.forget(task.scope);
            } else {
                self.speculator.record_request(task.scope, &task.tokens, task.reporter.summary.reused_tokens);
                if self.capacity.prefix_caching {
                    let kv = std::mem::take(&mut task.kv);
                    self.memory.store(task.key(), kv, SnapshotReason::Tentative);
                }
            }
            task.close();
        }
        while let Some(index) = self.waiting.iter().position(|task| task.outcome.is_some()) {
            self.admission_paused = false;
            let task = self.waiting.remove(index).expect("it was found");
            if task.scope.is_private() {
                self.memory.cache.forget(task.scope);
            }
            task.close();
        }
    }

    /// Blocks, for this step, the requests whose guides are late or over their share of CPU time.
    fn await_guides(&mut self) {
        let guides = self.running.iter_mut().filter_map(Task::guide_runner).count();
        let mut delays = Vec::new();
        for task in self.running.iter_mut().filter(|task| task.is_ready()) {
            if !task.is_guide_ready() {
                task.is_blocked = true;
                // Only this request is slow, so the engine must not look stalled.
                self.model.info().heartbeat.beat();
            }
            delays.push((
                task.guide_runner()
                    .map_or(Duration::ZERO, |guide_runner| guide_runner.throttle_delay(guides)),
                task,
            ));
        }
        // The least throttled request always runs, or all of them could be paused for nobody's benefit.
        delays.sort_by_key(|&(throttle_delay, _)| throttle_delay);
        if let [(_, first), others @ ..] = &mut delays[..] {
            if let Some(guide_runner) = first.guide_runner() {
                guide_runner.reset_throttle();
            }
            others.iter_mut().for_each(|(throttle_delay, task)| task.is_blocked |= !throttle_delay.is_zero());
        }
    }

    fn schedule_rows(&mut self) {
        for task in &mut self.running {
            task.rows = (task.is_ready() && task.is_decoding()).into();
            task.snapshot_due = None;
        }
        let decoding: usize = self.running.iter().map(|task| task.rows).sum();
        if let Some(index) = self.next_prefill() {
            self.reuse_prefix(index);
            let info = self.model.info();
            let rows = if self.running[index].is_scoring() { info.logit_rows } else { info.step_rows };
            let free_rows = rows - decoding;
            let chunk = if decoding > 0 { free_rows.min(MIXED_PREFILL_ROWS) } else { free_rows };
            self.running[index].rows = self.running[index].runnable().min(chunk);
            self.stop_at_snapshot(index);
            if decoding == 0 {
                self.add_whole_texts(free_rows - self.running[index].rows);
            }
        }
    }

    /// Fills the step with texts that are to be embedded. They are short and many, and share no prefix through the cache.
    fn add_whole_texts(&mut self, mut free_rows: usize) {
        for task in
            self.running.iter_mut().filter(|task| task.is_ready() && task.is_embedding() && task.rows == 0)
        {
            if task.runnable() <= free_rows {
                task.rows = task.runnable();
                free_rows -= task.rows;
            }
        }
    }

    /// Alternates between the oldest prompt and the shortest, so that neither long nor short prompts starve.
    fn next_prefill(&mut self) -> Option<usize> {
        let needs_prefill = |task: &Task| task.is_ready() && !task.is_decoding();
        let mut candidates = (0..self.running.len()).filter(|&index| needs_prefill(&self.running[index]));
        self.shortest_prefill_next ^= true;
        if self.shortest_prefill_next {
            candidates.min_by_key(|&index| self.running[index].unprocessed())
        } else {
            candidates.next()
        }
    }

    /// Reserves KV for the step's rows, oldest request first. When the cache has nothing left to evict, the draft
    /// model's KV is dropped, and then the newest requests are preempted, to be recomputed later.
    fn allocate_kv(&mut self) {
        let mut index = 0;
        while let Some(task) = self.running.get_mut(index) {
            match self.memory.reserve(&mut *self.model, &mut task.kv.target, task.rows) {
                Ok(()) => index += 1,
                Err(Shortage::Temporary) => {
                    task.rows = 0;
                    task.is_blocked = true;
                    index += 1;
                }
                Err(Shortage::LowerPriority) => self.preempt(self.running.len() - 1),
                Err(Shortage::Exhausted(error)) => {
                    if let Some(task) = self.running.iter_mut().rfind(|task| !task.kv.drafter.is_empty()) {
                        task.kv.drafter.truncate(0);
                    } else if let [task] = &mut self.running[..] {
                        // A lone request was checked against the budget, so the device has less memory than that.
                        task.rows = 0;
                        task.outcome = Some(Err(error));
                        return;
                    } else {
                        let newest = self.running.len() - 1;
                        let tokens = self.running[newest].tokens.len();
                        log::info!(
                            "the KV cache is full, so a request of {tokens} tokens is set aside for now"
                        );
                        self.preempt(newest);
                        self.admission_paused = true;
                    }
                }
            }
        }
    }

    /// No speculation during prefill: the step is bound by arithmetic already.
    fn draft(&mut self) {
        if self.running.iter().any(|task| task.rows > 0 && !task.is_decoding()) {
            return;
        }
        let requests = self.running.len();
        let pages = self.pages_for(None);
        let free_memory = FreeMemory {
            bytes: self.bytes_for_pages(requests).saturating_sub(pages * self.model.info().page_bytes()),
            pages,
            requests,
        };
        let mut drafts: Vec<_> =
            self.running.iter_mut().filter(|task| task.rows > 0).map(Task::as_draft).collect();
        self.speculator.draft(
            &mut drafts,
            StepContext { target: &mut *self.model, memory: &mut self.memory },
            free_memory,
        );
        for task in self.running.iter_mut().filter(|task| task.rows > 0) {
            let rows = task.unprocessed();
            if self.memory.reserve(&mut *self.model, &mut task.kv.target, rows).is_ok() {
                task.rows = rows;
            } else {
                task.as_draft().shorten(0);
            }
        }
    }

    fn run(&mut self) {
        let mut tasks: Vec<_> = self.running.iter_mut().filter(|task| task.rows > 0).collect();
        let mut spans: Vec<Span<'_>> = tasks.iter_mut().map(|task| task.span()).collect();
        let rows = spans.iter().map(|span| span.tokens.len()).sum();
        let start = self.clock.now();
        let outcome: Result<()> = self.model.run(&mut spans);
        self.speculator.record_step(rows, self.clock.seconds_since(start));
        self.last_step_time = self.clock.now().saturating_sub(start);

        self.steps.fetch_add(1, Ordering::Relaxed);

        let mut first_row = 0;
        for task in tasks {
            if let Err(error) = &outcome {
                task.outcome = Some(Err(Error::Step(error.to_string())));
                continue;
            }
            let logit_rows = task.logit_rows();
            let known = task.tokens.len() - task.draft_state.len();
            let before = task.kv.target.len();
            let was_prefilling = !task.is_decoding();
            task.process_step(&mut *self.model, first_row, &self.vocabulary);
            self.speculator.learn(&mut task.draft_state, &task.tokens, task.tokens.len() - known);
            first_row += logit_rows;
            if task.kv.target.is_recurrent() {
                self.memory.cache.age_snapshots(task.kv.target.len() - before);
            }
            if let Some(reason) = task.snapshot_due {
                self.memory.store(task.key(), task.kv.share(), reason);
                task.last_snapshot = task.kv.target.len();
            }
            let is_due = before / SAVE_INTERVAL_TOKENS < task.kv.target.len() / SAVE_INTERVAL_TOKENS
                || was_prefilling && task.is_decoding();
            if is_due && !task.kv.target.is_recurrent() {
                self.memory.save(task.key(), || Kv { target: task.kv.target.full_pages(), ..Kv::default() });
            }
        }
    }
}
