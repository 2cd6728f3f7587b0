//! Prefix reuse: starts a request from KV that is in the cache, on disk, or held by a running request.

use shohin_backend::PAGE_TOKENS;

use super::Scheduler;
use super::task::{Restore, Task};
use crate::Scope;
use crate::memory::{Prefix, RestoreJob};

impl Scheduler {
    /// What the running requests and the cache have for `scope`.
    pub(super) fn known_prefixes(&self, scope: Scope) -> impl Iterator<Item = Prefix<'_>> {
        let running = self.running.iter().filter(move |task| task.scope == scope);
        running.map(Task::prefix).chain(self.memory.cache.prefixes(scope))
    }

    /// Skips to the longest known prefix. Called before every prefill chunk, so that requests which arrive together
    /// compute their common prefix only once.
    pub(super) fn reuse_prefix(&mut self, index: usize) {
        let task = &self.running[index];
        if task.may_reuse {
            let kv = task.longest_reusable_kv(self.known_prefixes(task.scope));
            let gains_tokens = kv.target.len() > task.kv.target.len();
            // Dropping the entries that it covers may leave the last page unshared, which saves a copy. Finding the
            // snapshot that the request has just taken is no hit.
            if gains_tokens || !kv.target.is_recurrent() {
                self.memory.cache.record_hit(task.key().prefix(kv.target.len()));
            }
            // Refresh the snapshot's age on disk, or those that are hit in memory would be evicted there first.
            if kv.target.is_recurrent() && gains_tokens {
                self.memory.save(task.key(), || kv.share());
            }
            self.running[index].skip_to(kv);
        }
    }

    /// Advances each request's restore from disk as far as it can go without waiting.
    pub(super) fn restore_prefixes(&mut self) {
        for index in 0..self.running.len() {
            if matches!(self.running[index].restore, Restore::Due) && !self.is_being_restored(index) {
                self.reuse_prefix(index);
                let disk = self.memory.disk.as_ref().expect("without one, no restore is due");
                let task = &mut self.running[index];
                task.restore =
                    Restore::InProgress(RestoreJob::new(disk, task.reusable_key(), task.kv.share()).into());
            }
            let task = &mut self.running[index];
            if let Restore::InProgress(restore_job) = &mut task.restore
                && let Some(kv) =
                    restore_job.advance(&mut self.memory, &mut *self.model, self.speculator.draft_model())
            {
                task.restore = Restore::Done;
                task.skip_to(kv);
                task.reporter.report_progress();
            }
            task.is_blocked = !matches!(task.restore, Restore::Done);
        }
    }

    /// Whether another request may be restoring pages that this one needs. Waiting to share them beats reading them
    /// twice.
    fn is_being_restored(&self, index: usize) -> bool {
        let task = &self.running[index];
        self.running.iter().any(|other| {
            matches!(other.restore, Restore::InProgress(_))
                && task.key().common_len(other.key()) >= task.kv.target.len() + PAGE_TOKENS
        })
    }

    /// Ends a prefill chunk where a snapshot is due, since the recurrent state can be captured only between steps.
    pub(super) fn stop_at_snapshot(&mut self, index: usize) {
        let task = &self.running[index];
        let Some(snapshot_policy) = self.snapshot_policy.as_ref().filter(|_| !task.scope.is_private()) else {
            return;
        };
        let others = self
            .running
            .iter()
            .chain(&self.waiting)
            .filter(|other| other.scope == task.scope && !std::ptr::eq(*other, task));
        let known = self.memory.cache.prefixes(task.scope).chain(others.map(Task::prefix));
        // A picture is likely to come again with another question, and is costly to read.
        let picture_ends = task.pictures.iter().map(|placed| placed.range().end);
        let branches = known.map(|known| known.key.common_len(task.key())).chain(picture_ends);
        let start = task.kv.target.len();
        if let Some((len, reason)) =
            snapshot_policy.first(&task.tokens, start + 1..=start + task.rows, task.last_snapshot, branches)
        {
            self.running[index].rows = len - start;
            self.running[index].snapshot_due = Some(reason);
        }
    }
}
