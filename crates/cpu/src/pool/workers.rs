//! Hands a job to the worker threads and waits for it. `tests/ordering.rs` runs this file under loom.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use super::sync::{AtomicBool, AtomicUsize, SPIN_BEFORE_PARKING, UnsafeCell, spin_until, thread};

type Job<'a> = &'a (dyn Fn(Range<usize>) + Sync);

pub struct Workers {
    state: Arc<JobState>,
    handles: Vec<thread::JoinHandle<()>>,
}

struct JobState {
    threads: usize,
    /// The job and its number of units. Written only while no unit is unfinished.
    job: UnsafeCell<(Job<'static>, usize)>,
    min_chunk: AtomicUsize,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

// SAFETY: `job` is read only by a thread holding an unfinished claim, and written only when there is none.
unsafe impl Sync for JobState {}

impl Workers {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let state = Arc::new(JobState {
            threads,
            job: UnsafeCell::new((&|_| {}, 0)),
            min_chunk: AtomicUsize::new(1),
            unclaimed: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let mut workers = Self { state, handles: Vec::new() };
        for index in 1..threads {
            let state = workers.state.clone();
            workers.handles.push(
                thread::Builder::new().name(format!("shohin-cpu-{index}")).spawn(move || state.serve())?,
            );
        }
        Ok(workers)
    }

    pub fn threads(&self) -> usize {
        self.state.threads
    }

    pub fn split(&mut self, units: usize, min_chunk: usize, job: Job<'_>) {
        if self.handles.is_empty() {
            return job(0..units);
        }
        let state = &*self.state;
        // SAFETY: the last job is finished, and `&mut self` keeps others from posting. The reference
        // does not outlive `job`: it is used only under a claim, and we wait for every claim below.
        state.job.with_mut(|posted| unsafe {
            *posted = (std::mem::transmute::<Job<'_>, Job<'static>>(job), units)
        });
        state.min_chunk.store(min_chunk.max(1), Relaxed);
        state.unfinished.store(units, Relaxed);
        state.unclaimed.store(units, Release);
        self.wake_workers();

        state.work();
        while !spin_until(|| state.unfinished.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!state.panicked.swap(false, Relaxed), "a job of the thread pool panicked");
    }

    /// Unparking a running thread is one atomic swap, and makes its next `park` return at once, so
    /// no wake-up can be lost.
    fn wake_workers(&self) {
        for worker in &self.handles {
            worker.thread().unpark();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.state.closing.store(true, Release);
        self.wake_workers();
        for worker in self.handles.drain(..) {
            // A job's panic was caught, and reported by `split`.
            let _ = worker.join();
        }
    }
}

impl JobState {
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
            let (job, units) = self.job.with(|posted| unsafe { *posted });
            let start = units - left;
            if catch_unwind(AssertUnwindSafe(|| job(start..start + claimed))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(claimed, Release);
        }
    }

    /// Claims a chunk of the job. Returns how many units were unclaimed before, and how many were taken.
    fn claim(&self) -> Option<(usize, usize)> {
        let mut claimed = 0;
        let take_share = |left: usize| {
            claimed = (left / (2 * self.threads)).max(self.min_chunk.load(Relaxed)).min(left);
            (left > 0).then(|| left - claimed)
        };
        let left = self.unclaimed.fetch_update(Acquire, Relaxed, take_share).ok()?;
        Some((left, claimed))
    }
}
