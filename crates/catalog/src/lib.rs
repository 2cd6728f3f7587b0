//! The models that a server offers. A [`Catalog`] finds them on disk, loads each when a request names it, and unloads
//! others to make room. It also downloads and deletes them.

mod downloads;
mod facts;
mod loader;
mod names;
mod offers;
mod residency;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use shohin_hub::Hub;
use shohin_runtime::{LoadedModel, ModelSpec, Runtime};
use tokio::sync::broadcast;

pub use self::downloads::DownloadState;
use self::downloads::Downloads;
pub use self::facts::{Capability, Facts};
pub use self::names::{find, find_to_delete};
pub use self::offers::{Offer, Preset, Sources, adopt_local_model};
pub use self::residency::{Limits, ModelLease, Residency, Status};

/// Events that a slow listener may fall behind by before it misses some.
const EVENT_BACKLOG: usize = 256;

/// A result whose error comes from the catalog.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model cannot be had. Each text is a whole message.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// No model has that name.
    #[error("{0}")]
    Unknown(String),
    /// The request cannot be met as it stands, as when a name fits several models.
    #[error("{0}")]
    Refused(String),
    /// Loading, downloading or deleting failed.
    #[error("{0}")]
    Failed(String),
    /// It may work later.
    #[error("{0}")]
    Unavailable(String),
}

/// Something that has happened to the model with this name.
#[derive(Clone, Debug)]
pub struct Event {
    /// The model's name, or the name that is being downloaded.
    pub model: String,
    /// What happened.
    pub change: Change,
}

/// What can happen to a model.
#[derive(Clone, Debug)]
pub enum Change {
    /// It has this status now.
    Status(Status),
    /// Its download has gone on, or ended.
    Download(DownloadState),
    /// It was deleted.
    Removed,
}

/// A server's models.
pub struct Catalog {
    /// `None` if there is only the one model that the server was given.
    sources: Option<Sources>,
    offers: Mutex<Arc<[Arc<Offer>]>>,
    /// When the last scan began. It is locked during a scan.
    last_scan: Mutex<Instant>,
    /// Which of the models are in memory.
    pub residency: Arc<Residency>,
    downloads: Downloads,
    events: broadcast::Sender<Event>,
}

impl Catalog {
    /// Offers only `model`, which `runtime` has loaded from `spec`, under any name.
    pub fn of_one(
        runtime: Runtime,
        spec: ModelSpec,
        model: Arc<LoadedModel>,
        limits: Limits,
    ) -> Result<Arc<Self>> {
        let offer = Arc::new(Offer::of_spec(spec));
        let catalog = Self::new(runtime, None, vec![offer.clone()], limits)?;
        catalog.residency.add_loaded(offer, model);
        Ok(catalog)
    }

    /// Offers all that `sources` have. The default model is loaded at once, and so are those whose presets ask for that.
    pub fn of_many(runtime: Runtime, sources: Sources, limits: Limits) -> Result<Arc<Self>> {
        let offers = sources.scan(&[]);
        sources.warn_of_unused_presets(&offers);
        let catalog = Self::new(runtime, Some(sources), offers.clone(), limits)?;
        for offer in offers.iter().filter(|offer| offer.is_default || offer.loads_at_start) {
            // The loader has logged any failure, and only the default model's must end the server.
            match catalog.residency.request(offer, None).blocking_recv() {
                Ok(Err(error)) if offer.is_default => return Err(error),
                _ => {}
            }
        }
        Ok(catalog)
    }

    fn new(
        runtime: Runtime,
        sources: Option<Sources>,
        offers: Vec<Arc<Offer>>,
        limits: Limits,
    ) -> Result<Arc<Self>> {
        let events = broadcast::Sender::new(EVENT_BACKLOG);
        let residency = Residency::start(runtime, limits, sources.is_none(), events.clone());
        Ok(Arc::new(Self {
            residency: residency.map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))?,
            sources,
            offers: Mutex::new(offers.into()),
            last_scan: Mutex::new(Instant::now()),
            downloads: Downloads::default(),
            events,
        }))
    }

    /// Whether it offers the user's models, rather than the one that it was given.
    pub fn has_many(&self) -> bool {
        self.sources.is_some()
    }

    /// What was found by the last [scan](Self::rescan), the default model first.
    pub fn offers(&self) -> Arc<[Arc<Offer>]> {
        lock(&self.offers).clone()
    }

    /// Looks at the disk again, and reads the header of each new file. A model whose files have changed or gone is unloaded.
    pub fn rescan(&self) {
        let Some(sources) = &self.sources else { return };
        let asked = Instant::now();
        let mut last_scan = lock(&self.last_scan);
        // Those who have waited for one scan can all use the next.
        if *last_scan <= asked {
            *last_scan = Instant::now();
            let offers = sources.scan(&self.offers());
            self.residency.update_offers(&offers);
            *lock(&self.offers) = offers.into();
        }
    }

    /// The model that `name` means, among those that the last scan found.
    pub fn find(&self, name: Option<&str>) -> Result<Arc<Offer>> {
        let offers = self.offers();
        match name.filter(|name| !name.trim().is_empty()) {
            _ if !self.has_many() => Ok(offers[0].clone()),
            Some(name) => find(&offers, name),
            None => self.default_model().ok_or_else(|| {
                Error::Refused(format!("the request names no model; {}", names::choices(&offers)))
            }),
        }
    }

    /// The model that answers to a name that matches nothing, if there is such a one.
    pub fn default_model(&self) -> Option<Arc<Offer>> {
        self.offers().first().filter(|offer| offer.is_default).cloned()
    }

    /// Every event from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    /// Deletes a model from the hub's cache, or what has arrived of a download. Running requests go on to their ends.
    pub fn remove(&self, name: &str) -> Result<()> {
        let model = if self.downloads.discard(name) {
            name.to_owned()
        } else {
            self.rescan();
            let offer = find_to_delete(&self.offers(), name)?;
            if offer.is_default {
                let fault = format!(
                    "{} is this server's default model; stop the server, and use `shohin rm`",
                    offer.name
                );
                return Err(Error::Refused(fault));
            }
            let outcome = offer.delete();
            self.rescan();
            outcome.map(|_| offer.name.clone())?
        };
        let _ = self.events.send(Event { model, change: Change::Removed });
        Ok(())
    }

    fn hub(&self) -> Result<Hub> {
        let only_one = || Error::Refused("this server offers only the model that it was given".to_owned());
        self.sources.as_ref().map(|sources| sources.hub.clone()).ok_or_else(only_one)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
