//! Takes many requests through one model, a step at a time.
//!
//! A step has a row for every request that is decoding. If any request has a prompt to read, the step
//! also has a chunk of one; if not, it has drafts. Nothing decided here can change a token, so all of it is
//! free to go by the clock.

mod answer;
mod intake;
mod marks;
mod task;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use shohin_backend::PAGE_TOKENS;

use self::answer::Window;
use self::intake::Job;
pub use self::intake::{Intake, Ticket};
use self::marks::Marks;
use self::task::Task;
use crate::memory::{Kv, Memory, PrefixCache, Reason, common_len};
use crate::speculation::{Means, Room, Speculator};
use crate::{Clock, DiskCache, Drafters, Error, Finish, Language, Model, Result, Span};

/// The prompt's rows in a step that streams are waiting for. A few dozen hide the reading of the
/// weights, and more only hold the streams up.
const SHARED_CHUNK_ROWS: usize = 32;
/// A long request's pages go to disk so many tokens at a time, so that a crash loses little. A hybrid's go with its snapshots.
const SAVING_TOKENS: usize = 1024;

/// How much a [`Scheduler`] takes on.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Requests that run at once: from 1 to the rows of a step.
    pub parallel: usize,
    /// Further requests that may wait.
    pub queue: usize,
    /// The most KV and recurrent state, running and cached, of the model and its drafter together.
    pub kv_bytes: usize,
    /// Whether the KV of a request that has ended is kept for later ones.
    pub keeps_prefixes: bool,
    /// The most snapshots of a hybrid's state that one chat keeps. They count towards `kv_bytes` too.
    pub chat_snapshots: usize,
}

/// Runs the requests that come through its [`Intake`].
pub struct Scheduler {
    model: Box<dyn Model>,
    language: Arc<Language>,
    speculator: Speculator,
    memory: Memory,
    /// If snapshots are taken.
    marks: Option<Marks>,
    capacity: Capacity,
    clock: Clock,
    jobs: mpsc::Receiver<Job>,
    waiting: VecDeque<Task>,
    /// Oldest first.
    running: Vec<Task>,
    /// Set when a request is set aside. None starts until one has ended, or they would take turns evicting.
    crowded: bool,
    shortest_reads_next: bool,
    steps: Arc<AtomicU64>,
}

impl Scheduler {
    /// A scheduler with nothing to do, and the way to give it requests.
    pub fn new(
        model: Box<dyn Model>,
        language: Language,
        drafters: Drafters,
        capacity: Capacity,
        clock: Clock,
    ) -> (Self, Intake) {
        let (info, language) = (model.info().clone(), Arc::new(language));
        assert!((1..=info.step_rows).contains(&capacity.parallel));
        let (sender, jobs) = mpsc::channel();
        let intake = Intake::new(info.clone(), language.clone(), capacity, sender);
        let drafter_info = drafters.model.as_ref().map(|drafter| drafter.info());
        let scheduler = Self {
            memory: Memory::new(
                capacity.kv_bytes,
                PrefixCache::new(capacity.chat_snapshots),
                drafter_info.into_iter().chain([&info]),
            ),
            marks: (capacity.keeps_prefixes && info.config.recurrence.is_some())
                .then(|| Marks::new(&language)),
            speculator: Speculator::new(drafters, &info, language.end_tokens(), clock.clone()),
            model,
            language,
            capacity,
            clock,
            jobs,
            waiting: VecDeque::new(),
            running: Vec::new(),
            crowded: false,
            shortest_reads_next: false,
            steps: intake.steps.clone(),
        };
        (scheduler, intake)
    }

    /// Gives the prefix cache a second tier.
    pub fn use_disk(&mut self, disk: DiskCache) {
        self.memory.disk = Some(disk);
    }

    pub(crate) fn speculates(&self) -> bool {
        self.speculator.has_drafters()
    }

