//! Clients that leave, stall or wait, and the server's own end. Left alone, the answers here would take hours.

use std::io::{BufReader, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{Sandbox, Server, read_all, read_until};

fn start(flags: &str) -> Server {
    Sandbox::new().serve(&format!("-m model.gguf -c 10000000 --ignore-eos {flags}"))
}

fn begin(server: &Server, route: &str, body: Value) -> BufReader<TcpStream> {
    BufReader::new(server.open(&format!("POST {route}"), "", &body.to_string()))
}

fn wait_until_running(server: &Server, requests: usize) {
    while server.get("/slots").as_array().unwrap().iter().filter(|slot| slot["is_processing"] == true).count()
        != requests
    {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

#[test]
fn a_client_that_hangs_up_frees_its_slot() {
    let server = start("-np 1");
    for streamed in [true, false] {
        let client = begin(&server, "/completion", json!({"prompt": "x", "stream": streamed}));
        wait_until_running(&server, 1);
        drop(client);
        assert_eq!(
            server.post("/completion", &json!({"prompt": "y", "n_predict": 1}))["tokens_predicted"],
            1
        );
    }
}

#[test]
fn a_request_for_many_answers_keeps_no_other_waiting_and_one_that_is_refused_holds_no_place() {
    let server = start("-np 4 --max-queue 0");
    let _many = begin(&server, "/completion", json!({"prompt": "x", "n": 128}));
    wait_until_running(&server, 4);
    let half_valid = json!({"prompt": [[1], [2], []], "n": 8}).to_string();
    (0..10).for_each(|_| assert_eq!(server.call("/completion", Some(&half_valid)).0, 400));
    let few = server.post("/completion", &json!({"prompt": "y", "n_predict": 2, "n": 20}));
    assert!(few.as_array().unwrap().iter().all(|answer| answer["tokens_predicted"] == 2));
    wait_until_running(&server, 4);
    assert!(server.call("/metrics", None).1.contains("llamacpp:requests_processing 4\n"));
}

#[test]
fn a_long_prompt_gets_signs_of_life_and_is_resumed_after_a_hang_up() {
    let (server, text) = (start("-np 1 --sse-ping-interval 1"), "ab".repeat(400_000));
    let chat = json!({"messages": [{"role": "user", "content": text}], "input": text, "stream": true});
    for (route, signs) in [
        ("/v1/chat/completions", ["assistant", ": keep-alive"]),
        ("/v1/messages", ["message_start", "event: ping"]),
        ("/v1/responses", ["created", r#""sequence_number":2"#]),
    ] {
        let mut client = begin(&server, route, chat.clone());
        signs.into_iter().for_each(|sign| _ = read_until(&mut client, sign));
        drop(client);
        wait_until_running(&server, 0);
    }
    let mut client =
        begin(&server, "/v1/chat/completions", crate::support::with(&chat, json!({"return_progress": true})));
    let progress: Value =
        serde_json::from_str(&read_until(&mut client, "prompt_progress")["data: ".len()..]).unwrap();
    assert!(progress["prompt_progress"]["cache"].as_u64() >= Some(256), "{progress}");
}

#[test]
fn clients_that_stall_hold_nobody_up_and_are_dropped() {
    let server = start("-np 2 --timeout 1");
    let connect = || TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let mut idle: Vec<_> = (0..100).map(|_| connect()).collect();
    write!(idle[0], "POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{").unwrap();
    let _deaf = begin(&server, "/completion", json!({"prompt": "x", "stream": true, "n_probs": 267}));
    wait_until_running(&server, 1);
    assert_eq!(
        server.post("/completion", &json!({"prompt": "y", "n_predict": 500}))["tokens_predicted"],
        500
    );
    assert!(read_all(&idle[0]).starts_with("HTTP/1.1 408") && read_all(&idle[1]).is_empty());
}

#[cfg(unix)]
#[test]
fn sigterm_ends_every_request_in_its_own_api_s_way_and_exits_with_0() {
    let mut server = start("");
    let chat = json!({"messages": [{"role": "user", "content": "x"}], "input": "x", "max_tokens": 9_000_000});
    let streamed = crate::support::with(&chat, json!({"stream": true}));
    let cases = [
        ("/v1/chat/completions", &chat, "HTTP/1.1 503"),
        ("/v1/chat/completions", &streamed, "data: [DONE]"),
        ("/v1/messages", &streamed, "event: error"),
        ("/v1/responses", &streamed, "event: response.failed"),
    ];
    let readers = cases
        .map(|(route, body, _)| begin(&server, route, body.clone()))
        .map(|client| std::thread::spawn(|| read_all(client)));
    wait_until_running(&server, 4);
    crate::support::send_signal(&server.child, "TERM");
    for (reader, (route, _, ending)) in readers.into_iter().zip(cases) {
        let text = reader.join().unwrap();
        assert!(text.contains(ending) && text.contains("shutting down"), "{route}");
    }
    assert_eq!(server.child.wait().unwrap().code(), Some(0));
}
