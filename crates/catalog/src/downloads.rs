//! Downloads that a client has asked the server for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shohin_hub::{Error as HubError, FileProgress, RepoSpec};
use tokio::sync::watch;

use crate::{Catalog, Change, Error, Event, Result, lock};

const MAX_RUNNING: usize = 4;
/// Listeners hear of a download's progress no more often than this.
const EVENT_INTERVAL: Duration = Duration::from_millis(200);

/// How a download is going.
#[derive(Clone, Debug, Default)]
pub struct DownloadState {
    /// Each file that has been begun. Those that were in the cache are left out.
    pub files: Vec<FileProgress>,
    /// Once it has ended: the name under which the model is offered, or what went wrong.
    pub outcome: Option<Result<String>>,
}

/// The downloads that are running, and those that have left some files unfinished, by the names that were asked for.
#[derive(Default)]
pub struct Downloads(Mutex<BTreeMap<String, Arc<Download>>>);

struct Download {
    state: watch::Sender<DownloadState>,
    /// Whether it goes on when nobody is watching.
    is_detached: AtomicBool,
    is_paused: AtomicBool,
    is_discarded: AtomicBool,
    last_event: Mutex<Instant>,
}

impl Download {
    fn is_running(&self) -> bool {
        self.state.borrow().outcome.is_none()
    }

    fn is_wanted(&self) -> bool {
        !self.is_paused.load(Ordering::Relaxed)
            && (self.is_detached.load(Ordering::Relaxed) || self.state.receiver_count() > 0)
    }

    fn delete_partial_files(&self) {
        self.state.borrow().files.iter().for_each(|file| _ = std::fs::remove_file(&file.partial));
    }
}

impl Downloads {
    /// Stops a download and deletes its unfinished files. Returns false if there is none of that name.
    pub fn discard(&self, name: &str) -> bool {
        let mut downloads = lock(&self.0);
        let Some(download) = downloads.get(name) else { return false };
        download.is_paused.store(true, Ordering::Relaxed);
        download.is_discarded.store(true, Ordering::Relaxed);
        if !download.is_running() {
            download.delete_partial_files();
            downloads.remove(name);
        }
        true
    }
}

impl Catalog {
    /// Starts to download `name`, or joins the download that is under way. Unless it `is_detached`, it stops when the last
    /// receiver is dropped. What has arrived is kept, so a later download resumes.
    pub fn download(
        self: &Arc<Self>,
        name: &str,
        is_detached: bool,
    ) -> Result<watch::Receiver<DownloadState>> {
        let hub = self.hub()?;
        let wanted = RepoSpec::parse(name).map_err(|error| Error::Refused(error.to_string()))?;
        let mut downloads = lock(&self.downloads.0);
        if let Some(download) = downloads.get(name).filter(|download| download.is_running()) {
            download.is_detached.fetch_or(is_detached, Ordering::Relaxed);
            return Ok(download.state.subscribe());
        }
        if downloads.values().filter(|download| download.is_running()).count() >= MAX_RUNNING {
            return Err(Error::Unavailable(format!(
                "{MAX_RUNNING} downloads are running already; try again when one has ended"
            )));
        }
        let (state, receiver) = watch::channel(DownloadState::default());
        let download = Arc::new(Download {
            state,
            is_detached: is_detached.into(),
            is_paused: false.into(),
            is_discarded: false.into(),
            last_event: Mutex::new(Instant::now()),
        });
        let job = DownloadJob { catalog: self.clone(), name: name.to_owned(), download: download.clone() };
        let run = move || {
            let watcher = job.clone();
            job.finish(hub.watched(move |progress| watcher.note(progress)).fetch_with_drafter(&wanted));
        };
        let thread = std::thread::Builder::new().name("shohin-download".to_owned()).spawn(run);
        thread.map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))?;
        downloads.insert(name.to_owned(), download);
        Ok(receiver)
    }

    /// Stops a download, and keeps what has arrived. Returns false if none of that name is running.
    pub fn pause_download(&self, name: &str) -> bool {
        let downloads = lock(&self.downloads.0);
        let running = downloads.get(name).filter(|download| download.is_running());
        running.inspect(|download| download.is_paused.store(true, Ordering::Relaxed)).is_some()
    }

    /// The downloads that are running or were left unfinished.
    pub fn downloads(&self) -> Vec<(String, DownloadState)> {
        lock(&self.downloads.0)
            .iter()
            .map(|(name, download)| (name.clone(), download.state.borrow().clone()))
            .collect()
    }
}

/// One download, on its thread.
#[derive(Clone)]
struct DownloadJob {
    catalog: Arc<Catalog>,
    name: String,
    download: Arc<Download>,
}

impl DownloadJob {
    /// Returns whether to go on.
    fn note(&self, progress: FileProgress) -> bool {
        let is_whole = progress.done == progress.total;
        self.download.state.send_modify(|state| {
            match state.files.iter_mut().find(|file| file.name == progress.name) {
                Some(file) => *file = progress,
                None => state.files.push(progress),
            }
        });
        let mut last_event = lock(&self.download.last_event);
        if is_whole || last_event.elapsed() >= EVENT_INTERVAL {
            *last_event = Instant::now();
            self.announce();
        }
        self.download.is_wanted()
    }

    fn finish(&self, fetched: std::result::Result<std::path::PathBuf, HubError>) {
        let outcome = fetched.map_err(|error| match error {
            HubError::Refused { .. } | HubError::NoSuchFile(_) | HubError::NotCached(_) => {
                Error::Unknown(error.to_string())
            }
            other => Error::Failed(other.to_string()),
        });
        let outcome = outcome.and_then(|path| {
            self.catalog.rescan();
            let offers = self.catalog.offers();
            let offer = offers.iter().find(|offer| offer.spec.path == path);
            let offer = offer.ok_or_else(|| {
                Error::Refused(format!("{} was downloaded, but it is not a model", self.name))
            })?;
            offer.facts().map(|_| offer.name.clone())
        });
        if let Err(error) = &outcome {
            log::warn!("downloading {}: {error}", self.name);
        }
        let mut downloads = lock(&self.catalog.downloads.0);
        if self.download.is_discarded.load(Ordering::Relaxed) {
            self.download.delete_partial_files();
        }
        if !self.download.state.borrow().files.iter().any(|file| file.partial.exists()) {
            downloads.remove(&self.name);
        }
        self.download.state.send_modify(|state| state.outcome = Some(outcome));
        self.announce();
    }

    fn announce(&self) {
        let state = self.download.state.borrow().clone();
        let _ = self.catalog.events.send(Event { model: self.name.clone(), change: Change::Download(state) });
    }
}
