//! Threads that share out ranges of work.
//!
//! A token is a few hundred jobs of tens of microseconds, so workers spin between jobs, and park only
//! when none comes. A job is over when its work is done, not when every worker has seen it: a thread
//! that the system has put aside holds nobody up unless it had claimed something.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Long enough to bridge the sampling between two tokens.
const SPIN_BEFORE_PARKING: Duration = Duration::from_millis(2);
const SPINS_BEFORE_YIELDING: usize = 256;

type Job<'a> = &'a (dyn Fn(Range<usize>) + Sync);

/// Clones share the threads, and take turns at them.
#[derive(Clone)]
pub struct Pool(Arc<Mutex<Crew>>);

struct Crew {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

struct Board {
    threads: usize,
    /// The job and its number of units. Written only while no unit is unfinished.
    job: UnsafeCell<(Job<'static>, usize)>,
    least_claim: AtomicUsize,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

// SAFETY: `job` is read only by a thread holding an unfinished claim, and written only when there is none.
unsafe impl Sync for Board {}

impl Pool {
    /// The calling thread counts as one of the `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let board = Arc::new(Board {
            threads,
            job: UnsafeCell::new((&|_| {}, 0)),
            least_claim: AtomicUsize::new(1),
            unclaimed: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let mut crew = Crew { board, workers: Vec::new() };
        for index in 1..threads {
            let board = crew.board.clone();
            crew.workers.push(
                thread::Builder::new().name(format!("shohin-cpu-{index}")).spawn(move || board.serve())?,
            );
        }
        Ok(Self(Arc::new(Mutex::new(crew))))
    }

    pub fn threads(&self) -> usize {
        self.crew().board.threads
    }

    /// Calls `job` on ranges that together cover `0..units` once, and returns when all are done.
    /// Ranges shrink as the work runs out, down to `least_claim` units, so threads finish together.
    pub fn split(&mut self, units: usize, least_claim: usize, job: impl Fn(Range<usize>) + Sync) {
        if units <= least_claim { job(0..units) } else { self.crew().split(units, least_claim, &job) }
    }

    /// A job that panicked has still ended, and left nothing half done.
    fn crew(&self) -> MutexGuard<'_, Crew> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Crew {
    fn split(&mut self, units: usize, least_claim: usize, job: Job<'_>) {
        if self.workers.is_empty() {
            return job(0..units);
        }
        let board = &*self.board;
        // SAFETY: the last job is finished, and `&mut self` keeps others from posting. The reference
        // does not outlive `job`: it is used only under a claim, and we wait for every claim below.
        unsafe { *board.job.get() = (std::mem::transmute::<Job<'_>, Job<'static>>(job), units) };
        board.least_claim.store(least_claim.max(1), Relaxed);
        board.unfinished.store(units, Relaxed);
        board.unclaimed.store(units, Release);
        self.wake_workers();

        board.work();
        while !spin_until(|| board.unfinished.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!board.panicked.swap(false, Relaxed), "a job of the thread pool panicked");
    }

    /// Unparking a running thread is one atomic swap, and makes its next `park` return at once, so
    /// no wake-up can be lost.
    fn wake_workers(&self) {
        for worker in &self.workers {
            worker.thread().unpark();
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.board.closing.store(true, Release);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            // A job's panic was caught, and reported by `split`.
            let _ = worker.join();
        }
    }
}

impl Board {
    fn serve(&self) {
        let mut idle_since = None;
        while !self.closing.load(Acquire) {
            if spin_until(|| self.unclaimed.load(Relaxed) > 0) {
                self.work();
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN_BEFORE_PARKING {
                thread::yield_now();
            } else {
                thread::park();
                idle_since = None;
            }
        }
    }

    fn work(&self) {
        while let Some((left, claimed)) = self.claim() {
            // SAFETY: our claim is unfinished, so the job is the one it was counted from, and is alive.
            let (job, units) = unsafe { *self.job.get() };
            let start = units - left;
            if catch_unwind(AssertUnwindSafe(|| job(start..start + claimed))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(claimed, Release);
        }
    }

    /// The units that were left, and how many of them are now ours.
    fn claim(&self) -> Option<(usize, usize)> {
        let mut claimed = 0;
        let take_share = |left: usize| {
            claimed = (left / (2 * self.threads)).max(self.least_claim.load(Relaxed)).min(left);
            (left > 0).then(|| left - claimed)
        };
        let left = self.unclaimed.fetch_update(Acquire, Relaxed, take_share).ok()?;
        Some((left, claimed))
    }
}

fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_BEFORE_YIELDING {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_is_done_once_whether_workers_spin_or_sleep() {
        for threads in [1, 2, 5] {
            let mut pool = Pool::new(threads).unwrap();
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
        let mut pool = Pool::new(2).unwrap();
        thread::sleep(10 * SPIN_BEFORE_PARKING);
        // Neither unit can finish unless the other runs beside it.
        let both_running = std::sync::Barrier::new(2);
        let leaders = AtomicUsize::new(0);
        pool.split(2, 1, |_| _ = leaders.fetch_add(both_running.wait().is_leader().into(), Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::new(3).unwrap();
        assert!(
            catch_unwind(AssertUnwindSafe(|| pool.split(50, 1, |range| assert!(!range.contains(&40)))))
                .is_err()
        );
        let done = AtomicUsize::new(0);
        pool.split(50, 1, |range| _ = done.fetch_add(range.len(), Relaxed));
        assert_eq!(done.into_inner(), 50);
    }
}
