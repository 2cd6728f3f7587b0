//! The thread pool's memory ordering, under loom. x86 orders more than the code asks for, and so does an emulator
//! on it, so no other test would see a fault that shows on Arm.

#![cfg(all(target_arch = "x86_64", target_os = "linux"))]
#![expect(unsafe_code, reason = "jobs share memory with nothing but the pool to order them")]

#[path = "../src/pool/workers.rs"]
mod workers;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicUsize};

    pub(crate) use super::thread;

    /// Workers park at once, so a lost wake-up shows as a deadlock.
    pub const SPIN_BEFORE_PARKING: std::time::Duration = std::time::Duration::ZERO;

    pub fn spin_until(ready: impl Fn() -> bool) -> bool {
        ready()
    }
}

/// Loom's own `unpark` orders memory even for a thread that never parks, which would hide a job that is badly posted.
mod thread {
    use std::cell::OnceCell;
    use std::sync::Arc;

    use loom::sync::Notify;
    pub use loom::thread::yield_now;

    loom::thread_local!(static WAKER: OnceCell<Arc<Notify>> = OnceCell::new());

    pub struct Builder;
    pub struct JoinHandle<T>(loom::thread::JoinHandle<T>, Arc<Notify>);

    impl Builder {
        pub fn new() -> Self {
            Self
        }

        pub fn name(self, _: String) -> Self {
            self
        }

        pub fn spawn(self, run: impl FnOnce() + 'static) -> std::io::Result<JoinHandle<()>> {
            let waker = Arc::new(Notify::new());
            let own = waker.clone();
            let run = move || {
                WAKER.with(|waker| waker.set(own).unwrap());
                run()
            };
            Ok(JoinHandle(loom::thread::spawn(run), waker))
        }
    }

    impl<T> JoinHandle<T> {
        pub fn thread(&self) -> &Self {
            self
        }

        pub fn unpark(&self) {
            self.1.notify();
        }

        pub fn join(self) -> std::thread::Result<T> {
            self.0.join()
        }
    }

    pub fn park() {
        WAKER.with(|waker| waker.get().unwrap().clone()).wait();
    }
}

/// A counter for which loom reports any two unordered accesses.
struct Counter(sync::UnsafeCell<usize>);

// SAFETY: loom fails the test on a data race.
unsafe impl Sync for Counter {}

impl Counter {
    fn add_one(&self) -> usize {
        // SAFETY: loom fails the test on a data race.
        self.0.with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

fn explore(threads: usize, jobs: usize, preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let mut workers = workers::Workers::new(threads).unwrap();
        let counters = Vec::from_iter((0..threads).map(|_| Counter(sync::UnsafeCell::new(0))));
        for job in 0..jobs {
            counters.iter().for_each(|counter| assert_eq!(counter.add_one(), 2 * job));
            workers.split(threads, threads, 1, &|units| {
                counters[units].iter().for_each(|counter| _ = counter.add_one())
            });
        }
        counters.iter().for_each(|counter| assert_eq!(counter.add_one(), 2 * jobs));
    });
}

#[test]
fn a_worker_sees_each_job_and_its_inputs_and_the_caller_sees_the_results() {
    explore(2, 2, 2);
}

#[test]
fn two_workers_see_each_job_and_the_caller_sees_the_results() {
    explore(3, 1, 1);
}
