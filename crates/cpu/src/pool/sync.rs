//! The pool's synchronisation primitives, with loom's interface so that `tests/ordering.rs` can swap them.

pub use std::sync::atomic::{AtomicBool, AtomicUsize};
pub use std::thread;
use std::time::Duration;

/// Long enough to bridge the sampling between two tokens.
pub const SPIN_BEFORE_PARKING: Duration = Duration::from_millis(2);
const SPINS_BEFORE_YIELDING: usize = 256;

pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

pub fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_BEFORE_YIELDING {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}
