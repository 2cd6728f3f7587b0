//! Downloads. Each file is resumed if possible, checked, and then moved into the cache atomically.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar};
use sha2::Digest;

use crate::cache::{RepoCache, create_parent};
use crate::client::{Client, Listing, RemoteFile, is_hash};
use crate::progress;
use crate::{Error, Result};

/// How many attempts in a row may fail without any progress.
const MAX_FAILED_ATTEMPTS: u32 = 3;
const PARALLEL_FILES: usize = 4;
const CHUNK_BYTES: usize = 1 << 18;

/// How much of one file has been downloaded.
#[derive(Clone, Debug)]
pub struct FileProgress {
    /// Its path in its repository.
    pub name: String,
    /// Its checksum, in hexadecimal.
    pub hash: String,
    /// The bytes that have arrived.
    pub done: u64,
    /// Its size.
    pub total: u64,
    /// Where those bytes are until all have arrived.
    pub partial: PathBuf,
}

/// Downloads several files at a time. With `last_file_last`, the last file is fetched after all others, so that its
/// presence shows that the folder is complete.
pub fn fetch_files(
    client: &Client,
    cache: &RepoCache,
    listing: &Listing,
    files: &[&RemoteFile],
    last_file_last: bool,
) -> Result<()> {
    let (together, after) = files.split_at(files.len().saturating_sub(last_file_last.into()));
    let next = AtomicUsize::new(0);
    let work = || {
        std::iter::from_fn(|| together.get(next.fetch_add(1, Ordering::Relaxed)))
            .try_for_each(|file| fetch_file(client, cache, listing, file))
    };
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..together.len().min(PARALLEL_FILES)).map(|_| scope.spawn(work)).collect();
        others.into_iter().fold(work(), |outcome, other| {
            outcome.and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })?;
    after.iter().try_for_each(|file| fetch_file(client, cache, listing, file))
}

fn fetch_file(client: &Client, cache: &RepoCache, listing: &Listing, file: &RemoteFile) -> Result<()> {
    let is_whole = |path: &Path| fs::metadata(path).is_ok_and(|found| found.len() == file.size);
    let entry = cache.snapshot(&listing.commit).join(&file.path);
    if is_whole(&entry) {
        return Ok(());
    }
    // The hub hides a gated repository's hashes from those who may not read it.
    if !is_hash(file.hash()) {
        return Err(Error::BadResponse(format!(
            "{} has no checksum; if it is gated, set HF_TOKEN",
            file.path
        )));
    }
    let _lock = cache.lock(file.hash())?;
    if is_whole(&entry) {
        return Ok(());
    }
    let blob = cache.blob(file.hash());
    if !is_whole(&blob) {
        let partial = blob.with_extension("downloadInProgress");
        let was_resumed = partial.exists();
        let download = Download { client, listing, file, path: &partial };
        match download.complete() {
            Err(Error::Checksum(_)) if was_resumed => {
                log::warn!("the part of {} that was fetched earlier is damaged", file.path);
                download.complete()
            }
            outcome => outcome,
        }?;
        fs::rename(&partial, &blob).map_err(Error::disk(&blob))?;
    }
    cache.link(file.hash(), &listing.commit, &file.path)
}

struct Download<'a> {
    client: &'a Client,
    listing: &'a Listing,
    file: &'a RemoteFile,
    path: &'a Path,
}

impl Download<'_> {
    fn complete(&self) -> Result<()> {
        let disk = Error::disk(self.path);
        create_parent(self.path).map_err(&disk)?;
        let mut out = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.path)
            .map_err(&disk)?;
        let progress = self.announce(out.metadata().map_err(&disk)?.len());

        self.report(progress.position())?;
        let mut furthest = progress.position();
        let mut failed_attempts = 0;
        while progress.position() < self.file.size {
            match self.append(&mut out, &progress) {
                Err(Error::Unreachable(_)) if progress.position() > furthest => {
                    furthest = progress.position();
                    failed_attempts = 0;
                }
                Err(Error::Unreachable(_)) if failed_attempts + 1 < MAX_FAILED_ATTEMPTS => {
                    failed_attempts += 1;
                    std::thread::sleep(Duration::from_millis(500) * failed_attempts);
                }
                Err(Error::Unreachable(cause)) => return Err(Error::Interrupted(cause)),
                outcome => outcome?,
            }
        }
        if !self.hash(&mut out).map_err(&disk)?.eq_ignore_ascii_case(self.file.hash()) {
            drop(out);
            fs::remove_file(self.path).map_err(&disk)?;
            return Err(Error::Checksum(self.file.path.clone()));
        }
        out.sync_all().map_err(&disk)
    }

    fn report(&self, done: u64) -> Result<()> {
        let progress = || FileProgress {
            name: self.file.path.clone(),
            hash: self.file.hash().to_owned(),
            done,
            total: self.file.size,
            partial: self.path.to_owned(),
        };
        if self.client.watcher.as_ref().is_none_or(|watcher| watcher(progress())) {
            Ok(())
        } else {
            Err(Error::Cancelled)
        }
    }

    /// Logs the download and makes its progress bar. The bar's position also counts the bytes on disk, even when
    /// hidden.
    fn announce(&self, have: u64) -> ProgressBar {
        let RemoteFile { path, size, .. } = self.file;
        let resuming =
            if have > 0 { format!(", resuming after {}", HumanBytes(have)) } else { String::new() };
        progress::suspend(|| {
            log::info!("fetching {}/{path} ({}{resuming})", self.listing.repo, HumanBytes(*size))
        });
        progress::bytes_bar(*size).with_position(have)
    }

    /// Makes one request for the rest of the file, and appends the body to `out`.
    fn append(&self, out: &mut File, progress: &ProgressBar) -> Result<()> {
        let disk = Error::disk(self.path);
        let (body, start) = self.client.read(self.listing, self.file, progress.position())?;
        out.set_len(start).and_then(|()| out.seek(io::SeekFrom::End(0))).map_err(&disk)?;
        progress.set_position(start);
        progress.reset_eta();

        let mut body = body.take(self.file.size - start);
        let mut chunk = vec![0; CHUNK_BYTES];
        while body.limit() > 0 {
            let count = match body.read(&mut chunk) {
                Ok(0) => return Err(Error::Unreachable(format!("{} ended early", self.file.path))),
                Ok(count) => count,
                Err(error) => return Err(Error::Unreachable(error.to_string())),
            };
            out.write_all(&chunk[..count]).map_err(&disk)?;
            progress.inc(count as u64);
            self.report(progress.position())?;
        }
        Ok(())
    }

    /// Hashes the downloaded file with the algorithm that the hub's listing uses for it.
    fn hash(&self, file: &mut File) -> io::Result<String> {
        file.rewind()?;
        match self.file.hash().len() {
            64 => digest(sha2::Sha256::new(), file),
            _ => digest(sha1::Sha1::new_with_prefix(format!("blob {}\0", self.file.size)), file),
        }
    }
}

fn digest(mut hasher: impl Digest, file: &mut File) -> io::Result<String> {
    let mut chunk = vec![0; CHUNK_BYTES];
    while let count @ 1.. = file.read(&mut chunk)? {
        hasher.update(&chunk[..count]);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
