//! Allocates KV within one budget in bytes. It covers the pages and recurrent states of running requests and of the
//! prefix cache, in the target and the draft model, and the cache's index. The cache is evicted to make room for
//! requests.

mod budget;
mod cache;
mod evictions;
mod parked;
mod restore;

pub use self::budget::{Account, Budget};
pub use self::cache::{Prefix, PrefixCache, SnapshotReason};
pub use self::parked::ParkedCache;
pub use self::restore::RestoreJob;
use crate::cache_key::CacheKey;
use crate::kv::Kv;
use crate::{DiskCache, Error, Model, Sequence};

/// Why KV could not be reserved.
pub enum Shortage {
    /// The disk threads or another engine hold memory that they will release.
    Temporary,
    /// Another engine has priority, so this one must preempt a request.
    LowerPriority,
    /// The running requests hold all that there is.
    Exhausted(Error),
}

pub struct KvManager {
    pub cache: PrefixCache,
    pub disk: Option<DiskCache>,
    pub account: Account,
}

impl KvManager {
    pub fn new(account: Account, cache: PrefixCache) -> Self {
        Self { cache, disk: None, account }
    }

    /// Evicts as much of the cache as other engines are waiting for, or as is over a limit that was lowered.
    pub fn evict_for_other_engines(&mut self) {
        let Self { cache, disk, account } = self;
        let is_wanted = || account.budget.used() + account.wanted_by_others() > account.budget.limit();
        // Dropping what is still to be written would free nothing.
        while is_wanted() && !disk.as_mut().is_some_and(DiskCache::is_writing) && cache.evict() {}
        account.set_has_cache(!cache.is_empty());
    }

    /// Caches the prefix of `key` that `kv` covers, in memory and on any disk.
    pub fn store(&mut self, key: CacheKey<'_>, kv: Kv, reason: SnapshotReason) {
        if let Some(stored) = self.cache.store(key, kv, reason) {
            self.save(key, || stored);
        }
    }

    /// Writes the prefix of `key` that `kv` covers to any disk, or marks it as used there. It is not
    /// cached in memory.
    pub fn save(&mut self, key: CacheKey<'_>, kv: impl FnOnce() -> Kv) {
        if let Some(disk) = self.disk.as_mut().filter(|_| !key.scope.is_private()) {
            disk.save(key, kv());
        }
    }

    /// Reserves KV in `sequence` for `count` more tokens, evicting from the cache if needed. It never blocks.
    pub fn reserve(
        &mut self,
        model: &mut dyn Model,
        sequence: &mut Sequence,
        count: usize,
    ) -> Result<(), Shortage> {
        if sequence.bytes_to_allocate(model.info(), count) == 0 {
            return model.reserve(sequence, count).map_err(Shortage::Exhausted);
        }
        loop {
            // Checked before reserving, since a disk thread may release its memory at any moment.
            let is_writing = self.disk.as_mut().is_some_and(DiskCache::is_writing);
            let is_reading = self.disk.as_ref().is_some_and(DiskCache::is_reading);
            // Recomputed each time, since a page that the cache no longer shares needs no copy.
            let wanted = sequence.bytes_to_allocate(model.info(), count);
            // Rounded down to whole pages, so that a limit of N pages holds N pages.
            let index = self.cache.index_bytes() / model.info().page_bytes() * model.info().page_bytes();
            let needed = wanted + index + self.account.budget.used();
            let limit = self.account.budget.limit();
            let outcome = if needed <= limit {
                model.reserve(sequence, count)
            } else {
                Err(Error::MemoryExceeded { tokens: sequence.len() + count, needed, limit })
            };
            let Err(error) = outcome else {
                self.account.request_bytes(0);
                return Ok(());
            };
            if self.account.budget.evict_parked() {
                continue;
            }
            // Dropping what is still to be written would free nothing.
            if is_writing {
                return Err(Shortage::Temporary);
            }
            let is_over_limit = needed > limit;
            if is_over_limit && self.account.has_larger_cache_elsewhere() {
                self.account.request_bytes(wanted + index);
                return Err(Shortage::Temporary);
            }
            if self.cache.evict() {
                continue;
            }
            return Err(if is_reading {
                Shortage::Temporary
            } else if !is_over_limit || !self.account.others_hold_memory() {
                Shortage::Exhausted(error)
            } else if self.account.take_priority() {
                self.account.request_bytes(wanted);
                Shortage::Temporary
            } else {
                self.account.request_bytes(0);
                Shortage::LowerPriority
            });
        }
    }
}
