//! Who is asking, and which model answers.

use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use shohin_catalog::{Error as CatalogError, ModelLease, Offer, Status};
use shohin_engine::{Engine, Scope, Vocabulary};
use shohin_runtime::LoadedModel;

use crate::ServerConfig;
use crate::api::Dialect;
use crate::connections::Connection;
use crate::error::{ApiError, Result};
use crate::response_store::Responses;
use crate::state::{App, KeyIndex};

/// Who is asking, and on which connection.
#[derive(Clone)]
pub struct Caller {
    pub app: Arc<App>,
    pub connection: Arc<Connection>,
    /// The index of the request's key, or 0 if there are no keys.
    pub owner: usize,
    address: Uri,
}

impl Caller {
    pub fn new(app: &Arc<App>, request: &Parts) -> Self {
        let connection =
            request.extensions.get::<Arc<Connection>>().expect("every request is given its connection");
        Self {
            app: app.clone(),
            connection: connection.clone(),
            owner: request.extensions.get().map_or(0, |&KeyIndex(index)| index),
            address: request.uri.clone(),
        }
    }

    pub fn is_at(&self, path: &str) -> bool {
        self.address.path() == path
    }

    /// A parameter of the request's address.
    pub fn parameter(&self, name: &str) -> Option<String> {
        form_urlencoded::parse(self.address.query()?.as_bytes())
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
    }

    /// The caller's part of the cache. A server with one key uses the same part as one with none, so that adding a key keeps the cache.
    pub fn scope(&self, salt: Option<&str>) -> Scope {
        let keys = &self.app.config.api_keys;
        Scope::new(self.owner, (keys.len() > 1).then(|| keys[self.owner].as_str()), salt)
    }

    /// The recent responses of the caller's key.
    pub fn stored_responses(&self) -> MutexGuard<'_, Responses> {
        self.app.responses.of_key(self.owner)
    }

    /// The model that has this name. Unless it is loaded, its file may have arrived or changed since the last look at the disk.
    pub async fn find_exactly(&self, name: Option<&str>) -> Result<Arc<Offer>> {
        let catalog = self.app.catalog()?;
        match catalog.find(name) {
            Ok(offer) if catalog.residency.status(&offer) == Status::Loaded => Ok(offer),
            _ => Ok(self.app.rescanned_catalog().await?.find(name)?),
        }
    }

    /// The model that is to answer a request with this name. Many clients send a fixed name, so a default model takes those
    /// that match nothing. Ollama's clients choose from a list, so for them it does so only if there is no choice.
    pub async fn find(&self, name: Option<&str>) -> Result<Arc<Offer>> {
        let outcome = self.find_exactly(name).await;
        let catalog = self.app.catalog()?;
        let has_choice = || catalog.offers().iter().filter(|offer| offer.facts().is_ok()).count() > 1;
        match outcome {
            Err(error)
                if error.is_unknown_model()
                    && !(Dialect::of(self.address.path()) == Dialect::Ollama && has_choice()) =>
            {
                catalog.default_model().ok_or(error)
            }
            outcome => outcome,
        }
    }

    /// Waits until the model is loaded. It stays so while the lease is held, and then for `keep_alive`.
    pub async fn with_model(
        self,
        offer: &Arc<Offer>,
        keep_alive: Option<Duration>,
    ) -> Result<(Context, ModelLease)> {
        let start = Instant::now();
        let catalog = self.app.catalog()?;
        let is_on = |value: String| !["false", "0"].contains(&value.as_str());
        let autoloads =
            !catalog.has_many() || self.parameter("autoload").map_or(self.app.config.autoloads, is_on);
        if !autoloads && matches!(catalog.residency.status(offer), Status::Unloaded | Status::Failed(_)) {
            return Err(ApiError::field(
                "model",
                format!("{} is not loaded; load it with POST /models/load", offer.name),
            ));
        }
        let _busy = self.connection.busy();
        let mut shutting_down = self.app.shutting_down.subscribe();
        let granted = tokio::select! {
            biased;
            granted = catalog.residency.request(offer, keep_alive) => granted.ok(),
            _ = shutting_down.wait_for(|ending| *ending) => None,
        };
        let lease = granted
            .ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"))??;
        Ok((Context { caller: self, model: lease.model.clone(), load_time: start.elapsed() }, lease))
    }

    /// A model that is only to be described. One that sleeps is not woken.
    pub async fn with_idle_model(self, offer: &Arc<Offer>) -> Result<Context> {
        match self.app.catalog()?.residency.peek(offer) {
            Some(model) => Ok(Context { caller: self, model, load_time: Duration::ZERO }),
            None => Ok(self.with_model(offer, None).await?.0),
        }
    }
}

impl FromRequestParts<Arc<App>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        Ok(Self::new(app, parts))
    }
}

impl From<CatalogError> for ApiError {
    fn from(error: CatalogError) -> Self {
        match error {
            CatalogError::Unknown(_) => Self::unknown_model(error),
            CatalogError::Refused(_) => Self::invalid(error),
            CatalogError::Failed(_) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
            CatalogError::Unavailable(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }
}

/// A request's caller, and the model that answers it.
#[derive(Clone)]
pub struct Context {
    pub caller: Caller,
    pub model: Arc<LoadedModel>,
    /// How long the request waited for the model.
    pub load_time: Duration,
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
}
