//! What the routes share.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use shohin_engine::{Engine, Language};
use tokio::sync::watch;

use crate::error::{ApiError, Result};
use crate::monitor::Monitor;
use crate::{Model, Settings};

pub struct App {
    pub settings: Arc<Settings>,
    pub address: SocketAddr,
    /// Set when the answers that are under way must end.
    pub ending: watch::Sender<bool>,
    served: OnceLock<Served>,
}

/// The model, once it has loaded. A route that takes this answers 503 until then.
#[derive(Clone)]
pub struct Served {
    pub model: Arc<Model>,
    pub settings: Arc<Settings>,
    pub monitor: Arc<Monitor>,
    pub ending: watch::Receiver<bool>,
    pub started: u64,
}

impl App {
    pub fn new(settings: Settings, address: SocketAddr) -> Self {
        Self {
            settings: Arc::new(settings),
            address,
            ending: watch::Sender::new(false),
            served: OnceLock::new(),
        }
    }

    pub fn model(&self) -> Option<Arc<Model>> {
        self.served.get().map(|served| served.model.clone())
    }

    pub fn open(&self, model: Model) {
        let served = self.served.get_or_init(|| Served {
            monitor: Arc::new(Monitor::new(model.engine.capacity().parallel)),
            model: Arc::new(model),
            settings: self.settings.clone(),
            ending: self.ending.subscribe(),
            started: unix_time(),
        });
        log::info!("listening on http://{}", self.address);
        served.language().prepare_grammars();
    }
}

impl Served {
    pub fn engine(&self) -> &Engine {
        &self.model.engine
    }

    pub fn language(&self) -> &Language {
        self.model.engine.language()
    }
}

impl FromRequestParts<Arc<App>> for Served {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, app: &Arc<App>) -> Result<Self> {
        app.served
            .get()
            .cloned()
            .ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "Loading model"))
    }
}

/// For work such as tokenising a long prompt, which would hold up every stream.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

pub fn unix_time() -> u64 {
    shohin_platform::unix_time().as_secs()
}

/// For the ids of an answer and of its parts.
pub fn fresh_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}
