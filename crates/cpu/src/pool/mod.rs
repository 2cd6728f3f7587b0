//! A thread pool for parallel loops.
//!
//! A token takes a few hundred jobs of tens of microseconds each, so workers spin between jobs, and park only when none
//! comes. A job ends when its work is done, not when every worker has seen it, so a descheduled thread delays nobody
//! unless it had claimed work.

mod sync;
mod workers;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::workers::Workers;

/// A handle to the threads. Clones share them, and run one job at a time.
#[derive(Clone)]
pub struct Pool(Arc<Mutex<Workers>>);

impl Pool {
    /// The calling thread counts as one of the `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Workers::new(threads)?))))
    }

    pub fn threads(&self) -> usize {
        self.workers().threads()
    }

    /// Calls `job` on ranges that together cover `0..units` once, and returns when all are done.
    /// Ranges shrink as the work runs out, down to `min_chunk` units, so threads finish together.
    pub fn split(&mut self, units: usize, min_chunk: usize, job: impl Fn(Range<usize>) + Sync) {
        if units <= min_chunk { job(0..units) } else { self.workers().split(units, min_chunk, &job) }
    }

    /// Poisoning is ignored: a job that panicked has still ended, and left the pool consistent.
    fn workers(&self) -> MutexGuard<'_, Workers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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
