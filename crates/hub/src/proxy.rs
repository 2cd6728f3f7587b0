//! Which proxy a request goes through, by curl's rules.
//!
//! ureq's own rules prefer `all_proxy` to the scheme's variable, and silently skip a variable that they cannot parse.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;
use url::Url;

use crate::{Error, Result};

const FOR_HTTPS: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];
/// `HTTP_PROXY` is left out, because a web server may set it from a request's header.
const FOR_HTTP: [&str; 3] = ["http_proxy", "all_proxy", "ALL_PROXY"];

/// The proxy for `url`, or `None` for a direct connection. `env_var` reads the environment.
pub fn for_url(url: &Url, env_var: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let exempt = env_var("no_proxy").or_else(|| env_var("NO_PROXY")).unwrap_or_default();
    if is_exempt(url.host_str().unwrap_or_default(), &exempt) {
        return Ok(None);
    }
    let names = if url.scheme() == "https" { &FOR_HTTPS[..] } else { &FOR_HTTP };
    if let Some((name, address)) = names.iter().find_map(|&name| Some((name, env_var(name)?))) {
        return Proxy::new(address.trim()).map(Some).map_err(|_| Error::BadProxy(name));
    }
    // When no proxy variable is set, ureq asks Windows for the system proxy.
    let has_none =
        FOR_HTTPS.iter().chain(&FOR_HTTP).chain(&["HTTP_PROXY"]).all(|name| env_var(name).is_none());
    Ok(if has_none && cfg!(windows) { Proxy::try_from_env() } else { None })
}

/// Whether the `no_proxy` list is `*`, or names `host` or a domain or network that contains it.
fn is_exempt(host: &str, list: &str) -> bool {
    let host = host.trim_matches(['[', ']', '.']).to_lowercase();
    let matches = |entry: &str| match host.parse::<IpAddr>() {
        Ok(address) => {
            entry.parse() == Ok(address)
                || entry.parse().is_ok_and(|network: IpNet| network.contains(&address))
        }
        Err(_) => host == entry || host.strip_suffix(entry).is_some_and(|rest| rest.ends_with('.')),
    };
    let list = list.to_lowercase();
    let mut entries = list.split([',', ' ']).map(|entry| entry.trim_start_matches("*.").trim_matches('.'));
    entries.any(|entry| entry == "*" || !entry.is_empty() && matches(entry))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, environment: &[(&str, &str)]) -> Result<Option<String>> {
        let env_var =
            |name: &str| environment.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Ok(for_url(&Url::parse(url).unwrap(), env_var)?.map(|proxy| proxy.host().to_owned()))
    }

    #[test]
    fn the_variable_for_the_scheme_wins_and_lower_case_beats_upper() {
        let all =
            [("ALL_PROXY", "socks5://all:1"), ("HTTPS_PROXY", "upper:1"), ("https_proxy", "http://lower:1")];
        let hosts = [3, 2, 1].map(|count| chosen("https://hub.example/a", &all[..count]).unwrap().unwrap());
        assert_eq!(hosts, ["lower", "upper", "all"]);
        assert_eq!(chosen("http://hub.example", &all).unwrap().unwrap(), "all");
        assert_eq!(chosen("https://hub.example", &[("http_proxy", "plain:1")]).unwrap(), None);
        assert_eq!(chosen("http://hub.example", &[("HTTP_PROXY", "plain:1")]).unwrap(), None);
        let error = chosen("https://hub.example", &[("https_proxy", "ftp://x:1"), all[0]]).unwrap_err();
        assert!(error.to_string().starts_with("https_proxy is not"), "{error}");
    }

    #[test]
    fn no_proxy_takes_domains_addresses_and_networks() {
        let list = "Hub.example, .corp.example,10.0.0.0/8,::1";
        for host in ["hub.example", "cdn.hub.example", "corp.example", "10.1.2.3", "[::1]"] {
            assert!(is_exempt(host, list), "{host}");
        }
        for host in ["github.example", "example", "11.0.0.1"] {
            assert!(!is_exempt(host, list) && !is_exempt(host, "") && is_exempt(host, "*"), "{host}");
        }
    }
}
