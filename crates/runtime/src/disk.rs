//! Setting up the cache on disk.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use indicatif::HumanBytes;
use shohin_engine::{CacheFolder, DiskCache, DiskLimit, ModelIdentity, ModelInfo};

use crate::{Error, ErrorKind, NamedFile, Options, Result, error};

/// A cache folder that is known to be writable. It is checked before the model is loaded, since loading is slow.
pub struct Disk<'a> {
    path: &'a Path,
    folder: CacheFolder,
    limit: u64,
    /// A model file modified after this time may differ from the weights that were loaded.
    opened_at: SystemTime,
}

/// A loaded model and its files: its own, then any attached drafter's.
pub struct CachedModel<'a> {
    pub info: &'a ModelInfo,
    pub files: Vec<&'a NamedFile>,
}

impl<'a> Disk<'a> {
    pub fn open(options: &'a Options) -> Result<Option<Self>> {
        let Some(path) = options.cache_dir.as_deref() else { return Ok(None) };
        if !options.prefix_cache || options.cache_dir_bytes == 0 {
            log::warn!("--cache-dir has no effect, since the prefix cache is off or --cache-disk is 0");
            return Ok(None);
        }
        let folder = CacheFolder::create(path).map_err(|error| unusable(path, &error))?;
        Ok(Some(Self { path, folder, limit: options.cache_dir_bytes, opened_at: SystemTime::now() }))
    }

    /// Starts the cache. `models` has the target, then any draft model.
    pub fn start(self, models: &[CachedModel<'_>]) -> Result<DiskCache> {
        let identities = models
            .iter()
            .map(|model| Ok((model.identity()?, model.info.clone())))
            .collect::<Result<Vec<_>>>()?;
        let is_changed = |path: &Path| {
            path.metadata()
                .and_then(|found| found.modified())
                .is_ok_and(|time| (self.opened_at..=SystemTime::now()).contains(&time))
        };
        // A changed file's fingerprint would not describe the weights that were loaded.
        let mut paths = models.iter().flat_map(|model| &model.files).map(|file| &file.path);
        if let Some(path) = paths.find(|path| path.is_file() && is_changed(path)) {
            return Err(error::new(
                ErrorKind::Model,
                format!("{} changed while it was being loaded; start again", path.display()),
            ));
        }
        let tokens =
            models[0].info.tokens_in(self.limit.try_into().unwrap_or(usize::MAX)).min(DiskCache::MAX_TOKENS);
        let bytes =
            if self.limit < u64::MAX { format!("{} or ", HumanBytes(self.limit)) } else { String::new() };
        log::info!("the prefix cache is kept in {} too, up to {bytes}{tokens} tokens", self.path.display());
        let limit = DiskLimit { bytes: self.limit, setting: "--cache-disk" };
        DiskCache::new(self.folder, limit, &identities).map_err(|error| unusable(self.path, &error))
    }
}

impl CachedModel<'_> {
    /// What must not have changed for its pages to be used again within this process. It reads no weights.
    pub fn identity_in_memory(&self) -> String {
        let files = Vec::from_iter(self.files.iter().map(|file| (&file.version, file.file.main_type())));
        format!("{files:?} {:?} {}", Vec::from_iter(self.info.parts()), self.info.arithmetic)
    }

    fn identity(&self) -> Result<ModelIdentity> {
        let fingerprint = |NamedFile { path, file, .. }: &NamedFile| {
            file.fingerprint().map_err(|error| error::of_loading(path, error))
        };
        let NamedFile { path, file, .. } = self.files[0];
        let own_name = file.metadata.get::<&str>("general.name").ok().flatten().filter(|_| path.is_dir());
        Ok(ModelIdentity {
            name: own_name
                .map_or_else(|| path.file_name().unwrap_or_default().display().to_string(), str::to_owned),
            fingerprints: self.files.iter().copied().map(fingerprint).collect::<Result<_>>()?,
        })
    }
}

fn unusable(path: &Path, error: &io::Error) -> Error {
    error::new(
        ErrorKind::Device,
        format!("cannot keep a cache in {}: {error}; choose another --cache-dir", path.display()),
    )
}
