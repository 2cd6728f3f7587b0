//! The prefix cache's second tier: a folder that outlives the process.
//!
//! Whatever enters the cache in memory is also written, by a thread of its own. That thread shares the pages and
//! copies none, so they count against the memory's limit until they are written.

mod folder;
mod name;
mod record;
mod restoring;
mod saving;
mod shelf;

use std::io;
use std::sync::{Arc, mpsc};
use std::thread;

pub use self::folder::{CacheFolder, Holdings};
pub use self::restoring::restore;
pub use self::shelf::Identity;
use self::shelf::Shelf;
use crate::memory::Kv;
use crate::worker::Worker;
use crate::{ModelInfo, Token};

/// A cache on disk, for a model and any small model that drafts for it. Dropping it waits for what is being written.
pub struct DiskCache {
    /// The model's, and the small model's.
    shelves: Arc<[Shelf]>,
    // The fields drop in order: closing the queue is what lets the thread end.
    queue: mpsc::Sender<(Vec<Token>, Kv)>,
    _writer: Worker,
    /// One message for each sequence that has been written and let go of.
    written: mpsc::Receiver<()>,
    unwritten: usize,
}

impl DiskCache {
    /// The most tokens that a folder holds, however small they are.
    pub const MAX_TOKENS: usize = saving::MAX_FILES * shohin_backend::PAGE_TOKENS;

    /// The folder is kept within `limit` bytes. `models` has the model, and then any small model.
    pub fn new(folder: CacheFolder, limit: u64, models: &[(Identity, ModelInfo)]) -> io::Result<Self> {
        saving::trim(&folder, limit)?;
        let folder = Arc::new(folder);
        let shelves: Arc<[_]> =
            models.iter().map(|(identity, info)| Shelf::new(folder.clone(), identity, info)).collect();
        let ((queue, jobs), (report, written)) = (mpsc::channel::<(Vec<Token>, Kv)>(), mpsc::channel());
        let own_shelves = shelves.clone();
        let write_all = move || {
            let mut reported = Vec::new();
            for (tokens, kv) in jobs {
                if let Err(error) = save_all(&own_shelves, limit, &tokens, kv)
                    && !reported.contains(&error.kind())
                {
                    log::warn!("not all of the cache could be saved in {}: {error}", folder.path().display());
                    reported.push(error.kind());
                }
                let _ = report.send(());
            }
        };
        let writer = Worker::new(thread::Builder::new().name("shohin-disk".to_owned()).spawn(write_all)?);
        Ok(Self { shelves, queue, _writer: writer, written, unwritten: 0 })
    }

    pub(crate) fn shelves(&self) -> Arc<[Shelf]> {
        self.shelves.clone()
    }

    /// `kv` is of some first `tokens`.
    pub(crate) fn save(&mut self, tokens: &[Token], kv: Kv) {
        self.unwritten -= self.written.try_iter().count();
        self.unwritten += usize::from(self.queue.send((tokens.to_vec(), kv)).is_ok());
    }

    /// Waits until one more sequence has been let go of, and says whether any was held.
    pub(crate) fn wait_for_one(&mut self) -> bool {
        let has_come = self.unwritten > 0 && self.written.recv().is_ok();
        self.unwritten -= usize::from(has_come);
        has_come
    }
}

/// It lets go of `kv` before it returns.
fn save_all(shelves: &[Shelf], limit: u64, tokens: &[Token], kv: Kv) -> io::Result<()> {
    let mut parts = shelves.iter().zip([kv.target, kv.drafter]).filter(|(_, part)| !part.is_empty());
    parts.try_for_each(|(shelf, part)| saving::save(shelf, limit, tokens, &part))
}
