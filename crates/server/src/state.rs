//! What the routes share.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::{Arc, MutexGuard};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Extensions, StatusCode};
use shohin_engine::{Engine, Scope, Vocabulary};
use shohin_runtime::{LoadedModel, Runtime};
use tokio::sync::{Semaphore, watch};

use crate::ServerConfig;
use crate::connections::Connection;
use crate::error::{ApiError, Result};
use crate::monitor::Monitor;
use crate::response_store::{ResponseStore, Responses};

/// The large bodies that are worked on at once. The other threads stay free for small ones.
const MAX_CONCURRENT_LARGE_BODIES: usize = 2;
/// The hexadecimal digits of a [`fresh_id`].
pub const ID_LEN: usize = 16;

/// Which of the server's keys a request brought.
#[derive(Clone, Copy)]
pub struct KeyIndex(pub usize);

pub struct App {
    pub config: ServerConfig,
    pub address: SocketAddr,
    pub runtime: Runtime,
    pub monitor: Arc<Monitor>,
    responses: ResponseStore,
    /// When the server started, in Unix time.
    pub started: u64,
    /// Set at shutdown, when the answers that are still under way must end.
    pub shutting_down: watch::Sender<bool>,
    pub large_body_permits: Arc<Semaphore>,
}

impl App {
    pub fn new(config: ServerConfig, address: SocketAddr) -> Self {
        Self {
            responses: ResponseStore::new(config.api_keys.len()),
            config,
            address,
            runtime: Runtime::default(),
            monitor: Arc::new(Monitor::new()),
            started: unix_time(),
            shutting_down: watch::Sender::new(false),
            large_body_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_LARGE_BODIES)),
        }
    }
}

/// Who is asking, and on which connection.
#[derive(Clone)]
pub struct Caller {
    pub app: Arc<App>,
    pub connection: Arc<Connection>,
    /// The index of the request's key, or 0 if there are no keys.
    pub owner: usize,
}

impl Caller {
    pub fn new(app: &Arc<App>, extensions: &Extensions) -> Self {
        let connection = extensions.get::<Arc<Connection>>().expect("every request is given its connection");
        let owner = extensions.get().map_or(0, |&KeyIndex(index)| index);
        Self { app: app.clone(), connection: connection.clone(), owner }
    }

    /// The caller's part of the cache. A server with one key uses the same part as one with none, so that adding a key keeps the cache.
    pub fn scope(&self, salt: Option<&str>) -> Scope {
        let keys = &self.app.config.api_keys;
        Scope::new(self.owner, (keys.len() > 1).then(|| keys[self.owner].as_str()), salt)
    }

    /// Finds the model that is to answer. It is a 503 until that has loaded.
    pub fn with_model(self) -> Result<Context> {
        let loading = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "Loading model");
        Ok(Context { model: self.app.runtime.default_model().ok_or_else(loading)?, caller: self })
    }
}

/// A request's caller, and the model that answers it.
#[derive(Clone)]
pub struct Context {
    pub caller: Caller,
    pub model: Arc<LoadedModel>,
}

impl Context {
    pub fn engine(&self) -> &Engine {
        self.model.engine()
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        self.engine().vocabulary()
    }

    pub fn config(&self) -> &ServerConfig {
        &self.caller.app.config
    }

    pub fn connection(&self) -> &Arc<Connection> {
        &self.caller.connection
    }

    /// The recent responses of the caller's key.
    pub fn stored_responses(&self) -> MutexGuard<'_, Responses> {
        self.caller.app.responses.of_key(self.caller.owner)
    }
}

/// For the routes that have no body.
impl FromRequestParts<Arc<App>> for Context {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        Caller::new(app, &parts.extensions).with_model()
    }
}

/// Runs work that would hold up every stream, such as tokenising a long prompt, on another thread.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

pub fn unix_time() -> u64 {
    shohin_platform::unix_time().as_secs()
}

/// A random id, for an answer and its parts.
pub fn fresh_id() -> String {
    format!("{:0ID_LEN$x}", RandomState::new().hash_one(()))
}