    /// Steps while there is work and sleeps while there is none, until the intake is dropped or the device is lost.
    pub fn serve(mut self) -> Result<()> {
        while let Ok(job) = self.jobs.recv() {
            self.enqueue(job);
            while self.step() {}
            self.model.health()?;
        }
        Ok(())
    }

    /// Takes one step, unless there is nothing to do. Says whether any request remains.
    pub fn step(&mut self) -> bool {
        while let Ok(job) = self.jobs.try_recv() {
            self.enqueue(job);
        }
        self.running.iter_mut().chain(&mut self.waiting).for_each(Task::notice_cancellation);
        self.retire();
        self.admit();
        self.share_out_rows();
        self.find_memory();
        if self.running.iter().any(|task| task.rows > 0) {
            self.draft();
            self.run();
        }
        self.notice_loss();
        self.retire();
        !(self.running.is_empty() && self.waiting.is_empty())
    }

    fn enqueue(&mut self, job: Job) {
        let info = self.model.info();
        // The last token of an answer takes no memory.
        let in_memory = info.tokens_in(self.capacity.kv_bytes) + 1;
        let window = match info.context {
            tokens if tokens <= in_memory => Window { tokens, when_full: Finish::ContextFull },
            _ => Window { tokens: in_memory, when_full: Finish::MemoryFull },
        };
        self.waiting.push_back(Task::new(job, &self.language, window, self.clock.clone()));
    }

    /// Another device would give other bits, so no request is carried over to one, and nothing of theirs is kept.
    fn notice_loss(&mut self) {
        let Err(error) = self.model.health() else { return };
        while let Ok(job) = self.jobs.try_recv() {
            self.enqueue(job);
        }
        for mut task in self.running.drain(..).chain(self.waiting.drain(..)) {
            task.outcome.get_or_insert_with(|| Err(Error::Step(error.to_string())));
            task.close();
        }
    }

    fn retire(&mut self) {
        for mut task in self.running.extract_if(.., |task| task.outcome.is_some()) {
            self.crowded = false;
            self.speculator.note_request(&task.tokens, task.answer.summary.reused_tokens);
            if self.capacity.keeps_prefixes {
                self.memory.store(&task.tokens, std::mem::take(&mut task.kv), Reason::Junction);
            }
            task.close();
        }
        while let Some(index) = self.waiting.iter().position(|task| task.outcome.is_some()) {
            self.crowded = false;
            self.waiting.remove(index).into_iter().for_each(Task::close);
        }
    }

    /// Starts waiting requests in order, while there are places and their tokens would fit.
    fn admit(&mut self) {
        while self.running.len() < self.capacity.parallel
            && let Some(next) = self.waiting.front()
            && (self.running.is_empty() || !self.crowded && self.would_fit(next))
        {
            let diverged_at = self.divergence(next);
            if let Some(marks) = &self.marks {
                self.memory.cache.note_rewrites(&next.tokens, |len| marks.is_in_reply(&next.tokens[..len]));
            }
            self.running.extend(self.waiting.pop_front());
            let newest = self.running.len() - 1;
            let answer = &mut self.running[newest].answer;
            answer.summary.diverged_at = answer.summary.diverged_at.or(diverged_at);
            answer.start();
            // Now, so that a long prompt with little left to read takes its turn as a short one.
            self.reuse_prefix(newest);
            self.restore_prefix(newest);
            self.running[newest].answer.report_progress();
        }
    }

    /// Answers are not counted: they are short more often than not, and can be set aside.
    fn would_fit(&self, next: &Task) -> bool {
        self.pages_for(Some(next))
            <= self.bytes_for_pages(self.running.len() + 1) / self.model.info().page_bytes()
    }

    /// What so many requests leave, once each has what it needs whatever its length.
    fn bytes_for_pages(&self, requests: usize) -> usize {
        self.capacity.kv_bytes.saturating_sub(requests * self.model.info().fixed_bytes())
    }

