//! Which requests run, and which wait.
//!
//! The next request to run is from the owner with the fewest running, and within an owner from the
//! [`QueueSlot`](super::QueueSlot) with the fewest. So a request for many choices can use all spare capacity, and is preempted
//! as others arrive.

use shohin_backend::PAGE_TOKENS;

use super::Scheduler;
use super::snapshot_policy::is_in_reply;
use super::task::{Restore, Task};
use crate::Event;
use crate::memory::SnapshotReason;

/// How many running tasks share a task's owner, and how many its queue slot. The lowest is admitted first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Share {
    owner: usize,
    slot: usize,
}

impl Scheduler {
    /// Starts waiting requests while there is room, and preempts any request that has more than its fair share.
    pub(super) fn admit(&mut self) {
        if self.memory.account.another_has_priority() {
            return;
        }
        while let Some(next) = (0..self.waiting.len()).min_by_key(|&index| self.share(&self.waiting[index])) {
            let has_room = self.running.len() < self.capacity.parallel
                && !self.admission_paused
                && self.would_fit(&self.waiting[next]);
            if has_room || self.running.is_empty() {
                let task = self.waiting.remove(next).expect("it is waiting");
                self.start(task);
            } else if let Some(index) = self.preemption_victim(&self.waiting[next]) {
                self.preempt(index);
                self.admission_paused = false;
            } else {
                break;
            }
        }
    }

    /// Moves a running request to the front of the queue. Its KV goes to the cache, where some may stay until it resumes.
    pub(super) fn preempt(&mut self, index: usize) {
        let mut task = self.running.remove(index);
        let kv = std::mem::take(&mut task.kv);
        task.kv_len_before_preemption = task.kv_len_before_preemption.max(kv.target.len());
        self.memory.store(task.key(), kv, SnapshotReason::Boundary);
        task.restore = Restore::Done;
        task.last_snapshot = 0;
        task.may_reuse |= task.reporter.summary.generated_tokens > 0;
        task.reporter.report(Event::Preempted);
        self.waiting.push_front(task);
    }

    /// The budget that is left for KV pages, after the fixed cost of each of `requests`.
    pub(super) fn bytes_for_pages(&self, requests: usize) -> usize {
        self.capacity.budget.limit().saturating_sub(requests * self.model.info().fixed_bytes())
    }

    /// The KV pages that the running requests need after prefill, and `another` too if given. Shared prefixes count
    /// once.
    pub(super) fn pages_for(&self, another: Option<&Task>) -> usize {
        let own_pages = |(index, task): (usize, &Task)| {
            let earlier = self.running[..index].iter().filter(|_| task.may_reuse);
            let shared = earlier.map(|other| task.key().common_len(other.key())).max().unwrap_or(0);
            task.tokens.len().div_ceil(PAGE_TOKENS) - shared / PAGE_TOKENS
        };
        self.running.iter().chain(another).enumerate().map(own_pages).sum()
    }

    fn start(&mut self, mut task: Task) {
        // A request that resumes after a preemption would find itself in the cache.
        if task.reporter.cache_lookup.is_none() {
            let (lookup, diverged_at) = self.look_up(&task);
            task.reporter.cache_lookup = Some(lookup);
            task.reporter.summary.diverged_at = diverged_at;
        }
        if self.snapshot_policy.is_some() {
            self.memory
                .cache
                .mark_abandoned(task.key(), |len| is_in_reply(&task.tokens[..len], &self.assistant_header));
        }
        task.reporter.start();
        task.start_guide(self.guide_timeout);
        if self.memory.disk.is_some() && task.may_reuse && !task.scope.is_private() {
            task.restore = Restore::Due;
        }
        let newest = self.running.len();
        self.running.push(task);
        // Look in the cache now, so that a long but mostly cached prompt is scheduled as a short one.
        self.reuse_prefix(newest);
        if matches!(self.running[newest].restore, Restore::Done) {
            self.running[newest].reporter.report_progress();
        }
    }

    fn share(&self, task: &Task) -> Share {
        Share {
            owner: self.running.iter().filter(|other| other.scope.owner() == task.scope.owner()).count(),
            slot: self.running.iter().filter(|other| other.reporter.slot.is(&task.reporter.slot)).count(),
        }
    }

    /// The task to preempt for `next`: the newest of those with the largest share, unless a swap would be no fairer.
    fn preemption_victim(&self, next: &Task) -> Option<usize> {
        let least = self.share(next);
        let is_over = |task: &Task| {
            if task.scope.owner() == next.scope.owner() {
                self.share(task).slot > least.slot + 1
            } else {
                self.share(task).owner > least.owner + 1
            }
        };
        let over = (0..self.running.len()).filter(|&index| is_over(&self.running[index]));
        over.max_by_key(|&index| self.share(&self.running[index]))
    }

    /// Only prompts are counted. Most answers are short, and a request that outgrows the memory can be preempted.
    fn would_fit(&self, next: &Task) -> bool {
        self.pages_for(Some(next))
            <= self.bytes_for_pages(self.running.len() + 1) / self.model.info().page_bytes()
    }
}
