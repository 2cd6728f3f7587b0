//! Restores a prompt's KV from the disk cache while other requests run.
//!
//! For the target and then any draft model: a background thread finds the files, the engine's thread reserves memory
//! for them, and a background thread reads them into it.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use shohin_backend::PAGE_TOKENS;

use super::{KvManager, Shortage};
use crate::cache_key::{CacheKey, OwnedKey};
use crate::disk::{DiskCache, ModelStore, PrefixFiles, Search, SearchResult};
use crate::kv::Kv;
use crate::{Model, Sequence};

/// Most searches miss, and quickly. Waiting this long for one saves its request from skipping a whole step.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(5);

/// A restore in progress. Dropping it cancels the read.
pub struct RestoreJob {
    stores: Arc<[ModelStore]>,
    /// See [`DiskCache::is_reading`].
    readers: Weak<()>,
    key: OwnedKey,
    /// The longest KV found so far.
    kv: Kv,
    /// The index of the store being searched: 0 for the target, 1 for the draft model.
    store: usize,
    stage: Stage,
    /// The reader thread stops once this is dropped.
    wanted: Arc<()>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Unsearched,
    /// Waiting for a background thread; the next poll may block for this long.
    Waiting(Receiver<SearchResult>, Duration),
    /// Waiting for memory to read the files into.
    Reserving(Box<Search>, PrefixFiles),
}

impl RestoreJob {
    /// `kv` is what the request has already, for a prefix of `key`.
    pub fn new(disk: &DiskCache, key: CacheKey<'_>, kv: Kv) -> Self {
        Self {
            stores: disk.stores.clone(),
            readers: Arc::downgrade(&disk.readers),
            key: key.into_owned(),
            kv,
            store: 0,
            stage: Stage::Unsearched,
            wanted: Arc::default(),
        }
    }

    /// Does all that needs no waiting for the disk. Returns the KV once the restore is complete.
    pub fn advance<'a>(
        &mut self,
        memory: &mut KvManager,
        model: &'a mut dyn Model,
        mut drafter: Option<&'a mut dyn Model>,
    ) -> Option<Kv> {
        while self.store < self.stores.len() {
            self.stage = match std::mem::take(&mut self.stage) {
                Stage::Unsearched => self.search(),
                Stage::Waiting(thread, timeout) => match thread.recv_timeout(timeout) {
                    Ok(outcome) => self.take(outcome),
                    Err(RecvTimeoutError::Disconnected) => self.take(SearchResult::Missed),
                    Err(RecvTimeoutError::Timeout) => {
                        self.stage = Stage::Waiting(thread, Duration::ZERO);
                        return None;
                    }
                },
                Stage::Reserving(search, prefix) => {
                    let model = if self.store == 0 {
                        &mut *model
                    } else {
                        drafter.as_deref_mut().expect("only a draft model has a second store")
                    };
                    match self.reserve(search, prefix, memory, model) {
                        later @ Stage::Reserving(..) => {
                            self.stage = later;
                            return None;
                        }
                        stage => stage,
                    }
                }
            };
        }
        Some(std::mem::take(&mut self.kv))
    }

    /// The part of the KV that the current store is for.
    fn sequence(&mut self) -> &mut Sequence {
        if self.store == 0 { &mut self.kv.target } else { &mut self.kv.drafter }
    }

    fn search(&mut self) -> Stage {
        let info = &self.stores[self.store].info;
        // Without a snapshot, an MTP head must run the last restored token again to get its hidden state.
        let lost = usize::from(info.has_mtp_head() && info.config.recurrence.is_none());
        let min_tokens = self.sequence().len() + 1 + lost;
        if self.key.tokens.len() < min_tokens {
            return self.take(SearchResult::Missed);
        }
        let search = Search {
            stores: self.stores.clone(),
            store: self.store,
            key: self.key.clone(),
            min_tokens,
            names: BTreeSet::new(),
        };
        in_background(SEARCH_TIMEOUT, None, || search.begin())
    }

    fn take(&mut self, outcome: SearchResult) -> Stage {
        match outcome {
            SearchResult::Found(search, prefix) => return Stage::Reserving(search.into(), prefix),
            SearchResult::Read(longer) if longer.len() > self.sequence().len() => {
                log::debug!("{} tokens came from the cache on disk", longer.len() - self.sequence().len());
                *self.sequence() = longer;
            }
            SearchResult::Read(_) | SearchResult::Missed => {}
        }
        self.store += 1;
        Stage::Unsearched
    }

    /// Reserves memory and starts the read. Full pages that are in memory already are shared instead of read.
    fn reserve(
        &mut self,
        search: Box<Search>,
        prefix: PrefixFiles,
        memory: &mut KvManager,
        model: &mut dyn Model,
    ) -> Stage {
        let mut sequence = self.sequence().full_pages();
        let first = sequence.len() / PAGE_TOKENS;
        for &(name, count) in &prefix.pages[first..] {
            match memory.reserve(model, &mut sequence, count) {
                Ok(()) => sequence.advance(count),
                Err(Shortage::Temporary) => return Stage::Reserving(search, prefix),
                Err(Shortage::Exhausted(_) | Shortage::LowerPriority) => {
                    return in_background(Duration::ZERO, None, move || search.retry_without(name));
                }
            }
        }
        let wanted = Arc::downgrade(&self.wanted);
        in_background(Duration::ZERO, self.readers.upgrade(), move || {
            search.read(&prefix, sequence, first, &wanted)
        })
    }
}

/// Runs `work` on a new thread, which holds `reader` for as long as it holds any pages.
fn in_background(
    timeout: Duration,
    reader: Option<Arc<()>>,
    work: impl FnOnce() -> SearchResult + Send + 'static,
) -> Stage {
    let (sender, outcome) = mpsc::channel();
    let spawned = thread::Builder::new().name("shohin-restore".to_owned()).spawn(move || {
        // If the request has gone, this frees the pages.
        drop(sender.send(work()));
        drop((sender, reader));
    });
    if let Err(error) = spawned {
        log::warn!("cannot start a thread to read the cache on disk: {error}");
    }
    Stage::Waiting(outcome, timeout)
}
