//! The HTTP server. Each protocol in `api` translates its request to one `Job`, and the updates of that job's answers
//! to its own events.

mod api;
mod body;
mod caller;
mod connections;
mod error;
mod generation;
mod guard;
mod json;
mod monitor;
mod output;
mod page;
mod parse;
mod pattern;
mod respond;
mod response_store;
mod state;

use std::io;
use std::net::TcpListener;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use serde_json::{Map, Value};
use shohin_catalog::Catalog;
use tokio::sync::oneshot;

pub use self::pattern::Pattern;
use self::state::App;

/// The threads that parse, render and tokenise, and write large answers. Large bodies get only a few of them.
const PREPARING_THREADS: usize = 8;
/// How long the end of the server waits for the cache on disk.
const SAVING_LIMIT: Duration = Duration::from_secs(6);

/// How to serve.
pub struct ServerConfig {
    /// A request must bring one of these, unless there are none. Each has its own part of the cache.
    pub api_keys: Vec<String>,
    /// Foreign pages that may call the server.
    pub origins: Vec<Pattern>,
    /// Names, besides its own, that a server on a loopback address answers to.
    pub hosts: Vec<Pattern>,
    /// The folder, as a canonical path, whose images a request may name.
    pub media_path: Option<std::path::PathBuf>,
    /// The sites from which a request may have an image fetched.
    pub media_origins: Vec<Pattern>,
    /// The most memory that requests and their answers may hold together, apart from their KV.
    pub request_bytes: usize,
    /// The count of the log's lines that could not be written, for `/metrics`.
    pub dropped_log_lines: Arc<AtomicU64>,
    /// How long a client may stall, sending or reading.
    pub timeout: Duration,
    /// The longest that a stream stays silent.
    pub ping_interval: Duration,
    /// Whether there is a cache on disk, which gets a few seconds at the end to be saved.
    pub saves_cache: bool,
    /// Whether to leave out the chat page.
    pub hides_page: bool,
    /// Whether to leave out `/slots`.
    pub hides_slots: bool,
    /// Whether a request loads the model that it names. Otherwise only `/models/load` does.
    pub autoloads: bool,
    /// The settings that the chat page starts with, under llama-server's names.
    pub page_settings: Map<String, Value>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            origins: Vec::new(),
            hosts: Vec::new(),
            media_path: None,
            media_origins: Vec::new(),
            request_bytes: 192 << 20,
            dropped_log_lines: Arc::default(),
            timeout: Duration::from_secs(600),
            ping_interval: Duration::from_secs(3),
            saves_cache: false,
            hides_page: false,
            hides_slots: false,
            autoloads: true,
            page_settings: Map::new(),
        }
    }
}

/// Answers on `listener` from now until `stop`. `load` finds the models, and loads any that is to be ready; until then,
/// routes that need them answer 503.
pub fn serve<E: From<io::Error> + Send + 'static>(
    listener: TcpListener,
    config: ServerConfig,
    load: impl FnOnce() -> Result<Arc<Catalog>, E> + Send + 'static,
    stop: impl Future<Output = ()>,
) -> Result<(), E> {
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && config.api_keys.is_empty() {
        log::warn!(
            "anyone who can reach {address} can use the model and see what is cached; set --api-key, or bind to 127.0.0.1"
        );
    }
    let app = Arc::new(App::new(config, address));
    let (report_failure, failure) = oneshot::channel();
    let loader = app.clone();
    log::info!("loading, and answering 503 meanwhile at http://{address}");
    std::thread::Builder::new().name("shohin-start".to_owned()).spawn(move || match load() {
        Ok(catalog) => {
            let catalog = loader.catalog.get_or_init(|| catalog);
            log::info!("listening on http://{address}");
            if let Some(model) = catalog.default_model().and_then(|offer| catalog.residency.peek(&offer)) {
                if let Err(error) = model.processor.template() {
                    log::warn!("{error}; chats will be refused, unless --chat-template-file gives another");
                }
                model.engine().vocabulary().prepare_grammars();
            }
        }
        Err(error) => _ = report_failure.send(error),
    })?;

    // One thread is plenty, and leaves the cores to the model.
    let executor = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(PREPARING_THREADS)
        .enable_all()
        .build()?;
    let outcome = executor.block_on(async {
        tokio::select! {
            biased;
            served = connections::serve(listener, app.clone(), stop) => Ok(served?),
            Ok(error) = failure => Err(error),
        }
    });
    // Neither a long prompt that is being tokenised nor the model's step is worth waiting for, but a cache is.
    executor.shutdown_background();
    let saves_cache = app.config.saves_cache;
    let (report_end, end) = mpsc::channel();
    std::thread::spawn(move || {
        app.catalog.get().inspect(|catalog| catalog.residency.stop());
        report_end.send(())
    });
    if saves_cache && end.recv_timeout(SAVING_LIMIT).is_err() {
        let seconds = SAVING_LIMIT.as_secs();
        log::warn!("the last of the cache was not saved within {seconds} seconds, and is lost");
    }
    outcome
}
