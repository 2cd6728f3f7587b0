//! What the routes share.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use shohin_catalog::Catalog;
use tokio::sync::{Semaphore, watch};

use crate::ServerConfig;
use crate::error::{ApiError, Result};
use crate::monitor::Monitor;
use crate::response_store::ResponseStore;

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
    /// Set once the server has started.
    pub catalog: OnceLock<Arc<Catalog>>,
    pub monitor: Arc<Monitor>,
    pub responses: ResponseStore,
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
            catalog: OnceLock::new(),
            monitor: Arc::new(Monitor::new()),
            started: unix_time(),
            shutting_down: watch::Sender::new(false),
            large_body_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_LARGE_BODIES)),
        }
    }

    /// The models. It is a 503 until the server has started.
    pub fn catalog(&self) -> Result<&Arc<Catalog>> {
        self.catalog.get().ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "Loading model"))
    }

    /// The models, after a fresh look at the disk.
    pub async fn rescanned_catalog(&self) -> Result<&Arc<Catalog>> {
        let catalog = self.catalog()?;
        if catalog.has_many() {
            let scanned = catalog.clone();
            off_thread(move || {
                scanned.rescan();
                Ok(())
            })
            .await?;
        }
        Ok(catalog)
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