    /// The pages that the running requests' tokens take once they are read, with another's if given.
    fn pages_for(&self, another: Option<&Task>) -> usize {
        let own_pages = |(index, task): (usize, &Task)| {
            let shared = self.running[..index].iter().map(|other| common_len(&task.tokens, &other.tokens));
            let shared = shared.max().filter(|_| task.may_reuse).unwrap_or(0);
            task.tokens.len().div_ceil(PAGE_TOKENS) - shared / PAGE_TOKENS
        };
        self.running.iter().chain(another).enumerate().map(own_pages).sum()
    }

    /// Where a prompt parts from the known one that is most like it. The log gets their words too.
    fn divergence(&self, task: &Task) -> Option<usize> {
        let known = self.memory.cache.prefixes().chain(self.running.iter().map(Task::prefix));
        let closest = known.map(|prefix| (common_len(prefix.tokens, &task.tokens), prefix.tokens));
        let (common, cached) = closest.max_by_key(|&(common, _)| common).filter(|_| task.may_reuse)?;
        let [ours, theirs] = [&task.tokens, cached].map(|tokens| match &tokens[common..] {
            [] => "ends".to_owned(),
            rest => format!("has {}", self.language.quote(&rest[..rest.len().min(8)])),
        });
        log::debug!(
            "a prompt of {} tokens leaves a cached one of {} at token {common}: it {ours} where that {theirs}",
            task.tokens.len(),
            cached.len()
        );
        (common < task.tokens.len().min(cached.len())).then_some(common)
    }

    fn share_out_rows(&mut self) {
        self.running.iter_mut().for_each(|task| (task.rows, task.mark) = (task.is_decoding().into(), None));
        let decoding = self.running.iter().filter(|task| task.is_decoding()).count();
        if let Some(reader) = self.next_reader() {
            self.reuse_prefix(reader);
            let free_rows = self.model.info().step_rows - decoding;
            let chunk = if decoding > 0 { free_rows.min(SHARED_CHUNK_ROWS) } else { free_rows };
            self.running[reader].rows = self.running[reader].unread().min(chunk);
            self.stop_at_mark(reader);
        }
    }

    /// A state exists only between steps, so a chunk ends where a snapshot is due.
    fn stop_at_mark(&mut self, reader: usize) {
        let (Some(marks), task) = (&self.marks, &self.running[reader]) else { return };
        let others = self.running.iter().chain(&self.waiting).filter(|other| !std::ptr::eq(*other, task));
        let known = self.memory.cache.prefixes().chain(others.map(Task::prefix));
        let (start, branches) =
            (task.kv.target.len(), known.map(|known| common_len(known.tokens, &task.tokens)));
        if let Some((len, reason)) =
            marks.first(&task.tokens, start + 1..=start + task.rows, task.last_snapshot, branches)
        {
            (self.running[reader].rows, self.running[reader].mark) = (len - start, Some(reason));
        }
    }

    /// The oldest prompt and the shortest take turns, so that neither kind waits for all of the other.
    fn next_reader(&mut self) -> Option<usize> {
        let mut readers = (0..self.running.len()).filter(|&index| !self.running[index].is_decoding());
        self.shortest_reads_next ^= true;
        if self.shortest_reads_next {
            readers.min_by_key(|&index| self.running[index].unread())
        } else {
            readers.next()
        }
    }

    /// Done before every chunk, so that requests which arrive together read a common prefix only once.
    fn reuse_prefix(&mut self, reader: usize) {
        let task = &self.running[reader];
        if task.may_reuse {
            let kv =
                task.best_start(self.running.iter().map(Task::prefix).chain(self.memory.cache.prefixes()));
            // The last page may then be the request's alone, and need not be copied.
            self.memory.cache.note_hit(&task.tokens[..kv.target.len()]);
            // Otherwise the snapshots that are used most would seem the longest unused.
            if kv.target.is_recurrent() && kv.target.len() > task.kv.target.len() {
                self.memory.save(&task.tokens, || kv.share());
            }
            self.running[reader].skip_to(kv);
        }
    }

