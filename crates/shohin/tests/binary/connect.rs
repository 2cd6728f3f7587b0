//! `shohin connect`. The real agents read what it prints in `conformance/test_agents.py`.

use std::io::{BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::{Sandbox, read_until};

const CLIENTS: [&str; 7] = ["codex", "claude", "claude-code", "opencode", "aider", "continue", "open-webui"];

/// The URL of a server that gives one answer.
fn answering(status: &'static str, body: Value) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        read_until(&mut BufReader::new(&socket), "GET /v1/models ");
        let body = body.to_string();
        write!(socket, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        // Closing with part of the request unread would reset the connection.
        let _ = std::io::copy(&mut socket, &mut std::io::sink());
    });
    url
}

#[test]
fn every_client_is_given_the_servers_address_model_and_window() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("-m model.gguf -a little-tree -c 256");
    let files = || std::fs::read_dir(sandbox.path("")).unwrap().count();
    let files_before = files();
    let windows = [
        "model_context_window = 256\nmodel_auto_compact_token_limit = 192\n",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS='256'\nexport CLAUDE_CODE_MAX_OUTPUT_TOKENS='32'\n",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS='256'",
        r#""context": 256, "output": 32"#,
        "max-chat-history-tokens: 64\n",
        "contextLength: 256\n      maxTokens: 32\n",
        "CONTEXT_COMPACTION_TOKEN_THRESHOLD='192'",
    ];
    for (client, window) in CLIENTS.into_iter().zip(windows) {
        let outcome = sandbox.succeed(&format!("connect {client} --url {}/v1/", server.url));
        let url = server.url.clone() + if client.starts_with("claude") { "'" } else { "/v1" };
        for part in [&url, "little-tree", window] {
            assert!(outcome.stdout.contains(part), "{} lacks {part}", outcome.stdout);
        }
        assert!(!outcome.stdout.contains("/v1/") && !outcome.stderr.is_empty(), "{client}");
        let is_agent = !["aider", "continue", "open-webui"].contains(&client);
        assert_eq!(outcome.stderr.contains("with a context (-c) of"), is_agent, "{}", outcome.stderr);
        assert_eq!(outcome.stderr.contains(r#""max_input_tokens": 256"#), client == "aider");
    }
    assert_eq!(files(), files_before);
}

#[test]
fn it_reads_the_variables_of_serve_and_uses_no_proxy_for_this_machine() {
    let mut sandbox = Sandbox::new();
    let server = sandbox.serve("-m model.gguf --api-key mine,theirs");
    let proxy = answering("502 Bad Gateway", Value::Null);
    sandbox.variables.extend([
        ("LLAMA_ARG_HOST", "0.0.0.0".into()),
        ("LLAMA_ARG_PORT", server.url.rsplit(':').next().unwrap().into()),
        ("LLAMA_API_KEY", "mine".into()),
        ("http_proxy", proxy.clone()),
        ("ALL_PROXY", proxy),
    ]);
    for client in CLIENTS {
        let outcome = sandbox.succeed(&format!("connect {client}"));
        assert!(
            outcome.stdout.contains(&server.url) && outcome.stdout.contains("mine"),
            "{}",
            outcome.stdout
        );
        assert!(!outcome.stdout.contains("theirs") && !outcome.stderr.contains("mine"));
    }
    assert!(!sandbox.succeed("connect --help").stdout.contains("=mine"));
}

#[test]
fn a_models_name_stays_text() {
    let name = "1.5 \"a\" 'b' \\ $(echo c) `echo d` #e: {env:HOME}\n\u{7f}é🌳";
    let sandbox = Sandbox::new();
    let printed = |client: &str| {
        let url = answering("200 OK", json!({"data": [{"id": name, "meta": {"n_ctx": 65536}}]}));
        sandbox.succeed(&format!("connect {client} --url {url}")).stdout
    };
    let opencode: Value = serde_json::from_str(&printed("opencode")).unwrap();
    assert_eq!(opencode["model"], format!("shohin/{name}"));
    assert_eq!(opencode["provider"]["shohin"]["models"][name]["limit"]["context"], 65536);
    let escaped = r#"1.5 \"a\" 'b' \\ $(echo c) `echo d` #e: \u007benv:HOME}\u000a\u007fé🌳""#;
    for (client, start) in [("codex", "model = \""), ("aider", "model: \"openai/"), ("continue", "model: \"")]
    {
        assert!(printed(client).contains(&format!("{start}{escaped}\n")), "{client}");
    }
    #[cfg(unix)]
    for (client, variable) in [("claude", "ANTHROPIC_MODEL"), ("open-webui", "DEFAULT_MODELS")] {
        let script = format!("{}printf %s \"${variable}\"", printed(client));
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), name);
    }
}

#[test]
fn a_missing_or_wrong_key_is_explained() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("-m model.gguf --api-key mine,theirs");
    let line = format!("connect codex --url {}", server.url);
    sandbox.assert_refused(&line, &["needs a key", "--api-key"]);
    sandbox.assert_refused(&format!("{line} --api-key other"), &["refused the key"]);
    sandbox.assert_refused(&format!("{line} --api-key mine,theirs"), &["several keys"]);
}

#[test]
fn an_absent_loading_or_foreign_server_is_explained() {
    let sandbox = Sandbox::new();
    let refused =
        |url: &str, words: &[&str]| sandbox.assert_refused(&format!("connect codex --url {url}"), words);
    let stopped = sandbox.serve("-m model.gguf").url.clone();
    refused(&stopped, &["no server answers", &stopped, "shohin serve"]);
    let loading = json!({"error": {"message": "Loading model"}});
    refused(&answering("503 Service Unavailable", loading), &["still loading"]);
    refused(&answering("404 Not Found", Value::Null), &["HTTP 404"]);
    refused(&answering("200 OK", json!({"data": []})), &["names no model"]);
    for url in [stopped.replace("http", "ftp"), stopped.replace("//", "//me:secret@"), stopped + "?a"] {
        refused(&url, &["not a server's address"]);
    }
}
