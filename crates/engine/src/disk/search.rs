//! Finding a prompt's files and reading them. This waits for the disk, so none of it runs on the engine's thread.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use super::file_name::FileName;
use super::store::{ModelStore, PrefixFiles};
use crate::Sequence;
use crate::cache_key::OwnedKey;

/// A search of one model's files for one prompt.
pub struct Search {
    pub stores: Arc<[ModelStore]>,
    pub store: usize,
    pub key: OwnedKey,
    /// The shortest prefix that is worth restoring.
    pub min_tokens: usize,
    /// The folder's files, less those that have been ruled out.
    pub names: BTreeSet<FileName>,
}

pub enum SearchResult {
    /// The files of the longest prefix, still to be read.
    Found(Search, PrefixFiles),
    Read(Sequence),
    Missed,
}

impl Search {
    pub fn begin(mut self) -> SearchResult {
        self.names = self.stores[self.store].folder.names().unwrap_or_default();
        self.find()
    }

    /// Searches again, without the file `name`.
    pub fn retry_without(mut self, name: FileName) -> SearchResult {
        self.names.remove(&name);
        self.find()
    }

    /// Reads the pages of `sequence` from index `first` on, and then any state. Stops early once `wanted` is dropped.
    pub fn read(
        self,
        prefix: &PrefixFiles,
        mut sequence: Sequence,
        first: usize,
        wanted: &Weak<()>,
    ) -> SearchResult {
        let ModelStore { folder, info, .. } = &self.stores[self.store];
        for (index, &(name, _)) in prefix.pages.iter().enumerate().skip(first) {
            if wanted.strong_count() == 0 {
                return SearchResult::Missed;
            }
            if let Err(error) =
                folder.open(name).and_then(|record| record.read_into(sequence.page_mut(index)))
            {
                return self.handle_read_error(prefix, name, &error);
            }
            info.heartbeat.beat();
        }
        let Some(name) = prefix.state else {
            sequence.finish_restore(info);
            return SearchResult::Read(sequence);
        };
        let outcome = folder.open(name).and_then(|record| {
            let state = sequence.set_snapshot(record.header.hidden[..].into());
            record.read_into(state)
        });
        if let Err(error) = outcome {
            return self.handle_read_error(prefix, name, &error);
        }
        folder.touch(name, SystemTime::now());
        SearchResult::Read(sequence)
    }

    fn find(self) -> SearchResult {
        let prefix = self.stores[self.store].find(&self.names, self.key.as_key());
        if prefix.tokens() < self.min_tokens {
            SearchResult::Missed
        } else {
            SearchResult::Found(self, prefix)
        }
    }

    fn handle_read_error(self, prefix: &PrefixFiles, failed: FileName, error: &io::Error) -> SearchResult {
        let folder = &self.stores[self.store].folder;
        folder.discard(failed, error);
        // Damage often affects several files, and the later ones are about to be recomputed anyway.
        if [ErrorKind::InvalidData, ErrorKind::UnexpectedEof].contains(&error.kind()) {
            let files = prefix.pages.iter().map(|page| page.0).chain(prefix.state);
            files.skip_while(|&name| name != failed).for_each(|name| _ = folder.remove(name));
        }
        self.retry_without(failed)
    }
}
