//! Deleting a model from the hub's cache, which other programs share.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::{RepoCache, files_under};
use crate::{Error, LocalModel, Result, Snapshot};

impl Snapshot {
    /// Deletes one of its models, with the drafters and projectors that no other model in it has. A blob stays while
    /// any snapshot links to it. Returns the bytes that were freed.
    pub fn remove(&self, model: &LocalModel) -> Result<u64> {
        let companions = |model: &LocalModel| [&model.drafters[..], &model.projectors].concat();
        let others = self.models().into_iter().filter(|other| other.path != model.path);
        let still_needed: HashSet<_> = others.flat_map(|other| companions(&other)).collect();
        let own_companions = companions(model).into_iter().filter(|file| !still_needed.contains(file));

        let cache = RepoCache::new(&self.repo);
        let mut freed = 0;
        // In reverse, since the last file of a checkpoint is the one that marks it as complete.
        for file in model.files.iter().rev().cloned().chain(own_companions).filter(|file| file.is_file()) {
            let blob = blob_of(&cache, &file);
            let hash = blob.as_deref().and_then(Path::file_name).map(|hash| hash.to_string_lossy());
            let _lock = hash.map(|hash| cache.lock(&hash)).transpose()?;
            freed += delete(&file)?;
            if let Some(blob) = blob.filter(|blob| !is_linked(&cache, blob)) {
                freed += delete(&blob)?;
            }
            // Only empty folders can be removed in this way.
            for folder in file.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.folder)) {
                let _ = fs::remove_dir(folder);
            }
        }
        if !self.folder.exists() {
            forget_snapshot(&cache, &self.folder);
        }
        Ok(freed)
    }
}

/// The blob that a snapshot's file links to. A link that leads out of the repository's cache has none.
fn blob_of(cache: &RepoCache, file: &Path) -> Option<PathBuf> {
    let blobs = cache.folder.join("blobs").canonicalize().ok()?;
    file.canonicalize().ok().filter(|target| target.parent() == Some(&blobs))
}

fn is_linked(cache: &RepoCache, blob: &Path) -> bool {
    let links_to_it = |snapshot: &PathBuf| {
        files_under(snapshot).iter().any(|file| blob_of(cache, &snapshot.join(file)).as_deref() == Some(blob))
    };
    cache.snapshots().iter().any(links_to_it)
}

/// Deletes a file or a link, and returns the size of a file.
fn delete(path: &Path) -> Result<u64> {
    let bytes = path.symlink_metadata().ok().filter(fs::Metadata::is_file).map_or(0, |file| file.len());
    fs::remove_file(path).map(|()| bytes).map_err(|cause| Error::Undeletable { path: path.to_owned(), cause })
}

/// Removes the references to a snapshot that has gone, which `hf` would report as damage, and any folder that is then empty.
fn forget_snapshot(cache: &RepoCache, snapshot: &Path) {
    let refs = cache.folder.join("refs");
    for file in files_under(&refs).iter().map(|name| refs.join(name)) {
        if fs::read_to_string(&file).is_ok_and(|commit| cache.snapshot(commit.trim()) == snapshot) {
            let _ = fs::remove_file(file);
        }
    }
    for folder in ["refs", "snapshots", "blobs", ""] {
        let _ = fs::remove_dir(cache.folder.join(folder));
    }
}
