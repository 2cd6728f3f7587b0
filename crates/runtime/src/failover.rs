//! Going on with the CPU when a GPU is lost.

use std::sync::{Arc, OnceLock};

use shohin_engine::{Engine, Error, ParkedCache, Result, Scheduler, SchedulerHandle};

/// Loads the model again, on the CPU. If it cannot, it logs why.
pub type Standby = Box<dyn FnOnce() -> Option<(Scheduler, SchedulerHandle)> + Send>;

/// A model's engine, and the one that replaces it if its device is lost.
pub struct Failover {
    first: Engine,
    loss: Arc<Loss>,
}

#[derive(Default)]
struct Loss {
    /// The error that ended the first device.
    cause: OnceLock<String>,
    replacement: OnceLock<Engine>,
}

impl Failover {
    /// Starts the first engine.
    pub fn start(scheduler: (Scheduler, SchedulerHandle), standby: Option<Standby>) -> Result<Self> {
        let loss = Arc::<Loss>::default();
        let shared = loss.clone();
        let on_lost = move |error: Error| {
            shared.cause.get_or_init(|| error.to_string());
            let Some(standby) = standby else {
                return log::error!("{error}; start again, or use --device cpu");
            };
            log::warn!("{error}; later requests will run on the CPU, where a seed gives other text");
            match standby().map(|scheduler| Engine::start(scheduler, |error| log::error!("{error}"))) {
                Some(Ok(engine)) => _ = shared.replacement.set(engine),
                Some(Err(error)) => log::error!("{error}"),
                None => {}
            }
        };
        Ok(Self { first: Engine::start(scheduler, on_lost)?, loss })
    }

    /// The engine that takes requests now.
    pub fn current(&self) -> &Engine {
        self.loss.replacement.get().unwrap_or(&self.first)
    }

    /// If `error` says that the engine has stopped, and its device was lost, says that instead.
    pub fn explain(&self, error: Error) -> Error {
        match (error, self.loss.cause.get()) {
            (Error::Stopped, Some(cause)) if self.current().is_running() => Error::Interrupted(format!(
                "{cause}; the model is being loaded on the CPU, so try again shortly"
            )),
            (Error::Stopped, Some(cause)) => Error::Interrupted(format!("{cause}; start again")),
            (error, _) => error,
        }
    }

    /// Returns the first engine's cache, unless its device was lost.
    pub(crate) fn stop(&self) -> Option<ParkedCache> {
        // The first engine's thread is the one that starts the replacement, so it must end first.
        let cache = self.first.stop();
        self.current().stop();
        cache
    }
}
