//! The `MODEL` of `run` and `serve`: a path, something on the hub, or a name that `shohin list` shows.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use shohin_catalog::{Error as CatalogError, Offer, Sources, adopt_local_model};
use shohin_hub::{Hub, LocalModel, RepoSpec, models_in_cache};
use shohin_runtime::{ModelSpec, Options};

/// What a name has turned out to mean.
pub enum NamedModel {
    Path(PathBuf),
    Cached(Box<LocalModel>),
}

impl NamedModel {
    pub fn path(&self) -> &Path {
        match self {
            Self::Path(path) => path,
            Self::Cached(model) => &model.path,
        }
    }

    /// Gives `spec` this model, with what comes with it.
    pub fn apply_to(&self, spec: ModelSpec) -> ModelSpec {
        match self {
            Self::Cached(model) => adopt_local_model(spec, model),
            Self::Path(path) => {
                let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
                ModelSpec { name: name.trim_end_matches(".gguf").to_owned(), path: path.clone(), ..spec }
            }
        }
    }
}

/// Finds the model, and downloads it if it is on the hub. A short name brings its drafter too, `with_drafter`.
pub fn resolve(hub: &Hub, name: &str, with_drafter: bool) -> Result<NamedModel> {
    let path = shohin_platform::expand_home(name.into());
    let on_hub = RepoSpec::parse(name);
    match on_hub {
        Ok(wanted) if path.is_dir() => {
            bail!(
                "{name} is a folder here, and could be a repository too; write ./{name} for the one, or hf.co/{wanted} for the other"
            )
        }
        _ if path.exists() => Ok(NamedModel::Path(path)),
        Ok(wanted) if wanted.file.is_some() || !name.ends_with(".gguf") => {
            let path = if with_drafter { hub.fetch_with_drafter(&wanted) } else { hub.fetch(&wanted) }?;
            let cached = models_in_cache().into_iter().find(|model| model.path == path);
            Ok(cached.map_or(NamedModel::Path(path), |model| NamedModel::Cached(Box::new(model))))
        }
        Err(error @ shohin_hub::Error::BadAddress(_)) => Err(error.into()),
        _ => match shohin_catalog::find(&offers(None), name) {
            Ok(offer) => {
                Ok(NamedModel::Cached(Box::new(offer.local.clone().expect("it was found by a scan"))))
            }
            Err(CatalogError::Unknown(_)) if name.ends_with(".gguf") || name.contains(['/', '\\']) => {
                bail!("there is no file or folder {name}")
            }
            Err(error) => bail!("{error}; `shohin list --published` has those that can be downloaded"),
        },
    }
}

/// The models in the hub's cache and in any `folder`, as a server would offer them.
pub fn offers(folder: Option<PathBuf>) -> Vec<Arc<Offer>> {
    let template = ModelSpec::new(PathBuf::new(), Options::default());
    Sources { default: None, folder, template, presets: Vec::new(), hub: Hub::new(None, true) }.scan(&[])
}
