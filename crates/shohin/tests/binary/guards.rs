//! Who may ask.

use crate::support::{Sandbox, Server, read_all};

fn answer(server: &Server, start: &str, headers: &str) -> String {
    read_all(server.open(start, format!("{headers}\r\n").trim_start(), "{}")).to_lowercase()
}

fn status(server: &Server, start: &str, headers: &str) -> u16 {
    answer(server, start, headers)[9..12].parse().unwrap()
}

#[test]
fn a_key_is_needed_for_all_but_health_and_the_page() {
    let sandbox = Sandbox::new();
    sandbox.write("keys", "# ours\r\nthree\r\n\r\n");
    let server = sandbox.serve("-m model.gguf --api-key one,two --api-key-file keys");
    for (header, expected) in [
        ("", 401),
        ("Authorization: Bearer on", 401),
        ("Authorization: Bearer ", 401),
        ("x-api-key: # ours", 401),
        ("Authorization: Bearer two", 200),
        ("x-api-key: three", 200),
    ] {
        assert_eq!(
            ["GET /props", "GET /metrics"].map(|start| status(&server, start, header)),
            [expected; 2],
            "{header}"
        );
    }
    assert_eq!(
        ["GET /health", "GET /", "POST /page/markdown"].map(|start| status(&server, start, "")),
        [200, 200, 401]
    );
    assert!(answer(&server, "POST /v1/messages", "").ends_with(r#"x-api-key"}}"#));
    sandbox.write("keys", "\n");
    sandbox.assert_refused("serve -m model.gguf --port 0 --api-key-file keys", &["no key"]);
}

#[test]
fn foreign_pages_and_names_are_refused_unless_allowed() {
    let (page, name) = ("Origin: http://page.example", "Host: name.example:80");
    let server = Sandbox::new().serve("-m model.gguf");
    for (header, expected) in [
        (page, 403),
        ("Origin: null", 403),
        ("Origin: http://localhost:3000", 403),
        (name, 403),
        ("Origin: http://localhost", 200),
        ("Host: [::1]:1", 200),
        ("Host: 0.0.0.0:8080", 200),
        ("Host: [::]:8080", 200),
        ("Sec-Fetch-Site: cross-site", 403),
        ("Sec-Fetch-Site: none", 200),
    ] {
        assert_eq!(status(&server, "GET /props", header), expected, "{header}");
    }
    // A link on another site may lead to the chat page.
    assert_eq!(status(&server, "GET /", "Sec-Fetch-Site: cross-site"), 200);
    assert!(
        !answer(&server, "OPTIONS /completion", page).contains("access-control")
            && !server.log.contains("warning")
    );

    let server = Sandbox::new()
        .serve("-m model.gguf --cors-origin http://page.example --allowed-host name.example --api-key k");
    assert_eq!(
        [name, page, "Origin: http://other.example"].map(|header| status(&server, "GET /health", header)),
        [200, 200, 403]
    );
    let preflight = answer(
        &server,
        "OPTIONS /completion",
        &format!("{page}\r\nAccess-Control-Request-Headers: authorization"),
    );
    assert!(
        preflight.contains("allow-origin: http://page.example")
            && preflight.contains("allow-headers: authorization"),
        "{preflight}"
    );
}

#[test]
fn lists_of_origins_and_names_may_have_spaces_and_stars_and_what_cannot_match_is_refused() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve(
        "-m model.gguf --cors-origin 'https://a.example, https://b.example,' --cors-origin 'chrome-extension://*' \
         --allowed-host 'c.example:8080, *.d.example'",
    );
    for (header, expected) in [
        ("Origin: https://a.example", 200),
        ("Origin: https://b.example\r\nSec-Fetch-Site: cross-site", 200),
        ("Origin: chrome-extension://abc", 200),
        ("Origin: https://c.example", 403),
        ("Host: c.example:8080", 200),
        ("Host: llm.d.example", 200),
        ("Host: e.example", 403),
    ] {
        assert_eq!(status(&server, "GET /props", header), expected, "{header}");
    }
    sandbox.assert_refused("serve -m model.gguf --cors-origin a.example", &["--cors-origin", "a.example"]);
    sandbox.assert_refused("serve -m model.gguf --allowed-host http://a.example", &["--allowed-host"]);
}

#[test]
fn an_open_public_address_gets_a_warning() {
    // With no model, it ends before it has served anyone.
    let log = |flags: &str| {
        Sandbox::new()
            .run_with_input(&format!("serve -m none.gguf --host 0.0.0.0 --port 0 {flags}"), b"")
            .stderr
    };
    assert!(log("").contains("warning: anyone who can reach") && !log("--api-key k").contains("warning"));
}
