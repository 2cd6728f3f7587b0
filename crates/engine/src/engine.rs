//! A scheduler on a thread of its own.

use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use crate::worker::JoinOnDrop;
use crate::{Error, ModelInfo, ParkedCache, Result, Scheduler, SchedulerHandle};

/// The longest that one layer may take. The largest model needs about half a second for 256 rows on two cores.
const LAYER_TIME_LIMIT: Duration = Duration::from_secs(20);
/// The time limit applies to a step of up to this many rows, and grows in proportion beyond that.
const ROWS_IN_LIMIT: usize = 256;
/// How long a step waits for a grammar before it goes on without that request.
const GUIDE_TIMEOUT: Duration = Duration::from_millis(10);

type Worker = JoinOnDrop<Option<ParkedCache>>;

/// A running model. It dereferences to the [`SchedulerHandle`] that takes its requests. Dropping it [stops](Self::stop) it.
pub struct Engine {
    handle: SchedulerHandle,
    /// `None` once it has been stopped.
    worker: Mutex<Option<Worker>>,
    /// Held while it stops, so that a second caller waits for that too.
    stopping: Mutex<()>,
}

impl Engine {
    /// Starts the thread. If the device is lost, the thread frees the model, calls `on_lost` with the cause, and ends.
    pub fn start(
        (mut scheduler, handle): (Scheduler, SchedulerHandle),
        on_lost: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Self> {
        scheduler.use_guide_threads(GUIDE_TIMEOUT);
        let serve = move || scheduler.serve().map_err(on_lost).ok();
        let thread = thread::Builder::new().name("shohin-engine".to_owned()).spawn(serve);
        let worker = JoinOnDrop::new(thread.map_err(|_| Error::Stopped)?);
        Ok(Self { handle, worker: Mutex::new(Some(worker)), stopping: Mutex::default() })
    }

    /// Cancels all requests, and waits until the cache on disk is written and the model is freed. The first call returns
    /// the prefix cache, unless the device was lost.
    pub fn stop(&self) -> Option<ParkedCache> {
        self.handle.stop();
        let _turn = self.stopping.lock().unwrap_or_else(PoisonError::into_inner);
        let worker = self.worker().take();
        worker?.join()?
    }

    /// Whether its thread is still alive.
    pub fn is_running(&self) -> bool {
        self.worker().as_ref().is_some_and(JoinOnDrop::is_running)
    }

    /// An error if it has stopped, or has work and is not advancing.
    pub fn check_health(&self) -> Result<()> {
        let ModelInfo { heartbeat, step_rows, .. } = self.info();
        let time_since_beat = heartbeat.time_since_beat();
        if !self.is_running() {
            Err(Error::Stopped)
        } else if time_since_beat > LAYER_TIME_LIMIT * step_rows.div_ceil(ROWS_IN_LIMIT) as u32 {
            Err(Error::Stalled(time_since_beat.as_secs()))
        } else {
            Ok(())
        }
    }

    fn worker(&self) -> MutexGuard<'_, Option<Worker>> {
        self.worker.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Deref for Engine {
    type Target = SchedulerHandle;

    fn deref(&self) -> &SchedulerHandle {
        &self.handle
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}
