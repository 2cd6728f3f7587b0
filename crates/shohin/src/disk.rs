//! Setting up the cache on disk.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use indicatif::HumanBytes;
use shohin_engine::{CacheFolder, DiskCache, Identity, ModelInfo};
use shohin_formats::ModelFile;

use crate::{Error, ErrorKind, Options, Result};

/// A folder that has been seen to work. That is tried before a model is loaded, since loading takes long.
pub struct Disk<'a> {
    path: &'a Path,
    folder: CacheFolder,
    limit: u64,
    /// From before the weights were read.
    opened_at: SystemTime,
}

/// A model that is loaded, and the files that make it: its own, and then any attached drafter's.
pub struct Tenant<'a> {
    pub info: &'a ModelInfo,
    pub files: Vec<(&'a Path, &'a ModelFile)>,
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

    /// For the model, and then any small model that drafts for it.
    pub fn start(self, tenants: &[Tenant<'_>]) -> Result<DiskCache> {
        let models = tenants
            .iter()
            .map(|tenant| Ok((tenant.identity()?, tenant.info.clone())))
            .collect::<Result<Vec<_>>>()?;
        let is_changed = |path: &Path| {
            path.metadata()
                .and_then(|found| found.modified())
                .is_ok_and(|time| (self.opened_at..=SystemTime::now()).contains(&time))
        };
        // The hash would then be of other weights than those that were loaded.
        if let Some((path, _)) = tenants
            .iter()
            .flat_map(|tenant| &tenant.files)
            .find(|(path, _)| path.is_file() && is_changed(path))
        {
            return Err(Error::new(
                ErrorKind::Model,
                format!("{} changed while it was being loaded; start again", path.display()),
            ));
        }
        let tokens =
            tenants[0].info.tokens_in(self.limit.try_into().unwrap_or(usize::MAX)).min(DiskCache::MAX_TOKENS);
        let bytes =
            if self.limit < u64::MAX { format!("{} or ", HumanBytes(self.limit)) } else { String::new() };
        log::info!("the prefix cache is kept in {} too, up to {bytes}{tokens} tokens", self.path.display());
        DiskCache::new(self.folder, self.limit, &models).map_err(|error| unusable(self.path, &error))
    }
}

impl Tenant<'_> {
    fn identity(&self) -> Result<Identity> {
        let fingerprint = |&(path, file): &(&Path, &ModelFile)| {
            file.fingerprint().map_err(|error| Error::of_loading(path, error))
        };
        let (path, file) = self.files[0];
        let own_name = file.metadata.get::<&str>("general.name").ok().flatten().filter(|_| path.is_dir());
        Ok(Identity {
            name: own_name
                .map_or_else(|| path.file_name().unwrap_or_default().display().to_string(), str::to_owned),
            fingerprints: self.files.iter().map(fingerprint).collect::<Result<_>>()?,
        })
    }
}

fn unusable(path: &Path, error: &io::Error) -> Error {
    Error::new(
        ErrorKind::Device,
        format!("cannot keep a cache in {}: {error}; choose another --cache-dir", path.display()),
    )
}
