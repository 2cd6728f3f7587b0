//! `shohin serve`.

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Map, Value};
use shohin_server::{ChatDefaults, Model, Settings};
use shohin_text::Effort;

use super::engine_args::EngineArgs;
use super::text_input;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The model's name in answers [default: its file's name]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// Keys, of which a request must bring one
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file with a key on each line
    #[arg(long, value_name = "PATH")]
    api_key_file: Option<PathBuf>,
    /// Other sites whose pages may call the server, such as http://localhost:3000; * is all
    #[arg(long, alias = "cors-origins", value_name = "ORIGINS", value_delimiter = ',')]
    cors_origin: Vec<String>,
    /// Other names to answer to on a loopback address, as behind a proxy; * is all
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    allowed_host: Vec<String>,
    /// [-to] Seconds that a client may stall, sending or reading
    #[arg(long, alias = "to", value_name = "N", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// The most seconds that a stream stays silent
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    sse_ping_interval: u32,
    /// Leave out the chat page
    #[arg(long, alias = "no-ui")]
    no_webui: bool,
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
    chat: ChatArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Chats (a request's own fields go before these)")]
struct ChatArgs {
    /// Variables for the template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// [-rea] Whether the model thinks: on, off, or auto for the template's choice
    #[arg(long, alias = "rea", value_name = "MODE", default_value = "auto", value_parser = parse_thinking)]
    reasoning: Thinking,
    /// none, minimal, low, medium, high, xhigh or max: the template gets the nearest that it has
    #[arg(long, value_name = "LEVEL", value_parser = |text: &str| serde_json::from_value::<Effort>(text.into()))]
    reasoning_effort: Option<Effort>,
    /// The tokens of thinking after which it is closed; -1 is no limit
    #[arg(long, value_name = "N", default_value_t = -1)]
    reasoning_budget: i64,
    /// With none, thinking stays in the content; otherwise it is given apart
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = ["auto", "deepseek", "deepseek-legacy", "none"])]
    reasoning_format: String,
}

#[derive(Clone, Copy)]
struct Thinking(Option<bool>);

fn parse_thinking(text: &str) -> Result<Thinking, &'static str> {
    match text {
        "auto" => Ok(Thinking(None)),
        "on" | "true" | "1" => Ok(Thinking(Some(true))),
        "off" | "false" | "0" => Ok(Thinking(Some(false))),
        _ => Err("expected on, off or auto"),
    }
}

impl Args {
    /// Asking for keys and giving none must not leave the server open.
    fn api_keys(&self) -> Result<Vec<String>> {
        let listed = self.api_key_file.as_deref().map(text_input::read).transpose()?;
        let all = self.api_key.iter().map(String::as_str).chain(listed.iter().flat_map(|text| text.lines()));
        let keys: Vec<_> = all
            .map(str::trim)
            .filter(|key| !key.is_empty() && !key.starts_with('#'))
            .map(str::to_owned)
            .collect();
        ensure!(
            !keys.is_empty() || self.api_key.is_empty() && listed.is_none(),
            "--api-key and --api-key-file give no key"
        );
        Ok(keys)
    }
}

pub fn main(args: Args) -> Result<()> {
    let api_keys = args.api_keys()?;
    let Args { host, port, alias, chat, mut engine, .. } = args;
    if let Some(path) = args.slot_save_path {
        let path = engine.cache_dir.get_or_insert(path).display();
        log::warn!(
            "--slot-save-path has no effect on slots: the whole prefix cache is saved, as with --cache-dir {path}"
        );
    }
    let settings = Settings {
        api_keys,
        origins: args.cors_origin,
        hosts: args.allowed_host,
        timeout: Duration::from_secs(args.timeout.into()),
        ping_interval: Duration::from_secs(args.sse_ping_interval.into()),
        lingers: engine.cache_dir.is_some(),
        hides_page: args.no_webui,
        hides_slots: args.no_slots,
        chat: ChatDefaults {
            variables: chat.chat_template_kwargs.unwrap_or_default(),
            thinking: chat.reasoning.0,
            effort: chat.reasoning_effort,
            budget: chat.reasoning_budget.try_into().ok(),
            leaves_reasoning: chat.reasoning_format == "none",
        },
    };
    // First, so that a port in use does not cost a download and a load to find.
    let listener = TcpListener::bind((host.as_str(), port)).map_err(|error| {
        anyhow!("cannot listen on {host}:{port}: {error}; choose another --host or --port")
    })?;
    let load = move || {
        let (engine, source) = engine.start()?;
        Ok(Model { engine, name: alias.unwrap_or(source.name), path: source.path.display().to_string() })
    };
    shohin_server::serve(listener, settings, load, shohin_platform::told_to_stop())
}
