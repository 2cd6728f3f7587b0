//! The flags that name a running server, and asking it something.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use url::Url;

#[derive(clap::Args)]
pub struct ServerAddress {
    /// The server's address
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The server's port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The server's URL, in place of --host and --port, as behind a proxy
    #[arg(long)]
    url: Option<String>,
    /// The server's key, if it needs one
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
}

impl ServerAddress {
    /// The server's root, without the `/v1` that only some clients want.
    pub fn root(&self) -> Result<Url> {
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
    pub fn key(&self) -> Result<Option<&str>> {
        let listed = self.api_key.iter().flat_map(|list| list.split(','));
        let mut keys = listed.map(str::trim).filter(|key| !key.is_empty());
        let first = keys.next();
        ensure!(keys.next().is_none(), "several keys are given; name the client's own with --api-key");
        Ok(first)
    }

    /// The JSON at `route`.
    pub fn get(&self, route: &str) -> Result<Value> {
        let (root, key) = (self.root()?, self.key()?);
        let url = root.as_str().trim_end_matches('/');
        let mut request = shohin_hub::agent_for(&root)?.get(format!("{url}{route}"));
        if let Some(key) = key {
            request = request.header("Authorization", format!("Bearer {key}"));
        }
        let mut response = request.call().map_err(|error| {
            anyhow!(
                "no server answers at {url} ({error}); start `shohin serve`, or give its --host and --port"
            )
        })?;
        let body: Value = serde_json::from_reader(response.body_mut().with_config().limit(1 << 20).reader())
            .unwrap_or_default();
        match (response.status().as_u16(), body["error"]["message"].as_str().or(body["error"].as_str())) {
            (200, _) => Ok(body),
            (401, _) if key.is_some() => bail!("the server at {url} refused the key; check --api-key"),
            (401, _) => bail!("the server at {url} needs a key; give one with --api-key"),
            (503, Some("Loading model")) => {
                bail!("the server at {url} is still loading its model; run this again when it is listening")
            }
            (status, Some(message)) => bail!("the server at {url} answered HTTP {status}: {message:.1000?}"),
            (status, None) => bail!("{url}{route} answered HTTP {status}; check the address"),
        }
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
