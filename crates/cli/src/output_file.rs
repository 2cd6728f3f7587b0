//! Atomic output: a file appears complete or not at all, and replaces another only if that was asked for.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::Interrupted;

/// The temporary files that the signal handler must remove.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub struct OutputFile {
    unfinished: NamedTempFile,
    path: PathBuf,
    overwrites: bool,
}

impl OutputFile {
    /// Creates the temporary file, so that an unwritable `path` is reported before the work is done.
    pub fn begin(path: &Path, overwrites: bool) -> Result<Self> {
        ensure!(!path.is_dir(), "{} is a folder; name a file to write", path.display());
        ensure!(
            !path.exists() || path.is_file(),
            "{} is not an ordinary file; name a file to write",
            path.display()
        );
        ensure!(
            overwrites || path.symlink_metadata().is_err(),
            "{} exists already; choose another name, or add --overwrite",
            path.display()
        );
        let prefix = format!("{}.", path.file_name().unwrap_or_default().display());
        let mut builder = tempfile::Builder::new();
        if let Some(permissions) = shohin_platform::ordinary_permissions() {
            builder.permissions(permissions);
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));

        // The handler is installed before the file is created, and takes this lock, so it always sees the file.
        let mut all = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
        if all.is_empty() {
            shohin_platform::on_stop(|| {
                let all = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
                all.iter().for_each(|path| _ = std::fs::remove_file(path));
                std::process::exit(Interrupted::STATUS.into());
            })?;
        }
        let unfinished = builder
            .prefix(&prefix)
            .suffix(".unfinished")
            .tempfile_in(folder)
            .with_context(|| format!("cannot write {}", path.display()))?;
        all.push(unfinished.path().to_owned());
        Ok(Self { unfinished, path: path.to_owned(), overwrites })
    }

    pub fn file(&self) -> &File {
        self.unfinished.as_file()
    }

    /// Syncs the temporary file and renames it to its final path.
    pub fn finish(self) -> Result<()> {
        let Self { unfinished, path, overwrites } = self;
        let context = || format!("cannot write {}", path.display());
        unfinished.as_file().sync_all().with_context(context)?;
        let outcome =
            if overwrites { unfinished.persist(&path) } else { unfinished.persist_noclobber(&path) };
        outcome.map(drop).map_err(|failure| failure.error).with_context(context)
    }
}
