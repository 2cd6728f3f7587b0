//! The time, from a source that tests can replace.

use std::sync::Arc;
use std::time::{Duration, Instant};

/// A monotonic clock. The default reads the system's.
#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> Duration + Send + Sync>);

impl Clock {
    /// `now` must never go back.
    pub fn new(now: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self(Arc::new(now))
    }

    /// The time since the clock's origin.
    pub fn now(&self) -> Duration {
        self.0()
    }

    pub(crate) fn seconds_since(&self, start: Duration) -> f64 {
        (self.now() - start).as_secs_f64()
    }
}

impl Default for Clock {
    fn default() -> Self {
        let origin = Instant::now();
        Self::new(move || origin.elapsed())
    }
}
