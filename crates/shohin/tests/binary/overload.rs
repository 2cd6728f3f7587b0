//! Clients that ask for too much memory or too many sockets, and a log that nobody reads. The server has a cap of 4 GB.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;
use shohin_testkit::TinyModel;

use crate::support::{Sandbox, Server, read_all, send_signal, wait_until, with};

fn capped(more_limits: &str) -> Sandbox {
    let mut sandbox = Sandbox::with_model(&TinyModel::narrow().gguf());
    sandbox.launch_after(&format!("{more_limits} ulimit -v 4000000"));
    sandbox
}

fn start(flags: &str) -> Server {
    capped("").serve(&format!("-m model.gguf -t 1 -c 100000 --ignore-eos {flags}"))
}

fn peak_mebibytes(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
}

fn connect(server: &Server) -> TcpStream {
    TcpStream::connect(server.url.trim_start_matches("http://")).unwrap()
}

/// The answer with its headers.
fn post(server: &Server, route: &str, body: &serde_json::Value) -> String {
    read_all(server.open(&format!("POST {route}"), "", &body.to_string()))
}

#[track_caller]
fn assert_over_limit(answer: &str, limit: usize) {
    let figures = format!("and the limit for all requests is {limit} MiB");
    assert!(answer.starts_with("HTTP/1.1 400") && answer.contains(&figures), "{answer:.600}");
}

#[test]
fn a_text_is_tokenised_in_about_the_memory_of_its_answer_or_refused() {
    let server = start("");
    let answer = post(&server, "/tokenize", &json!({"content": "7".repeat(1 << 20), "with_pieces": true}));
    assert_eq!(answer.matches(r#"{"id":55,"piece":"7"}"#).count(), 1 << 20);
    assert!(peak_mebibytes(&server) < 100);
    // Many short words, and one long one.
    for letter in ["7", "a"] {
        let body = json!({"content": letter.repeat(31 << 20), "with_pieces": true});
        assert_over_limit(&post(&server, "/tokenize", &body), 192);
    }
    assert!(peak_mebibytes(&server) < 300);
}

#[test]
fn probabilities_take_about_the_memory_of_their_text_on_every_route() {
    let server = start("");
    let chat = json!({"messages": [{"role": "user", "content": "x"}], "input": "x", "top_logprobs": 267, "max_tokens": 1000});
    for (route, body) in [
        ("/v1/chat/completions", with(&chat, json!({"logprobs": true}))),
        ("/v1/responses", chat.clone()),
        ("/v1/responses", with(&chat, json!({"stream": true, "max_tokens": 300}))),
        ("/completion", json!({"prompt": "x", "n_probs": 267, "n_predict": 100, "n": 10})),
        ("/v1/completions", json!({"prompt": vec![7; 3000], "logprobs": 267, "echo": true, "max_tokens": 0})),
    ] {
        let answer = post(&server, route, &body);
        assert!(answer.starts_with("HTTP/1.1 200") && answer.len() > 9 << 20, "{route}: {answer:.600}");
        assert!(peak_mebibytes(&server) < 120, "{route}");
    }
}

#[test]
fn an_answer_that_cannot_fit_is_refused_before_it_starts_or_as_soon_as_that_is_known() {
    let server = start("--request-ram 8");
    let body = json!({"prompt": "x", "n_probs": 267, "n_predict": 400, "n": 128});
    assert_over_limit(&post(&server, "/completion", &body), 8);
    assert!(server.call("/metrics", None).1.contains("llamacpp:n_decode_total 0\n"));
    // With a stop string it might have ended early.
    assert_over_limit(&post(&server, "/completion", &with(&body, json!({"stop": "never written"}))), 8);
    assert_over_limit(
        &post(&server, "/tokenize", &json!({"content": "", "unknown": vec![json!({"a": 1}); 100_000]})),
        8,
    );
    assert_over_limit(&post(&server, "/page/markdown", &json!({"text": "*a* ".repeat(200_000)})), 8);
    assert_eq!(server.post("/completion", &json!({"prompt": "x", "n_predict": 2}))["tokens_predicted"], 2);
}

#[test]
fn uploads_that_stall_hold_bounded_memory_and_give_way_to_other_requests() {
    let server = start("");
    let head =
        format!("POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", 32 << 20);
    let most_of_it = [head.as_bytes(), &vec![b' '; 31 << 20]].concat();
    let stall = |_| {
        let mut socket = connect(&server);
        socket.write_all(&most_of_it).unwrap();
        socket
    };
    let stalled: Vec<_> = (0..60).map(stall).collect();
    let large = json!({"prompt": "x", "n_predict": 1, "unknown": "y".repeat(4 << 20)});
    assert!(post(&server, "/completion", &large).starts_with("HTTP/1.1 200"));
    assert!(peak_mebibytes(&server) < 300);
    // Those that have not been refused or evicted yet are told as soon as they hang up.
    stalled.iter().for_each(|socket| _ = socket.shutdown(std::net::Shutdown::Write));
    let answers = stalled.iter().map(read_all);
    let told =
        answers.filter(|answer| answer.starts_with("HTTP/1.1 503") && answer.contains("MiB of the 192"));
    assert!(told.count() >= 54);
}

#[test]
fn when_sockets_run_out_the_idlest_go_and_answers_and_the_disk_cache_go_on() {
    let sandbox = capped("ulimit -n 256;");
    let server = sandbox.serve("-m model.gguf -t 1 -c 10000000 --ignore-eos --cache-dir kv");
    let _waiting =
        server.open("POST /completion", "", &json!({"prompt": "x", "cache_prompt": false}).to_string());
    wait_until(|| server.get("/slots")[0]["is_processing"] == true);
    let idle: Vec<_> = (0..350).map(|_| connect(&server)).collect();
    assert_eq!(server.call("/health", None).0, 200);
    server.post("/completion", &json!({"prompt": "y".repeat(200), "n_predict": 1}));
    let is_page = |entry: std::io::Result<std::fs::DirEntry>| {
        entry.unwrap().path().extension().is_some_and(|end| end == "page")
    };
    wait_until(|| std::fs::read_dir(sandbox.path("kv")).unwrap().any(is_page));
    assert!(read_all(&idle[0]).is_empty() && server.get("/slots")[0]["is_processing"] == true);
}

#[test]
fn a_log_that_nobody_reads_loses_lines_and_stops_nothing() {
    let fill_log = |server: &Server| {
        (0..25)
            .for_each(|_| _ = server.post("/completion", &json!({"prompt": "x", "n_predict": 1, "n": 128})));
        let metrics = server.call("/metrics", None).1;
        let dropped = metrics.lines().find_map(|line| line.strip_prefix("shohin:log_lines_dropped_total "));
        assert!(dropped.unwrap().parse::<usize>().unwrap() > 500, "{metrics}");
    };
    let (mut server, _unread) = capped("").serve_unread("-m model.gguf -t 1");
    fill_log(&server);
    send_signal(&server.child, "TERM");
    assert_eq!(server.child.wait().unwrap().code(), Some(0));

    let (server, mut lines) = capped("").serve_unread("-m model.gguf -t 1");
    fill_log(&server);
    assert!(lines.any(|line| line.contains("lines were dropped")));
}