    fn restore_prefix(&mut self, reader: usize) {
        let task = &mut self.running[reader];
        if task.may_reuse {
            let (tokens, mut kv) = (&task.tokens[..task.tokens.len() - 1], task.kv.share());
            self.memory.restore(tokens, &mut kv, &mut *self.model, self.speculator.small_model());
            task.skip_to(kv);
        }
    }

    /// Reserves the rows, oldest request first. When the cache has no more to give, the drafter's KV goes,
    /// and then the newest requests are set aside, to be read again later.
    fn find_memory(&mut self) {
        let mut index = 0;
        while let Some(task) = self.running.get_mut(index) {
            let Err(error) = self.memory.reserve(&mut *self.model, &mut task.kv.target, task.rows) else {
                index += 1;
                continue;
            };
            if let Some(task) = self.running.iter_mut().rfind(|task| !task.kv.drafter.is_empty()) {
                task.kv.drafter.truncate(0);
            } else if let [task] = &mut self.running[..] {
                // It fits the limit, so the device has less than it was thought to.
                (task.rows, task.outcome) = (0, Some(Err(error)));
                return;
            } else {
                self.set_newest_aside();
            }
        }
    }

    fn set_newest_aside(&mut self) {
        let Some(mut task) = self.running.pop() else { return };
        log::info!("the KV cache is full, so a request of {} tokens is set aside for now", task.tokens.len());
        self.memory.store(&task.tokens, std::mem::take(&mut task.kv), Reason::Junction);
        task.last_snapshot = 0;
        task.may_reuse |= task.answer.summary.generated_tokens > 0;
        self.waiting.push_front(task);
        self.crowded = true;
    }

    /// Beside a chunk of a prompt, a draft's row would cost all that it can save.
    fn draft(&mut self) {
        if !self.running.iter().all(Task::is_decoding) {
            return;
        }
        let (requests, pages) = (self.running.len(), self.pages_for(None));
        let room = Room {
            bytes: self.bytes_for_pages(requests).saturating_sub(pages * self.model.info().page_bytes()),
            pages,
            requests,
        };
        let mut drafts: Vec<_> = self.running.iter_mut().map(Task::as_draft).collect();
        self.speculator.draft(
            &mut drafts,
            Means { target: &mut *self.model, memory: &mut self.memory },
            room,
        );
        for task in &mut self.running {
            let rows = task.unread();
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
        let (rows, start) = (spans.iter().map(|span| span.tokens.len()).sum(), self.clock.now());
        let outcome: Result<()> = self.model.run(&mut spans);
        self.speculator.note_step(rows, self.clock.seconds_since(start));

        self.steps.fetch_add(1, Ordering::Relaxed);

        let mut first_row = 0;
        for task in tasks {
            if let Err(error) = &outcome {
                task.outcome = Some(Err(Error::Step(error.to_string())));
                continue;
            }
            let (logit_rows, known) = (task.logit_rows(), task.tokens.len() - task.drafting.len());
            let (before, was_reading) = (task.kv.target.len(), !task.is_decoding());
            task.take_step(&mut *self.model, first_row, &self.language);
            self.speculator.learn(&mut task.drafting, &task.tokens, task.tokens.len() - known);
            first_row += logit_rows;
            if let Some(reason) = task.mark {
                self.memory.store(&task.tokens, task.kv.share(), reason);
                task.last_snapshot = task.kv.target.len();
            }
            let is_due = before / SAVING_TOKENS < task.kv.target.len() / SAVING_TOKENS
                || was_reading && task.is_decoding();
            if is_due && !task.kv.target.is_recurrent() {
                self.memory
                    .save(&task.tokens, || Kv { target: task.kv.target.foundation(), ..Kv::default() });
            }
        }
    }
}
