//! Fetching models from the Hugging Face hub into its standard cache.

mod cache;
mod choice;
mod client;
mod download;
mod local;
mod name;
pub mod progress;
mod proxy;
mod published;
mod removal;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shohin_engine::DrafterKind;

use self::cache::RepoCache;
use self::choice::Choice;
pub use self::choice::TOKENIZER_SETTINGS;
use self::client::Client;
pub use self::client::agent_for;
pub use self::download::FileProgress;
pub use self::local::{LocalModel, Snapshot, models_in_cache, models_in_folder, projector_beside};
pub use self::name::{RepoSpec, Role};
pub use self::published::{PUBLISHED, Published};

const DEFAULT_MODEL: &str = "prism-ml/Ternary-Bonsai-1.7B-gguf";
const SUBSTITUTE_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

type Result<T> = std::result::Result<T, Error>;

/// Why a model could not be fetched.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum Error {
    #[error(
        "{0:.200?} is not a hub name; write it as OWNER/REPO or OWNER/REPO:TAG, or use a short name from `shohin list --published`"
    )]
    BadName(String),
    #[error("{0:.200?} is not the address of a model's page, or of a file on its main branch")]
    BadAddress(String),
    #[error("the download was stopped; start it again to resume")]
    Cancelled,
    #[error("cannot delete {}: {cause}", path.display())]
    Undeletable { path: PathBuf, cause: io::Error },
    #[error(
        "the hub refused {repo} (HTTP {status}); check the name, and set HF_TOKEN if it is private or gated"
    )]
    Refused { repo: String, status: u16 },
    #[error("cannot reach the hub ({0}); check the network and HF_ENDPOINT")]
    Unreachable(String),
    #[error(
        "the hub is limiting requests (HTTP 429); run again in {0} s, or set HF_TOKEN for a higher limit"
    )]
    RateLimited(u64),
    #[error("{0} is not a proxy's address; write it as http://HOST:PORT or socks5h://HOST:PORT, or unset it")]
    BadProxy(&'static str),
    #[error("the download broke off ({0}); run again to resume")]
    Interrupted(String),
    #[error(
        "this build's downloads need AVX2 and ADX, or Arm's crypto extensions; build with `--features ring`, or fetch the model another way and use -m"
    )]
    NoTls,
    #[error("{0} is not in the cache; fetch it once while online")]
    NotCached(String),
    #[error("{0}")]
    NoSuchFile(String),
    #[error("the hub's answer is unusable ({0}); check HF_ENDPOINT")]
    BadResponse(String),
    #[error(
        "{0} does not have the checksum that the hub lists, and was discarded; run again to fetch it afresh"
    )]
    Checksum(String),
    #[error("cannot write {}: {cause}; free some space, or set HF_HUB_CACHE to another folder", path.display())]
    Disk { path: PathBuf, cause: io::Error },
}

impl Error {
    fn disk(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Disk { path: path.to_owned(), cause }
    }

    /// A short reason, if this error means that the model is unavailable and a fallback may be used.
    fn unavailability(&self) -> Option<String> {
        match self {
            Self::Refused { repo, status } => Some(format!("the hub refused {repo} (HTTP {status})")),
            Self::Unreachable(cause) => Some(format!("cannot reach the hub ({cause})")),
            Self::RateLimited(_) => Some("the hub is limiting requests".to_owned()),
            Self::Interrupted(cause) => Some(format!("the download broke off ({cause})")),
            Self::NoTls => {
                Some("this build cannot download on this processor (`--features ring` can)".to_owned())
            }
            Self::NotCached(name) => Some(format!("{name} is not in the cache")),
            _ => None,
        }
    }
}

/// A connection to the hub, and its cache.
#[derive(Clone)]
pub struct Hub {
    /// `None` when offline.
    client: Option<Client>,
    fetches_projectors: bool,
}

impl Hub {
    /// `token` and `offline` take precedence over the environment.
    pub fn new(token: Option<String>, offline: bool) -> Self {
        let offline = offline || env_flag("HF_HUB_OFFLINE") || env_flag("TRANSFORMERS_OFFLINE");
        let found =
            || env_var("HF_TOKEN").or_else(|| env_var("HUGGING_FACE_HUB_TOKEN")).or_else(cache::saved_token);
        let token = if env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") { token } else { token.or_else(found) };
        let endpoint = env_var("MODEL_ENDPOINT").or_else(|| env_var("HF_ENDPOINT"));
        Self {
            client: (!offline)
                .then(|| Client::new(endpoint.as_deref().unwrap_or("https://huggingface.co"), token)),
            fetches_projectors: false,
        }
    }

