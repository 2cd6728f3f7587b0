//! A prefix cache whose model has been unloaded. It waits in its budget for the model to come back, and is the first to
//! give way when memory is short.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::PrefixCache;
use crate::KvMeter;

/// The prefix cache of an engine that has stopped. Dropping it frees what is left of it.
pub struct ParkedCache(pub(super) Arc<Parked>);

pub(super) struct Parked {
    cache: Mutex<PrefixCache>,
    /// The meters that its pages count on.
    pub meters: Vec<KvMeter>,
}

impl ParkedCache {
    pub(super) fn new(cache: PrefixCache, meters: Vec<KvMeter>) -> Self {
        Self(Arc::new(Parked { cache: Mutex::new(cache), meters }))
    }
}

impl Parked {
    pub fn cache(&self) -> MutexGuard<'_, PrefixCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
