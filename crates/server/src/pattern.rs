//! The origins and host names that the server is told to allow.

/// An origin or a host name, in which `*` stands for any text. Case does not matter.
#[derive(Clone, Debug)]
pub struct Pattern(String);

impl Pattern {
    /// An origin such as `https://a.example`. What no browser would ever send is refused, with the reason.
    pub fn origin(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        if ["*", "null"].contains(&text.as_str()) {
            return Ok(Self(text));
        }
        let fault = || {
            format!(
                "{text:?} is not an origin; write it as SCHEME://HOST or SCHEME://HOST:PORT, with no path"
            )
        };
        let (scheme, authority) = text.split_once("://").ok_or_else(fault)?;
        let authority = authority.trim_end_matches('/');
        if !is_authority(scheme) || !is_authority(authority) {
            return Err(fault());
        }
        // Browsers leave out a scheme's own port.
        let default_port = match scheme {
            "http" => ":80",
            "https" => ":443",
            _ => "",
        };
        Ok(Self(format!("{scheme}://{}", authority.strip_suffix(default_port).unwrap_or(authority))))
    }

    /// A name such as `llm.example`. A port may follow, and makes no difference.
    pub fn host(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_end_matches('/').to_lowercase();
        if !is_authority(&text) {
            return Err(format!("{text:?} is not a host name; write it with no scheme or path"));
        }
        if text.starts_with('.') {
            return Err(format!("{text:?} matches no host; write its subdomains as *{text}"));
        }
        if let Ok(address) = text.parse::<std::net::Ipv6Addr>() {
            return Ok(Self(format!("[{address}]")));
        }
        let name =
            text.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(&*text, |(name, _)| name);
        Ok(Self(name.to_owned()))
    }

    /// Whether it is `*` alone.
    pub(crate) fn matches_all(&self) -> bool {
        self.0 == "*"
    }

    pub(crate) fn matches(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        let mut parts = self.0.split('*');
        let Some(mut rest) = parts.next().and_then(|first| text.strip_prefix(first)) else { return false };
        let Some(last) = parts.next_back() else { return rest.is_empty() };
        for part in parts {
            let Some((_, after)) = rest.split_once(part) else { return false };
            rest = after;
        }
        rest.ends_with(last)
    }
}

fn is_authority(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|char| char.is_ascii_alphanumeric() || "*-_.+:[]".contains(char))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_ipv6_address_is_a_host_and_a_leading_dot_is_refused() {
        assert!(Pattern::host("fd00::1").unwrap().matches("[fd00::1]"));
        assert!(Pattern::host(".a.example").unwrap_err().contains("*.a.example"));
    }

    #[test]
    fn an_origin_matches_as_a_browser_would_send_it() {
        for (pattern, origin, expected) in [
            (" HTTPS://A.example/ ", "https://a.example", true),
            ("https://a.example:443", "https://a.example", true),
            ("https://a.example", "https://a.example.org", false),
            ("https://a.example", "https://a.example:8443", false),
            ("chrome-extension://*", "chrome-extension://abcdef", true),
            ("chrome-extension://*", "https://chrome-extension", false),
            ("https://*.a.example", "https://b.a.example", true),
            ("https://*.a.example", "https://ba.example", false),
            ("https://*.a.example", "https://b.a.example.org", false),
            ("http://*.localhost:*", "http://app.localhost:3000", true),
            ("*", "null", true),
        ] {
            assert_eq!(Pattern::origin(pattern).unwrap().matches(origin), expected, "{pattern} {origin}");
        }
    }

    #[test]
    fn what_could_never_match_is_refused_and_a_host_s_port_is_left_out() {
        for text in ["a.example", "https://a.example/app", "https://a.example https://b.example", "https://"]
        {
            assert!(Pattern::origin(text).is_err(), "{text}");
        }
        assert!(Pattern::host("https://a.example").is_err());
        assert!(Pattern::host(" A.example:8080").unwrap().matches("a.example"));
        assert!(Pattern::host("[fd00::1]").unwrap().matches("[fd00::1]"));
    }
}
