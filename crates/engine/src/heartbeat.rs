//! Tracks the engine's progress, so that a health check can tell a stall from a slow step.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::Clock;

/// Beats for each layer that is run, since a whole step of a large model can take half a minute. Clones share it.
#[derive(Clone, Default)]
pub struct Heartbeat(Arc<Mutex<Option<LastBeat>>>);

/// Absent while the engine is idle.
struct LastBeat {
    clock: Clock,
    time: Duration,
}

impl Heartbeat {
    /// Starts the timer, unless it is running already.
    pub(crate) fn set_busy(&self, clock: &Clock) {
        self.last().get_or_insert_with(|| LastBeat { clock: clock.clone(), time: clock.now() });
    }

    pub(crate) fn beat(&self) {
        if let Some(last) = self.last().as_mut() {
            last.time = last.clock.now();
        }
    }

    /// Stops the timer: an idle engine is not stalled.
    pub(crate) fn set_idle(&self) {
        *self.last() = None;
    }

    /// The time since the last beat; zero while the engine is idle.
    pub fn time_since_beat(&self) -> Duration {
        self.last().as_ref().map_or(Duration::ZERO, |last| last.clock.now().saturating_sub(last.time))
    }

    fn last(&self) -> MutexGuard<'_, Option<LastBeat>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Heartbeat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heartbeat").finish_non_exhaustive()
    }
}
