//! The prefix cache's second tier: a folder that outlives the process.
//!
//! Whatever enters the memory cache is also written to disk by a background thread. That thread shares the pages rather
//! than copying them, so they count against the budget until written. `memory::restore` reads them back.

mod file_name;
mod folder;
mod record;
mod save;
mod search;
mod store;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

pub use self::folder::{CacheFolder, CacheUsage};
pub use self::save::DiskLimit;
pub use self::search::{Search, SearchResult};
pub use self::store::{ModelIdentity, ModelStore, PrefixFiles};
use crate::ModelInfo;
use crate::cache_key::{CacheKey, OwnedKey};
use crate::kv::Kv;
use crate::worker::JoinOnDrop;

/// The disk cache of a model and any draft model. Dropping it waits for pending writes.
pub struct DiskCache {
    /// The target model's store, then any draft model's.
    pub(crate) stores: Arc<[ModelStore]>,
    // The fields drop in order: closing the queue is what lets the thread end.
    queue: mpsc::Sender<(OwnedKey, Kv)>,
    _writer: JoinOnDrop,
    /// One message for each sequence that has been written and released.
    written: mpsc::Receiver<()>,
    unwritten: usize,
    /// Each thread that is reading pages holds a clone.
    pub(crate) readers: Arc<()>,
}

impl DiskCache {
    /// The most tokens that a folder holds, however small their KV.
    pub const MAX_TOKENS: usize = save::MAX_FILES * shohin_backend::PAGE_TOKENS;

    /// Trims the folder to `limit` and starts the writer thread. `models` has the target, then any draft model.
    pub fn new(
        folder: CacheFolder,
        limit: DiskLimit,
        models: &[(ModelIdentity, ModelInfo)],
    ) -> io::Result<Self> {
        save::trim(&folder, limit)?;
        let folder = Arc::new(folder);
        let stores: Arc<[_]> =
            models.iter().map(|(identity, info)| ModelStore::new(folder.clone(), identity, info)).collect();
        let (queue, jobs) = mpsc::channel::<(OwnedKey, Kv)>();
        let (report, written) = mpsc::channel();
        let writer_stores = stores.clone();
        let write_all = move || {
            let mut reported = Vec::new();
            for (key, kv) in jobs {
                if let Err(error) = save_all(&writer_stores, limit, key.as_key(), kv)
                    && !reported.contains(&error.kind())
                {
                    log::warn!("not all of the cache could be saved in {}: {error}", folder.path().display());
                    reported.push(error.kind());
                }
                let _ = report.send(());
            }
        };
        let writer = JoinOnDrop::new(thread::Builder::new().name("shohin-disk".to_owned()).spawn(write_all)?);
        Ok(Self { stores, queue, _writer: writer, written, unwritten: 0, readers: Arc::default() })
    }

    /// Queues `kv`, which covers a prefix of `key`, to be written.
    pub(crate) fn save(&mut self, key: CacheKey<'_>, kv: Kv) {
        self.unwritten += usize::from(self.queue.send((key.into_owned(), kv)).is_ok());
    }

    /// Whether the writer thread still holds any KV.
    pub(crate) fn is_writing(&mut self) -> bool {
        loop {
            match self.written.try_recv() {
                Ok(()) => self.unwritten -= 1,
                Err(TryRecvError::Empty) => return self.unwritten > 0,
                Err(TryRecvError::Disconnected) => return false,
            }
        }
    }

    /// Whether a reader thread holds any KV.
    pub(crate) fn is_reading(&self) -> bool {
        Arc::strong_count(&self.readers) > 1
    }
}

impl Drop for DiskCache {
    /// Waits for the reader threads. They hold device memory, and the device may be dropped next.
    fn drop(&mut self) {
        while self.is_reading() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Takes `kv` by value, so that its pages are released before the write is reported.
fn save_all(stores: &[ModelStore], limit: DiskLimit, key: CacheKey<'_>, kv: Kv) -> io::Result<()> {
    let mut parts = stores.iter().zip([kv.target, kv.drafter]).filter(|(_, part)| !part.is_empty());
    parts.try_for_each(|(store, part)| save::save(store, limit, key, &part))
}
