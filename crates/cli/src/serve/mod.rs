//! `shohin serve`.

mod catalog;
mod presets;

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};
use shohin_server::{Pattern, ServerConfig};

use self::catalog::{CatalogArgs, ModelSettings};
use super::{logger, text_input};

/// The settings of llama-server's page that ours has too.
const PAGE_SETTINGS: [&str; 11] = [
    "systemMessage",
    "theme",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "max_tokens",
    "seed",
    "repeat_penalty",
    "presence_penalty",
    "reasoning_effort",
];

#[derive(clap::Args)]
pub struct Args {
    /// The one model to offer: a path, OWNER/REPO[:TAG], a hub address, or a name from `shohin list`. With none, all
    /// that are downloaded are offered
    #[arg(value_name = "MODEL", conflicts_with_all = ["model", "hf_repo", "hf_file"])]
    name: Option<String>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The model's name in answers [default: its file's name]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// Keys, of which a request must bring one. Each has its own part of the cache
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file with a key on each line
    #[arg(long, value_name = "PATH")]
    api_key_file: Option<PathBuf>,
    /// Other sites whose pages may call the server, such as http://localhost:3000; * stands for any text
    #[arg(long, alias = "cors-origins", value_name = "ORIGINS", value_delimiter = ',')]
    cors_origin: Vec<String>,
    /// Other names to answer to on a loopback address, as behind a proxy; * stands for any text
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    allowed_host: Vec<String>,
    /// A folder whose images requests may name as file://NAME
    #[arg(long, value_name = "DIR")]
    media_path: Option<PathBuf>,
    /// Sites from which requests may have images fetched, such as https://example.org; * stands for any text
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    media_origin: Vec<String>,
    /// MiB that requests and their answers may hold together, apart from their KV
    #[arg(long, value_name = "MiB", default_value_t = (ServerConfig::default().request_bytes >> 20) as u32, value_parser = clap::value_parser!(u32).range(1..))]
    request_ram: u32,
    /// [-to] Seconds that a client may stall, sending or reading
    #[arg(long, alias = "to", value_name = "N", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// The most seconds that a stream stays silent
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    sse_ping_interval: u32,
    /// Leave out the chat page
    #[arg(long, alias = "no-ui")]
    no_webui: bool,
    /// A JSON file with the settings that the chat page starts with, such as systemMessage and temperature
    #[arg(long, alias = "ui-config-file", value_name = "PATH")]
    webui_config_file: Option<PathBuf>,
    /// The same, given as text
    #[arg(long, alias = "ui-config", value_name = "JSON", conflicts_with = "webui_config_file")]
    webui_config: Option<String>,
    /// Leave out /slots
    #[arg(long)]
    no_slots: bool,
    /// Accepted, as are --slots and --webui: these routes are on anyway
    #[arg(long, aliases = ["slots", "webui"])]
    metrics: bool,
    /// Taken as --cache-dir: everything is saved without being asked
    #[arg(long, value_name = "PATH")]
    slot_save_path: Option<PathBuf>,
    #[command(flatten)]
    catalog: CatalogArgs,
    #[command(flatten)]
    settings: ModelSettings,
}

impl Args {
    fn page_settings(&self) -> Result<Map<String, Value>> {
        let (text, source) = match (&self.webui_config_file, &self.webui_config) {
            (Some(path), _) => (text_input::read(path)?, path.display().to_string()),
            (_, Some(text)) => (text.clone(), "--webui-config".to_owned()),
            _ => return Ok(Map::new()),
        };
        let mut settings: Map<String, Value> =
            serde_json::from_str(&text).with_context(|| format!("{source} is not a JSON object"))?;
        // Every client can read these, and the others may hold secrets, such as the headers for an MCP server.
        let unused =
            Vec::from_iter(settings.keys().filter(|key| !PAGE_SETTINGS.contains(&key.as_str())).cloned());
        settings.retain(|key, _| !unused.contains(key));
        if !unused.is_empty() {
            log::warn!("the chat page has no use for these settings in {source}: {}", unused.join(", "));
        }
        Ok(settings)
    }

    /// Asking for keys and giving none must not leave the server open.
    fn api_keys(&self) -> Result<Vec<String>> {
        let listed = self.api_key_file.as_deref().map(text_input::read).transpose()?;
        let all = self.api_key.iter().map(String::as_str).chain(listed.iter().flat_map(|text| text.lines()));
        let mut keys: Vec<_> = all
            .map(str::trim)
            .filter(|key| !key.is_empty() && !key.starts_with('#'))
            .map(str::to_owned)
            .collect();
        keys.sort();
        keys.dedup();
        ensure!(
            !keys.is_empty() || self.api_key.is_empty() && listed.is_none(),
            "--api-key and --api-key-file give no key"
        );
        Ok(keys)
    }
}

/// A list may end in a comma.
fn patterns(
    flag: &str,
    texts: &[String],
    parse: fn(&str) -> Result<Pattern, String>,
) -> Result<Vec<Pattern>> {
    let given = texts.iter().filter(|text| !text.trim().is_empty());
    given.map(|text| parse(text).map_err(|fault| anyhow!("{flag}: {fault}"))).collect()
}

pub fn main(args: Args) -> Result<()> {
    let api_keys = args.api_keys()?;
    let page_settings = args.page_settings()?;
    let Args { name, host, port, alias, catalog, mut settings, .. } = args;
    let presets = catalog.read_presets()?;
    if let Some(path) = args.slot_save_path {
        let path = settings.engine.cache_dir.get_or_insert(path).display();
        log::warn!(
            "--slot-save-path has no effect on slots: the whole prefix cache is saved, as with --cache-dir {path}"
        );
    }
    let config = ServerConfig {
        api_keys,
        origins: patterns("--cors-origin", &args.cors_origin, Pattern::origin)?,
        hosts: patterns("--allowed-host", &args.allowed_host, Pattern::host)?,
        media_path: args
            .media_path
            .as_deref()
            .map(|path| crate::models::existing_folder("--media-path", path))
            .transpose()?,
        media_origins: patterns("--media-origin", &args.media_origin, Pattern::origin)?,
        request_bytes: (args.request_ram as usize).saturating_mul(1 << 20),
        dropped_log_lines: logger::make_non_blocking()?,
        timeout: Duration::from_secs(args.timeout.into()),
        ping_interval: Duration::from_secs(args.sse_ping_interval.into()),
        saves_cache: settings.engine.cache_dir.is_some() || presets.saves_any_cache(),
        hides_page: args.no_webui,
        hides_slots: args.no_slots,
        autoloads: catalog.autoloads(),
        page_settings,
    };
    // First, so that a port in use does not cost a download and a load to find.
    let listener = TcpListener::bind((host.as_str(), port)).map_err(|error| {
        anyhow!("cannot listen on {host}:{port}: {error}; choose another --host or --port")
    })?;
    let load = move || catalog.open(&settings, name.as_deref(), alias, presets);
    shohin_server::serve(listener, config, load, shohin_platform::told_to_stop())
}
