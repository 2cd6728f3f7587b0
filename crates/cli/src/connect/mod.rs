//! `shohin connect`: asks a running server what it serves, and prints a client's configuration for it.

mod clients;

use std::io::{self, Write};

use anyhow::{Result, bail};
use serde_json::Value;
use url::form_urlencoded::byte_serialize;

use self::clients::{Client, Server};
use crate::server_address::ServerAddress;

#[derive(clap::Args)]
pub struct Args {
    /// The program to configure. Any --api-key is printed as part of its configuration
    client: Client,
    /// Which of the server's models it is to use [default: the server's default, or the one that is loaded]
    #[arg(short, long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    server: ServerAddress,
}

fn ask(Args { model, server, .. }: &Args) -> Result<Server> {
    let url = server.root()?.as_str().trim_end_matches('/').to_owned();
    let listing = server.get("/v1/models")?;
    let offered = listing["data"].as_array().map_or(&[][..], Vec::as_slice);
    let names = Vec::from_iter(offered.iter().filter_map(|model| model["id"].as_str()));
    let loaded = Vec::from_iter(offered.iter().filter(|model| model["status"]["value"] == "loaded"));
    let entry = match (model, offered, &loaded[..]) {
        (Some(name), ..) => server.get(&format!("/v1/models/{}", escaped(name).replace('+', "%20")))?,
        (None, [], _) => Value::Null,
        (None, [only], _) | (None, _, &[only]) => only.clone(),
        (None, [first, ..], _) if first["is_default"] == true => first.clone(),
        (None, ..) => {
            bail!("the server at {url} has several models; choose one with --model: {}", names.join(", "))
        }
    };
    let (Some(name), Some(mut window)) = (entry["id"].as_str(), entry["meta"]["n_ctx"].as_u64()) else {
        bail!(
            "{url}/v1/models names no model and context size; check that it is shohin's address, and that it has a model"
        );
    };
    let others = Vec::from_iter(names.iter().copied().filter(|&other| other != name));
    if model.is_none() && !others.is_empty() {
        log::warn!("this is for {name}; --model chooses another: {}", others.join(", "));
    }
    if entry["status"]["value"] == "unloaded" {
        // Only a model that is loaded knows how much of its context the memory holds.
        let props = server.get(&format!("/props?autoload=true&model={}", escaped(name)))?;
        window = props["default_generation_settings"]["n_ctx"].as_u64().unwrap_or(window);
    }
    Ok(Server { model: name.to_owned(), window, key: server.key()?.map(str::to_owned), url })
}

fn escaped(name: &str) -> String {
    byte_serialize(name.as_bytes()).collect()
}

pub fn main(args: &Args) -> Result<()> {
    let server = ask(args)?;
    if let Some(name) = args.model.as_ref().filter(|&name| *name != server.model) {
        log::info!("the server answers to {name:?} with {}", server.model);
    }
    let setup = args.client.setup(&server);
    io::stdout().write_all(setup.configuration.as_bytes())?;
    log::info!("{}", setup.instructions);
    let needed = args.client.smallest_window();
    if server.window < needed {
        log::warn!(
            "a context of {} tokens leaves this client little room beside its own prompt; use a model with a context (-c) of {needed} or more",
            server.window
        );
    }
    Ok(())
}
