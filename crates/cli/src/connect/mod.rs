//! `shohin connect`: asks a running server what it serves, and prints a client's configuration for it.

mod clients;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use url::Url;

use self::clients::{Client, Server};

#[derive(clap::Args)]
pub struct Args {
    /// The program to configure
    client: Client,
    /// The server's address
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The server's port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The server's URL, in place of --host and --port, as behind a proxy
    #[arg(long)]
    url: Option<String>,
    /// The key that the client is to use. It is printed as part of the configuration
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
}

impl Args {
    /// The server's root, without the `/v1` that only some clients want.
    fn root(&self) -> Result<Url> {
        let text = match (&self.url, self.host.trim_matches(['[', ']']).parse()) {
            (Some(url), _) if url.contains("://") => url.clone(),
            (Some(url), _) => format!("http://{url}"),
            (None, Ok(address)) => format!("http://{}", SocketAddr::new(reachable(address), self.port)),
            (None, Err(_)) => format!("http://{}:{}", self.host, self.port),
        };
        let is_plain = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && !url.authority().contains('@')
                && url.query().or(url.fragment()).is_none()
        };
        // The text is not repeated, since it may hold a password.
        let mut url = Url::parse(&text).ok().filter(is_plain).context(
            "that is not a server's address; write it as --host HOST --port PORT, or as --url http://HOST:PORT",
        )?;
        let path = url.path().trim_end_matches('/').trim_end_matches("/v1").to_owned();
        url.set_path(&path);
        Ok(url)
    }

    /// `serve` reads a list from the same variable, and the other keys in it may be other people's.
    fn key(&self) -> Result<Option<&str>> {
        let listed = self.api_key.iter().flat_map(|list| list.split(','));
        let mut keys = listed.map(str::trim).filter(|key| !key.is_empty());
        let first = keys.next();
        ensure!(keys.next().is_none(), "several keys are given; name the client's own with --api-key");
        Ok(first)
    }
}

/// A server listens on `0.0.0.0`, but a client cannot call that address everywhere.
fn reachable(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        _ => address,
    }
}

fn ask(root: &Url, key: Option<&str>) -> Result<Server> {
    let url = root.as_str().trim_end_matches('/').to_owned();
    let mut request = shohin_hub::agent_for(root)?.get(format!("{url}/v1/models"));
    if let Some(key) = key {
        request = request.header("Authorization", format!("Bearer {key}"));
    }
    let mut response = request.call().map_err(|error| {
        anyhow!("no server answers at {url} ({error}); start `shohin serve`, or give its --host and --port")
    })?;
    let body: Value = serde_json::from_reader(response.body_mut().with_config().limit(1 << 20).reader())
        .unwrap_or_default();
    match (response.status().as_u16(), body["error"]["message"].as_str()) {
        (200, _) => {}
        (401, _) if key.is_some() => bail!("the server at {url} refused the key; check --api-key"),
        (401, _) => bail!("the server at {url} needs a key; give one with --api-key"),
        (503, Some("Loading model")) => {
            bail!("the server at {url} is still loading its model; run this again when it is listening")
        }
        (status, Some(message)) => bail!("the server at {url} answered HTTP {status}: {message:.200?}"),
        (status, None) => bail!("{url}/v1/models answered HTTP {status}; check the address"),
    }
    let model = &body["data"][0];
    let (Some(name), Some(window)) = (model["id"].as_str(), model["meta"]["n_ctx"].as_u64()) else {
        bail!("{url}/v1/models names no model and context size; check that it is shohin's address");
    };
    Ok(Server { url, model: name.to_owned(), window, key: key.map(str::to_owned) })
}

pub fn main(args: &Args) -> Result<()> {
    let server = ask(&args.root()?, args.key()?)?;
    let setup = args.client.setup(&server);
    io::stdout().write_all(setup.configuration.as_bytes())?;
    log::info!("{}", setup.instructions);
    let needed = args.client.smallest_window();
    if server.window < needed {
        log::warn!(
            "a context of {} tokens leaves this client little room beside its own prompt; serve with -c {needed} or more",
            server.window
        );
    }
    Ok(())
}
