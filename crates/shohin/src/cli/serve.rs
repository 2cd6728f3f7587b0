//! `shohin serve`.

use std::net::TcpListener;

use anyhow::{Result, anyhow};

use super::engine_args::EngineArgs;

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
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn main(Args { host, port, alias, engine }: Args) -> Result<()> {
    // First, so that a port in use does not cost a download and a load to find.
    let listener = TcpListener::bind((host.as_str(), port)).map_err(|error| {
        anyhow!("cannot listen on {host}:{port}: {error}; choose another --host or --port")
    })?;
    let (engine, name) = engine.start()?;
    log::info!("listening on http://{}", listener.local_addr()?);
    Ok(shohin_server::serve(listener, engine, alias.unwrap_or(name))?)
}
