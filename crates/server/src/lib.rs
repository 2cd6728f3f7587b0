//! The HTTP server. Each protocol in `api` is a thin translation to the engine's requests, and back from
//! one stream of updates.

mod api;
mod blocks;
mod body;
mod connections;
mod content;
mod conversation;
mod error;
mod field;
mod generation;
mod guard;
mod json;
mod monitor;
mod options;
mod page;
mod respond;
mod state;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};
use shohin_engine::Engine;
use shohin_text::Effort;
use tokio::sync::oneshot;

use self::state::App;

/// Enough for a long prompt not to hold up short ones, and few enough to leave the cores to the model.
const PREPARING_THREADS: usize = 4;
const LINGER: Duration = Duration::from_secs(6);

/// How to serve.
#[derive(Default)]
pub struct Settings {
    /// A request must bring one of these, unless there are none.
    pub api_keys: Vec<String>,
    /// Foreign pages that may call the server; `*` is all.
    pub origins: Vec<String>,
    /// Names, besides its own, that a server on a loopback address answers to; `*` is all.
    pub hosts: Vec<String>,
    /// How long a client may stall, sending or reading.
    pub timeout: Duration,
    /// The longest that a stream stays silent.
    pub ping_interval: Duration,
    /// Whether to give the engine a few seconds at the end, to save its cache.
    pub lingers: bool,
    /// Whether to leave out the chat page.
    pub hides_page: bool,
    /// Whether to leave out `/slots`.
    pub hides_slots: bool,
    /// For requests that are silent on these.
    pub chat: ChatDefaults,
}

/// The server's choices for chats.
#[derive(Default)]
pub struct ChatDefaults {
    /// For the template.
    pub variables: Map<String, Value>,
    /// Whether to reason. With `None`, the template decides.
    pub thinking: Option<bool>,
    /// How hard.
    pub effort: Option<Effort>,
    /// For how many tokens at most.
    pub budget: Option<usize>,
    /// Whether reasoning stays in the content, tags and all.
    pub leaves_reasoning: bool,
}

/// What is served.
pub struct Model {
    /// It must be running.
    pub engine: Engine,
    /// Its name in answers.
    pub name: String,
    /// Where it came from.
    pub path: String,
}

/// Answers on `listener` from now until `stop`, with 503 until `load` has given the model.
pub fn serve<E: From<io::Error> + Send + 'static>(
    listener: TcpListener,
    settings: Settings,
    load: impl FnOnce() -> Result<Model, E> + Send + 'static,
    stop: impl Future<Output = ()>,
) -> Result<(), E> {
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && settings.api_keys.is_empty() {
        log::warn!(
            "anyone who can reach {address} can use the model and see what is cached; set --api-key, or bind to 127.0.0.1"
        );
    }
    let (app, (report_failure, failure)) = (Arc::new(App::new(settings, address)), oneshot::channel());
    let loader = app.clone();
    log::info!("loading, and answering 503 meanwhile at http://{address}");
    std::thread::Builder::new().name("shohin-loader".to_owned()).spawn(move || match load() {
        Ok(model) => loader.open(model),
        Err(error) => _ = report_failure.send(error),
    })?;

    // One thread is plenty, and leaves the cores to the model.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(PREPARING_THREADS)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        tokio::select! {
            biased;
            served = connections::serve(listener, app.clone(), stop) => Ok(served?),
            Ok(error) = failure => Err(error),
        }
    });
    // Neither a long prompt that is being tokenised nor the model's step is worth waiting for, but a cache is.
    runtime.shutdown_background();
    let (lingers, (report_end, end)) = (app.settings.lingers, std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let model = app.model();
        drop(app);
        // The engine stops with its last holder, and a thread that is preparing a request may be that.
        while model.as_ref().is_some_and(|model| Arc::strong_count(model) > 1) {
            std::thread::sleep(Duration::from_millis(10));
        }
        drop(model);
        report_end.send(())
    });
    if lingers && end.recv_timeout(LINGER).is_err() {
        log::warn!("the last of the cache was not saved within {} seconds, and is lost", LINGER.as_secs());
    }
    outcome
}