    /// Whether a GGUF model brings its vision projector, if its repository has one.
    pub fn with_projectors(self, fetches_projectors: bool) -> Self {
        Self { fetches_projectors, ..self }
    }

    /// Tells `watcher` how its downloads are going. If that returns false, they stop.
    pub fn watched(mut self, watcher: impl Fn(FileProgress) -> bool + Send + Sync + 'static) -> Self {
        if let Some(client) = &mut self.client {
            client.watcher = Some(Arc::new(watcher));
        }
        self
    }

    /// As [`fetch`](Self::fetch). A short name also brings the model's published drafter.
    pub fn fetch_with_drafter(&self, wanted: &RepoSpec) -> Result<PathBuf> {
        let wanted = &wanted.preferring_own_drafter();
        let path = self.fetch(wanted)?;
        if wanted.published.is_some_and(|model| model.has_drafter) && !choice::names_mtp_head(&path) {
            match self.fetch(&RepoSpec { role: Role::Companion(DrafterKind::Dflash), ..wanted.clone() }) {
                Err(error @ (Error::NoSuchFile(_) | Error::NotCached(_))) => {
                    log::warn!("there is no drafter: {error}")
                }
                outcome => _ = outcome?,
            }
        }
        Ok(path)
    }

    /// Downloads whatever is missing from the cache, and returns the path of a GGUF file or a folder.
    pub fn fetch(&self, wanted: &RepoSpec) -> Result<PathBuf> {
        let cache = RepoCache::new(&wanted.repo);
        let path = match &self.client {
            None => cache.find(wanted).ok_or_else(|| Error::NotCached(wanted.to_string()))?,
            Some(client) => {
                fetch_latest(client, &cache, wanted, self.fetches_projectors).or_else(|error| {
                    let (why, path) = error.unavailability().zip(cache.find(wanted)).ok_or(error)?;
                    log::warn!("{why}, so using the cached copy");
                    Ok(path)
                })?
            }
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if wanted.file.is_none() && wanted.tag.as_ref().is_some_and(|tag| !choice::ends_in(&name, tag)) {
            log::warn!("no file's name ends in the tag of {wanted}, so using {name}");
        }
        Ok(path)
    }

    /// Fetches the default model, or a substitute if it is unavailable. Returns its path and its repository.
    pub fn fetch_default(&self) -> Result<(PathBuf, RepoSpec)> {
        let fetch = |name| RepoSpec::parse(name).and_then(|wanted| Ok((self.fetch(&wanted)?, wanted)));
        fetch(DEFAULT_MODEL).or_else(|error| {
            // An interrupted or rate-limited download should be resumed later, not replaced by another model.
            let why = error
                .unavailability()
                .filter(|_| !matches!(error, Error::Interrupted(_) | Error::RateLimited(_)));
            log::warn!("{}, so using {SUBSTITUTE_MODEL} instead", why.ok_or(error)?);
            fetch(SUBSTITUTE_MODEL)
        })
    }
}

fn fetch_latest(
    client: &Client,
    cache: &RepoCache,
    wanted: &RepoSpec,
    with_projector: bool,
) -> Result<PathBuf> {
    let listing = client.list(&wanted.repo)?;
    let paths: Vec<_> = listing.files.iter().map(|file| file.path.as_str()).collect();
    let choice = choice::choose(&paths, wanted)?;
    let listed = |path: &&str| listing.files.iter().find(|file| file.path == *path);
    let mut files: Vec<_> = choice.files().iter().filter_map(listed).collect();
    if let (Choice::Gguf(parts), Role::Model | Role::ModelWithHead, true) =
        (&choice, wanted.role, with_projector)
    {
        files.extend(
            local::projectors_of(parts[0], &paths).iter().filter_map(listed).min_by_key(|file| file.size),
        );
    }
    download::fetch_files(client, cache, &listing, &files, matches!(choice, Choice::Folder(_)))?;
    cache.set_main(&listing.commit)?;
    Ok(choice.path_in(&cache.snapshot(&listing.commit)))
}

/// Whether an environment variable is set to a true value.
fn env_flag(name: &str) -> bool {
    env_var(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// The value of an environment variable, unless it is unset or empty.
fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
