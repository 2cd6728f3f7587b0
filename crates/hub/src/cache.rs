//! The cache that `huggingface_hub` and llama.cpp share.
//!
//! ```text
//! models--OWNER--REPO/refs/main               the commit
//! models--OWNER--REPO/blobs/HASH              a file's content
//! models--OWNER--REPO/snapshots/COMMIT/PATH   a link to the blob, or the file itself where links fail
//! .locks/models--OWNER--REPO/HASH.lock
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use shohin_platform::path_variable;

use crate::{Error, RepoSpec, Result, choice};

fn hub_home() -> PathBuf {
    path_variable("HF_HOME").unwrap_or_else(|| shohin_platform::cache_home().join("huggingface"))
}

/// The folder that holds every repository's part of the cache.
pub fn root() -> PathBuf {
    let chosen = ["LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().find_map(path_variable);
    chosen.unwrap_or_else(|| hub_home().join("hub"))
}

/// The token that `hf auth login` stored.
pub fn saved_token() -> Option<String> {
    let path = path_variable("HF_TOKEN_PATH").unwrap_or_else(|| hub_home().join("token"));
    let read = fs::read(&path)
        .map_err(|error| error.to_string())
        .and_then(|bytes| shohin_formats::decode_text(&bytes));
    match read {
        Ok(token) => Some(token).filter(|token| !token.trim().is_empty()),
        Err(fault) => {
            if path.exists() {
                log::warn!("cannot read the hub token in {}: {fault}", path.display());
            }
            None
        }
    }
}

/// One repository's part of the cache.
pub struct RepoCache {
    pub folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn new(repo: &str) -> Self {
        let root = root();
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The folder of each snapshot, that of the current commit first.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let main =
            fs::read_to_string(self.folder.join("refs/main")).ok().map(|commit| self.snapshot(commit.trim()));
        let entries = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let mut snapshots: Vec<_> = entries.map(|entry| entry.path()).collect();
        snapshots.sort_by_key(|snapshot| (Some(snapshot) != main.as_ref(), snapshot.clone()));
        snapshots
    }

    /// Finds the files in the cache alone: in the snapshot of the current commit, or else in any other.
    pub fn find(&self, wanted: &RepoSpec) -> Option<PathBuf> {
        self.snapshots().into_iter().find_map(|snapshot| {
            let files = files_under(&snapshot);
            let choice =
                choice::choose(&files.iter().map(String::as_str).collect::<Vec<_>>(), wanted).ok()?;
            Some(choice.path_in(&snapshot))
        })
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        let path = self.folder.join("refs/main");
        // Skip the write if nothing has changed, since the cache may be read-only.
        if fs::read_to_string(&path).is_ok_and(|known| known.trim() == commit) {
            return Ok(());
        }
        create_parent(&path).and_then(|()| fs::write(&path, commit)).map_err(Error::disk(&path))
    }

    /// Locks a blob against downloads by other programs, until the returned file is dropped.
    pub fn lock(&self, hash: &str) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        let file = create_parent(&path).and_then(|()| File::create(&path)).map_err(Error::disk(&path))?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            log::info!("waiting for another program that is fetching the same file");
            file.lock().map_err(Error::disk(&path))?;
        }
        Ok(file)
    }

    /// Makes a blob appear as `path` in a snapshot.
    pub fn link(&self, hash: &str, commit: &str, path: &str) -> Result<()> {
        let link = self.snapshot(commit).join(path);
        create_parent(&link).map_err(Error::disk(&link))?;
        // Remove any dangling link that is in the way.
        let _ = fs::remove_file(&link);
        // The target is built from components, because Windows does not follow a link with slashes in it.
        let target: PathBuf = path.split('/').map(|_| "..").chain(["..", "blobs", hash]).collect();
        if !crate::env_flag("HF_HUB_DISABLE_SYMLINKS") && shohin_platform::link(&target, &link).is_ok() {
            return Ok(());
        }
        fs::rename(self.blob(hash), &link).map_err(Error::disk(&link))
    }
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// The relative paths of all files under `folder`, with `/` as the separator. Dangling links are left out.
pub fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_under(&entry.path()).into_iter().map(|file| format!("{name}/{file}")));
        } else if entry.path().is_file() {
            files.push(name);
        }
    }
    files
}
