//! A file that appears whole or not at all, and replaces none unasked.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::Interrupted;

/// What Ctrl-C or SIGTERM must remove.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub struct OutputFile {
    unfinished: NamedTempFile,
    path: PathBuf,
    overwrites: bool,
}

impl OutputFile {
    /// Fails now, rather than after the work, if it could not be written.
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
        let (prefix, mut builder) =
            (format!("{}.", path.file_name().unwrap_or_default().display()), tempfile::Builder::new());
        if let Some(permissions) = shohin_platform::ordinary_permissions() {
            builder.permissions(permissions);
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let unfinished = builder
            .prefix(&prefix)
            .suffix(".unfinished")
            .tempfile_in(folder)
            .with_context(|| format!("cannot write {}", path.display()))?;

        let mut all = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
        if all.is_empty() {
            shohin_platform::on_stop(|| {
                UNFINISHED
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .iter()
                    .for_each(|path| _ = std::fs::remove_file(path));
                std::process::exit(Interrupted::STATUS.into());
            })?;
        }
        all.push(unfinished.path().to_owned());
        Ok(Self { unfinished, path: path.to_owned(), overwrites })
    }

    pub fn file(&self) -> &File {
        self.unfinished.as_file()
    }

    pub fn finish(self) -> Result<()> {
        let Self { unfinished, path, overwrites } = self;
        let context = || format!("cannot write {}", path.display());
        unfinished.as_file().sync_all().with_context(context)?;
        let outcome =
            if overwrites { unfinished.persist(&path) } else { unfinished.persist_noclobber(&path) };
        outcome.map(drop).map_err(|failure| failure.error).with_context(context)
    }
}
