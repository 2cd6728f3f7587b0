//! A thread pool for parallel loops.
//!
//! A token takes a few hundred jobs of tens of microseconds each, so workers spin between jobs, and park only when none
//! comes. A job ends when its work is done, not when every worker has seen it, so a descheduled thread delays nobody
//! unless it had claimed work.

mod sync;
mod workers;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use shohin_backend::{Operation, TimedJob, TimedOperation};

use self::workers::Workers;

/// A step with more rows than this is bound by arithmetic rather than by memory, and counts as a batch.
const DECODING_ROWS: usize = 8;

/// How many threads to use. The calling thread counts as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Threads {
    /// For a step of a few rows. Threads beyond those that saturate the memory only add to the cost of each job.
    pub decoding: usize,
    /// For a larger step, such as part of a prompt, and for loading.
    pub batch: usize,
}

impl From<usize> for Threads {
    fn from(threads: usize) -> Self {
        Self { decoding: threads, batch: threads }
    }
}

/// A handle to the threads. Clones share them, and run one job at a time.
#[derive(Clone)]
pub struct Pool {
    workers: Arc<Mutex<Workers>>,
    counts: Threads,
    /// The threads of the current operation.
    active: usize,
    profile: Option<Profile>,
}

/// While there is one, jobs are cut up as for `threads` threads, but run on the caller's alone, and are timed.
#[derive(Clone)]
struct Profile {
    threads: usize,
    operations: Vec<TimedOperation>,
    /// Those of the current operation.
    jobs: Vec<TimedJob>,
    /// The time outside operations, not counting that of keeping this record, and since when more has been passing.
    between: (Duration, Instant),
}

impl Pool {
    pub fn new(counts: Threads) -> std::io::Result<Self> {
        let workers = Arc::new(Mutex::new(Workers::new(counts.decoding.max(counts.batch))?));
        Ok(Self { workers, counts, active: counts.batch, profile: None })
    }

    pub fn counts(&self) -> Threads {
        self.counts
    }

    /// The threads that the next job should be cut up for.
    pub fn threads(&self) -> usize {
        self.profile.as_ref().map_or(self.active, |profile| profile.threads)
    }

    /// Runs the jobs of one operation, on the threads that suit its number of rows.
    pub fn operation(&mut self, operation: impl Into<Operation>, rows: usize, run: impl FnOnce(&mut Self)) {
        self.active = if rows <= DECODING_ROWS { self.counts.decoding } else { self.counts.batch };
        let start = self.profile.is_some().then(Instant::now);
        run(self);
        if let Some((profile, start)) = self.profile.as_mut().zip(start) {
            let seconds = start.elapsed().as_secs_f64();
            // The list keeps its memory, so that no allocation is timed.
            let jobs = profile.jobs.drain(..).collect();
            profile.operations.push(TimedOperation { operation: operation.into(), seconds, jobs });
            let (between, since) = profile.between;
            profile.between = (between + (start - since), Instant::now());
        }
        self.active = self.counts.batch;
    }

    /// Calls `job` on ranges that together cover `0..units` once, and returns when all are done.
    /// Ranges shrink as the work runs out, down to about `min_chunk` units, so threads finish together.
    pub fn split(&mut self, units: usize, min_chunk: usize, job: impl Fn(Range<usize>) + Sync) {
        let pieces = units.div_ceil(min_chunk.max(1));
        match &mut self.profile {
            Some(profile) if pieces > 1 => {
                let start = Instant::now();
                job(0..units);
                profile.jobs.push(TimedJob { seconds: start.elapsed().as_secs_f64(), pieces });
            }
            _ if pieces <= 1 || self.active == 1 => job(0..units),
            _ => self.workers().split(self.active.min(pieces), units, min_chunk, &job),
        }
    }

    pub fn start_profile(&mut self, threads: usize) {
        let between = (Duration::ZERO, Instant::now());
        self.profile = Some(Profile { threads, operations: Vec::new(), jobs: Vec::new(), between });
    }

    pub fn take_profile(&mut self) -> Vec<TimedOperation> {
        let Some(Profile { mut operations, between: (between, since), .. }) = self.profile.take() else {
            return Vec::new();
        };
        let seconds = (between + since.elapsed()).as_secs_f64();
        operations.push(TimedOperation { operation: "between operations".into(), seconds, jobs: Vec::new() });
        operations
    }

    /// Poisoning is ignored: a job that panicked has still ended, and left the pool consistent.
    fn workers(&self) -> MutexGuard<'_, Workers> {
        self.workers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;
    use std::thread;

    use super::sync::SPIN_BEFORE_PARKING;
    use super::*;

    #[test]
    fn every_unit_is_done_once_whether_workers_spin_or_sleep() {
        for threads in [1, 2, 5, 9] {
            let mut pool = Pool::new(threads.into()).unwrap();
            for round in 0..2000 {
                let visits: Vec<_> = (0..round % 97).map(|_| AtomicUsize::new(0)).collect();
                pool.split(visits.len(), round % 5, |range| {
                    visits[range].iter().for_each(|v| _ = v.fetch_add(1, Relaxed))
                });
                assert!(visits.iter().all(|visits| visits.load(Relaxed) == 1));
                if round % 500 == 0 {
                    thread::sleep(3 * SPIN_BEFORE_PARKING);
                }
            }
        }
    }

    #[test]
    fn a_parked_worker_wakes_for_the_next_job() {
        let mut pool = Pool::new(2.into()).unwrap();
        thread::sleep(10 * SPIN_BEFORE_PARKING);
        // Neither unit can finish unless the other runs beside it.
        let both_running = std::sync::Barrier::new(2);
        let leaders = AtomicUsize::new(0);
        pool.split(2, 1, |_| _ = leaders.fetch_add(both_running.wait().is_leader().into(), Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }

    #[test]
    fn the_share_of_a_thread_that_is_held_up_is_done_by_the_others() {
        let mut pool = Pool::new(3.into()).unwrap();
        let done = AtomicUsize::new(0);
        pool.split(90, 1, |range| {
            done.fetch_add(range.len(), Relaxed);
            while range.contains(&30) && done.load(Relaxed) < 90 {
                thread::yield_now();
            }
        });
    }

    #[test]
    fn decoding_and_batches_each_keep_to_their_own_number_of_threads() {
        let mut pool = Pool::new(Threads { decoding: 2, batch: 4 }).unwrap();
        for (rows, expected) in [(1, 2), (DECODING_ROWS + 1, 4), (DECODING_ROWS, 2)] {
            let all_running = std::sync::Barrier::new(expected);
            let seen = Mutex::new(std::collections::HashSet::new());
            pool.operation("test", rows, |pool| {
                pool.split(64, 1, |_| {
                    if seen.lock().unwrap().insert(thread::current().id()) {
                        all_running.wait();
                    }
                });
            });
            assert_eq!(seen.into_inner().unwrap().len(), expected);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::new(3.into()).unwrap();
        assert!(
            catch_unwind(AssertUnwindSafe(|| pool.split(50, 1, |range| assert!(!range.contains(&40)))))
                .is_err()
        );
        let done = AtomicUsize::new(0);
        pool.split(50, 1, |range| _ = done.fetch_add(range.len(), Relaxed));
        assert_eq!(done.into_inner(), 50);
    }
}
