//! The folder, which other processes may be using too. A file is whole or absent, and may vanish at any time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, DirEntry, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use super::name::{Kind, Name};
use super::record::{self, Header, Record};
use crate::Token;
use crate::model::Held;

/// Of a file that is being written. Its writer has it locked.
const UNFINISHED_PREFIX: &str = ".shohin-unfinished-";

/// A folder of cached prefixes. Files that are not shohin's are never touched.
pub struct CacheFolder {
    path: PathBuf,
    /// A name stands for its tokens, so they are read only once.
    known_tokens: Mutex<HashMap<Name, Arc<[Token]>>>,
}

/// What a folder has for one model and its settings.
#[derive(Debug)]
pub struct Holdings {
    /// The KV pages.
    pub pages: usize,
    /// The tokens in them.
    pub tokens: usize,
    /// A hybrid's snapshots.
    pub snapshots: usize,
    /// The size of the files.
    pub bytes: u64,
    /// When any was last used.
    pub used_at: SystemTime,
}

pub struct Listed {
    pub name: Name,
    pub bytes: u64,
    pub used_at: SystemTime,
}

impl CacheFolder {
    /// One that is only to be looked at, or cleared.
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), known_tokens: Mutex::default() }
    }

    /// Makes it if need be, for this user alone, and checks that it can be written to.
    pub fn create(path: &Path) -> io::Result<Self> {
        let folder = Self::at(path);
        folder.make()?;
        if shohin_platform::others_can_write(&fs::metadata(path)?.permissions()) {
            log::warn!("others can write to {}, and so could put false entries in the cache", path.display());
        }
        folder.begin_file()?;
        folder.sweep()?;
        Ok(folder)
    }

    /// By the label of each model and its settings; `None` for files that cannot be read.
    pub fn holdings(&self) -> io::Result<BTreeMap<Option<String>, Holdings>> {
        let mut all = BTreeMap::new();
        for Listed { name, bytes, used_at } in self.list()? {
            let (label, tokens) =
                self.open(name).ok().map(|Record { header, .. }| (header.label, header.tokens.len())).unzip();
            let holdings =
                all.entry(label).or_insert(Holdings { pages: 0, tokens: 0, snapshots: 0, bytes: 0, used_at });
            match name.kind {
                Kind::Page => {
                    (holdings.pages, holdings.tokens) =
                        (holdings.pages + 1, holdings.tokens + tokens.unwrap_or(0))
                }
                Kind::State => holdings.snapshots += 1,
            }
            (holdings.bytes, holdings.used_at) = (holdings.bytes + bytes, holdings.used_at.max(used_at));
        }
        Ok(all)
    }

    /// Removes everything of shohin's, and returns the bytes that that frees.
    pub fn clear(&self) -> io::Result<u64> {
        self.sweep()?;
        self.list()?.into_iter().map(|file| self.remove(file.name).map(|()| file.bytes)).sum()
    }

    /// It may have been removed while in use.
    pub(super) fn make(&self) -> io::Result<()> {
        shohin_platform::create_private_folder(&self.path)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn names(&self) -> io::Result<BTreeSet<Name>> {
        let names: BTreeSet<_> = self.files()?.filter_map(|(text, _)| Name::parse(&text)).collect();
        self.known_tokens().retain(|name, _| names.contains(name));
        Ok(names)
    }

    pub(super) fn list(&self) -> io::Result<Vec<Listed>> {
        let describe = |(text, entry): (String, DirEntry)| {
            let (name, metadata) = (Name::parse(&text)?, entry.metadata().ok()?);
            Some(Listed { name, bytes: metadata.len(), used_at: metadata.modified().ok()? })
        };
        Ok(self.files()?.filter_map(describe).collect())
    }

    pub(super) fn tokens(&self, name: Name) -> Option<Arc<[Token]>> {
        if let Some(tokens) = self.known_tokens().get(&name) {
            return Some(tokens.clone());
        }
        let tokens: Arc<[_]> =
            self.open(name).inspect_err(|error| self.discard(name, error)).ok()?.header.tokens.into();
        self.known_tokens().insert(name, tokens.clone());
        Some(tokens)
    }

    pub(super) fn open(&self, name: Name) -> io::Result<Record<File>> {
        Record::open(File::open(self.path_of(name))?, name)
    }

    /// Says why a file was of no use, and removes it if it never will be, so that it can be written again.
    pub(super) fn discard(&self, name: Name, error: &io::Error) {
        let path = self.path_of(name);
        let fault = match error.kind() {
            ErrorKind::NotFound | ErrorKind::OutOfMemory => return,
            ErrorKind::UnexpectedEof => "it is cut short".to_owned(),
            ErrorKind::InvalidData => error.to_string(),
            _ => return log::warn!("cannot read {} from the cache: {error}", path.display()),
        };
        log::warn!("{} is dropped from the cache: {fault}", path.display());
        // If it stays, it will only be refused again.
        let _ = self.remove(name);
    }

    /// It is not synced: the checksum catches what a power cut leaves.
    pub(super) fn write(
        &self,
        name: Name,
        header: &Header,
        contents: &Held,
        now: SystemTime,
    ) -> io::Result<()> {
        let file = self.begin_file()?;
        record::write(file.as_file(), name, header, contents)?;
        file.as_file().set_modified(now)?;
        Ok(file.persist(self.path_of(name)).map(drop)?)
    }

    /// Marks a file as used, and says whether it is still there.
    pub(super) fn touch(&self, name: Name, now: SystemTime) -> bool {
        File::options().write(true).open(self.path_of(name)).and_then(|file| file.set_modified(now)).is_ok()
    }

    pub(super) fn remove(&self, name: Name) -> io::Result<()> {
        fs::remove_file(self.path_of(name))
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    /// Removes what writers that were killed left behind. A new, empty file may just not have been locked yet.
    pub(super) fn sweep(&self) -> io::Result<()> {
        for (_, entry) in self.files()?.filter(|(text, _)| text.starts_with(UNFINISHED_PREFIX)) {
            let is_left = |file: File| {
                let is_old = |time: SystemTime| time.elapsed().is_ok_and(|age| age.as_secs() > 0);
                file.metadata()
                    .is_ok_and(|metadata| metadata.len() > 0 || metadata.modified().is_ok_and(is_old))
                    && file.try_lock().is_ok()
            };
            if File::open(entry.path()).is_ok_and(is_left) {
                // Another process may have been quicker.
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    /// Only this user can read it, and it is removed on drop.
    fn begin_file(&self) -> io::Result<tempfile::NamedTempFile> {
        let file = tempfile::Builder::new().prefix(UNFINISHED_PREFIX).tempfile_in(&self.path)?;
        // Where there are no locks, no sweep can take one either.
        let _ = file.as_file().try_lock();
        Ok(file)
    }

    fn files(&self) -> io::Result<impl Iterator<Item = (String, DirEntry)>> {
        let entries = fs::read_dir(&self.path)?.flatten();
        let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        Ok(files.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry))))
    }

    fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    fn known_tokens(&self) -> MutexGuard<'_, HashMap<Name, Arc<[Token]>>> {
        self.known_tokens.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
