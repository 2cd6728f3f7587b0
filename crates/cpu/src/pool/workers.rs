//! Hands a job to the worker threads and waits for it. `tests/ordering.rs` runs this file under loom.
//!
//! Each thread is dealt a **share** of the job's units, with a counter on a cache line of its own. So threads do not
//! contend while they work, and each goes through neighbouring units. One that has finished helps with others' shares.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use super::sync::{AtomicBool, AtomicUsize, SPIN_BEFORE_PARKING, UnsafeCell, spin_until, thread};

/// A worker stops looking for others to help once this many in a row need none. Were each to look at every share, a
/// job's cache misses would grow with the square of the threads.
const PATIENCE: usize = 3;

#[derive(Clone, Copy)]
struct Job<'a> {
    run: &'a (dyn Fn(Range<usize>) + Sync),
    units: usize,
    shares: usize,
}

impl Job<'_> {
    /// The first unit of a share, and the end of the one before.
    fn start(&self, share: usize) -> usize {
        self.units * share / self.shares
    }
}

/// Has two cache lines to itself, since processors fetch them in pairs.
#[repr(align(128))]
struct Padded<T>(T);

pub struct Workers {
    state: Arc<JobState>,
    handles: Vec<thread::JoinHandle<()>>,
}

struct JobState {
    /// Written only while no unit is unfinished.
    job: UnsafeCell<Job<'static>>,
    min_chunk: AtomicUsize,
    /// For each thread, how many units at the end of its share nobody has claimed.
    unclaimed: Box<[Padded<AtomicUsize>]>,
    unfinished: Padded<AtomicUsize>,
    panicked: AtomicBool,
    closing: Padded<AtomicBool>,
}

// SAFETY: `job` is read only by a thread holding an unfinished claim, and written only when there is none.
unsafe impl Sync for JobState {}

impl Workers {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let state = Arc::new(JobState {
            job: UnsafeCell::new(Job { run: &|_| {}, units: 0, shares: 1 }),
            min_chunk: AtomicUsize::new(1),
            unclaimed: (0..threads).map(|_| Padded(AtomicUsize::new(0))).collect(),
            unfinished: Padded(AtomicUsize::new(0)),
            panicked: AtomicBool::new(false),
            closing: Padded(AtomicBool::new(false)),
        });
        let mut workers = Self { state, handles: Vec::new() };
        for index in 1..threads {
            let state = workers.state.clone();
            let builder = thread::Builder::new().name(format!("shohin-cpu-{index}"));
            workers.handles.push(builder.spawn(move || state.serve(index))?);
        }
        Ok(workers)
    }

    /// Runs a job on the first `threads` threads, of which the caller is number 0. The others are left asleep.
    pub fn split(
        &mut self,
        threads: usize,
        units: usize,
        min_chunk: usize,
        run: &(dyn Fn(Range<usize>) + Sync),
    ) {
        let state = &*self.state;
        let job = Job { run, units, shares: threads };
        // SAFETY: the last job is finished, and `&mut self` keeps others from posting. The reference
        // does not outlive `run`: it is used only under a claim, and we wait for every claim below.
        state.job.with_mut(|posted| unsafe { *posted = std::mem::transmute::<Job<'_>, Job<'static>>(job) });
        state.min_chunk.store(min_chunk.max(1), Relaxed);
        state.unfinished.0.store(units, Relaxed);
        for (share, Padded(unclaimed)) in state.unclaimed[..threads].iter().enumerate() {
            unclaimed.store(job.start(share + 1) - job.start(share), Release);
        }
        wake(&self.handles[..threads - 1]);

        // The caller looks at every share, so the job ends even if no worker ever wakes.
        state.finish((0..threads).map(|share| state.work_on(share)).sum());
        while !spin_until(|| state.unfinished.0.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!state.panicked.swap(false, Relaxed), "a job of the thread pool panicked");
    }
}

/// Unparking a running thread is one atomic swap, and makes its next `park` return at once, so no wake-up can be lost.
fn wake(workers: &[thread::JoinHandle<()>]) {
    workers.iter().for_each(|worker| worker.thread().unpark());
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.state.closing.0.store(true, Release);
        wake(&self.handles);
        for worker in self.handles.drain(..) {
            // A job's panic was caught, and reported by `split`.
            let _ = worker.join();
        }
    }
}

impl JobState {
    fn serve(&self, own: usize) {
        let mut idle_since = None;
        while !self.closing.0.load(Acquire) {
            if spin_until(|| self.unclaimed[own].0.load(Relaxed) > 0) {
                self.work(own);
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN_BEFORE_PARKING {
                thread::yield_now();
            } else {
                thread::park();
                idle_since = None;
            }
        }
    }

    /// Does a worker's own share, and then helps those after it.
    fn work(&self, own: usize) {
        let mut done = self.work_on(own);
        if done == 0 {
            return;
        }
        // SAFETY: the units that we did count as unfinished until the end of this function.
        let shares = self.job.with(|posted| unsafe { (*posted).shares });
        let mut in_vain = 0;
        for other in (own + 1..shares).chain(0..own) {
            let helped = self.work_on(other);
            done += helped;
            in_vain = if helped == 0 { in_vain + 1 } else { 0 };
            if in_vain == PATIENCE {
                break;
            }
        }
        self.finish(done);
    }

    /// Runs chunks of a share until all of it is claimed. Returns the units done, which the caller must `finish`.
    fn work_on(&self, share: usize) -> usize {
        let mut done = 0;
        while let Some((left, claimed)) = self.claim(share) {
            // SAFETY: our claim is unfinished, so the job is the one it was counted from, and is alive.
            let job = self.job.with(|posted| unsafe { *posted });
            let start = job.start(share + 1) - left;
            if catch_unwind(AssertUnwindSafe(|| (job.run)(start..start + claimed))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            done += claimed;
        }
        done
    }

    /// Claims a third of what is left of a share. Returns how many units were unclaimed before, and how many were taken.
    fn claim(&self, share: usize) -> Option<(usize, usize)> {
        let mut claimed = 0;
        let take = |left: usize| {
            claimed = (left / 3).max(self.min_chunk.load(Relaxed)).min(left);
            (left > 0).then(|| left - claimed)
        };
        let left = self.unclaimed[share].0.fetch_update(Acquire, Relaxed, take).ok()?;
        Some((left, claimed))
    }

    fn finish(&self, units: usize) {
        self.unfinished.0.fetch_sub(units, Release);
    }
}
