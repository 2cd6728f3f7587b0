//! The cache folder. Other processes may use it too, so files are written atomically and may vanish at any time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, DirEntry, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use super::file_name::{FileKind, FileName};
use super::record::{self, Header, Record};
use crate::Token;
use crate::model::SharedKv;

/// Starts the name of a file that is still being written. Its writer holds a lock on it.
const UNFINISHED_PREFIX: &str = ".shohin-unfinished-";

/// A folder of cached prefixes. Files that are not shohin's are never touched.
pub struct CacheFolder {
    path: PathBuf,
    /// A file's name determines its tokens, so each header is read only once.
    known_tokens: Mutex<HashMap<FileName, Arc<[Token]>>>,
}

/// What a cache folder holds for one model and its settings.
#[derive(Debug)]
pub struct CacheUsage {
    /// The KV pages.
    pub pages: usize,
    /// The tokens in them.
    pub tokens: usize,
    /// A hybrid's snapshots.
    pub snapshots: usize,
    /// The size of the files.
    pub bytes: u64,
    /// When any of the files was last used.
    pub used_at: SystemTime,
}

pub struct FileEntry {
    pub name: FileName,
    pub bytes: u64,
    pub used_at: SystemTime,
}

impl CacheFolder {
    /// Refers to a folder without creating it, for listing or clearing.
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), known_tokens: Mutex::default() }
    }

    /// Creates the folder if needed, private to this user, and checks that it is writable.
    pub fn create(path: &Path) -> io::Result<Self> {
        let folder = Self::at(path);
        folder.ensure_exists()?;
        if shohin_platform::others_can_write(&fs::metadata(path)?.permissions()) {
            log::warn!("others can write to {}, and so could put false entries in the cache", path.display());
        }
        folder.create_temp_file()?;
        folder.remove_unfinished()?;
        Ok(folder)
    }

    /// The usage of each model and its settings, by label. Unreadable files count under `None`.
    pub fn usage(&self) -> io::Result<BTreeMap<Option<String>, CacheUsage>> {
        let mut all = BTreeMap::new();
        for FileEntry { name, bytes, used_at } in self.list()? {
            let (label, tokens) =
                self.open(name).ok().map(|Record { header, .. }| (header.label, header.tokens.len())).unzip();
            let usage = all.entry(label).or_insert(CacheUsage {
                pages: 0,
                tokens: 0,
                snapshots: 0,
                bytes: 0,
                used_at,
            });
            match name.kind {
                FileKind::Page => {
                    usage.pages += 1;
                    usage.tokens += tokens.unwrap_or(0);
                }
                FileKind::State => usage.snapshots += 1,
            }
            usage.bytes += bytes;
            usage.used_at = usage.used_at.max(used_at);
        }
        Ok(all)
    }

    /// Removes all of shohin's files, and returns the bytes freed.
    pub fn clear(&self) -> io::Result<u64> {
        self.remove_unfinished()?;
        self.list()?.into_iter().map(|file| self.remove(file.name).map(|()| file.bytes)).sum()
    }

    /// Creates the folder. Every save calls this, since a user may delete the folder at any time.
    pub(super) fn ensure_exists(&self) -> io::Result<()> {
        shohin_platform::create_private_folder(&self.path)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn names(&self) -> io::Result<BTreeSet<FileName>> {
        let names: BTreeSet<_> = self.files()?.filter_map(|(text, _)| FileName::parse(&text)).collect();
        self.known_tokens().retain(|name, _| names.contains(name));
        Ok(names)
    }

    pub(super) fn list(&self) -> io::Result<Vec<FileEntry>> {
        let describe = |(text, entry): (String, DirEntry)| {
            let name = FileName::parse(&text)?;
            let metadata = entry.metadata().ok()?;
            Some(FileEntry { name, bytes: metadata.len(), used_at: metadata.modified().ok()? })
        };
        Ok(self.files()?.filter_map(describe).collect())
    }

    pub(super) fn tokens(&self, name: FileName) -> Option<Arc<[Token]>> {
        if let Some(tokens) = self.known_tokens().get(&name) {
            return Some(tokens.clone());
        }
        let tokens: Arc<[_]> =
            self.open(name).inspect_err(|error| self.discard(name, error)).ok()?.header.tokens.into();
        self.known_tokens().insert(name, tokens.clone());
        Some(tokens)
    }

    pub(super) fn open(&self, name: FileName) -> io::Result<Record<File>> {
        Record::open(File::open(self.path_of(name))?, name)
    }

    /// Logs why a file could not be read, and removes it if it is damaged, so that it can be written again.
    pub(super) fn discard(&self, name: FileName, error: &io::Error) {
        let path = self.path_of(name);
        let fault = match error.kind() {
            ErrorKind::NotFound => return,
            ErrorKind::UnexpectedEof => "it is cut short".to_owned(),
            ErrorKind::InvalidData => error.to_string(),
            _ => return log::warn!("cannot read {} from the cache: {error}", path.display()),
        };
        log::warn!("{} is dropped from the cache: {fault}", path.display());
        // If removal fails, the file will only be refused again.
        let _ = self.remove(name);
    }

    /// Writes a file atomically. There is no fsync, since the checksum catches what a power cut leaves.
    pub(super) fn write(
        &self,
        name: FileName,
        header: &Header,
        contents: &SharedKv,
        now: SystemTime,
    ) -> io::Result<()> {
        let file = self.create_temp_file()?;
        record::write(file.as_file(), name, header, contents)?;
        file.as_file().set_modified(now)?;
        Ok(file.persist(self.path_of(name)).map(drop)?)
    }

    /// Marks a file as used, and says whether it is still there.
    pub(super) fn touch(&self, name: FileName, now: SystemTime) -> bool {
        File::options().write(true).open(self.path_of(name)).and_then(|file| file.set_modified(now)).is_ok()
    }

    pub(super) fn remove(&self, name: FileName) -> io::Result<()> {
        fs::remove_file(self.path_of(name))
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    /// Removes the unfinished files of killed writers. A new, empty file is spared: it may not have been locked yet.
    pub(super) fn remove_unfinished(&self) -> io::Result<()> {
        for (_, entry) in self.files()?.filter(|(text, _)| text.starts_with(UNFINISHED_PREFIX)) {
            let is_abandoned = |file: File| {
                let is_old = |time: SystemTime| time.elapsed().is_ok_and(|age| age.as_secs() > 0);
                file.metadata()
                    .is_ok_and(|metadata| metadata.len() > 0 || metadata.modified().is_ok_and(is_old))
                    && file.try_lock().is_ok()
            };
            if File::open(entry.path()).is_ok_and(is_abandoned) {
                // Another process may have been quicker.
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    /// Creates a temporary file that only this user can read, and that is removed on drop.
    fn create_temp_file(&self) -> io::Result<tempfile::NamedTempFile> {
        let file = tempfile::Builder::new().prefix(UNFINISHED_PREFIX).tempfile_in(&self.path)?;
        // If the file system has no locks, `remove_unfinished` cannot lock the file either, and so leaves it alone.
        let _ = file.as_file().try_lock();
        Ok(file)
    }

    fn files(&self) -> io::Result<impl Iterator<Item = (String, DirEntry)>> {
        let entries = fs::read_dir(&self.path)?.flatten();
        let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        Ok(files.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry))))
    }

    fn path_of(&self, name: FileName) -> PathBuf {
        self.path.join(name.to_string())
    }

    fn known_tokens(&self) -> MutexGuard<'_, HashMap<FileName, Arc<[Token]>>> {
        self.known_tokens.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
