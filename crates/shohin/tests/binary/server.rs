//! The HTTP routes.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use shohin_testkit::TinyModel;

use crate::support::{Sandbox, Server, with};

const CHAT: &str = "/v1/chat/completions";

fn start() -> Server {
    Sandbox::new().serve("-m model.gguf -c 200 --seed 3 --temp 2 --ignore-eos -n 20")
}

/// The data of each event; anything but JSON comes as a string.
fn stream(server: &Server, route: &str, body: &Value) -> Vec<Value> {
    let (_, text) = server.call(route, Some(&with(body, json!({"stream": true})).to_string()));
    let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
    data.map(|data| serde_json::from_str(data).unwrap_or_else(|_| data.into())).collect()
}

#[test]
fn health_and_models() {
    let server = start();
    assert_eq!(server.call("/health", None), (200, r#"{"status":"ok"}"#.into()));
    let models: Value = serde_json::from_str(&server.call("/v1/models", None).1).unwrap();
    assert_eq!(
        (&models["data"][0]["id"], &models["data"][0]["meta"]["n_ctx"]),
        (&json!("model.gguf"), &json!(200))
    );
    assert_eq!((server.call("/nowhere", None).0, server.call("/completion", None).0), (404, 405));
}

#[test]
fn tokenize_parses_control_tokens_unless_told_not_to() {
    let server = start();
    let tokens = |body: Value| server.post("/tokenize", &body)["tokens"].as_array().unwrap().clone();
    assert_eq!(tokens(json!({"content": "hello<|im_end|>"})), [260, 111, TinyModel::END_TOKEN]);
    assert_eq!(tokens(json!({"content": "<|im_end|>", "parse_special": false})).len(), 10);
}

#[test]
fn a_chat_is_its_template_completed_whether_streamed_or_not() {
    let server = start();
    let parts = json!([{"type": "text", "text": "hello"}]);
    let body = json!({"messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}], "unknown": 1});
    let whole = server.post(CHAT, &body);
    let (content, choice) = (&whole["choices"][0]["message"]["content"], &whole["choices"][0]);
    assert_eq!(
        (&choice["finish_reason"], &whole["usage"]["completion_tokens"]),
        (&json!("length"), &json!(20))
    );

    let prompt =
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n";
    let native = server.post("/completion", &json!({"prompt": prompt}));
    assert_eq!(
        (&native["content"], &native["tokens_evaluated"]),
        (content, &whole["usage"]["prompt_tokens"])
    );

    let events = stream(&server, CHAT, &with(&body, json!({"stream_options": {"include_usage": true}})));
    let [opening, pieces @ .., finish, usage, done] = &events[..] else { panic!("{events:?}") };
    assert_eq!(opening["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(
        pieces
            .iter()
            .map(|piece| piece["choices"][0]["delta"]["content"].as_str().unwrap())
            .collect::<String>(),
        *content
    );
    assert_eq!((&finish["choices"][0]["finish_reason"], &finish["id"]), (&json!("length"), &opening["id"]));
    assert_eq!(
        (&usage["choices"], &usage["usage"]["total_tokens"]),
        (&json!([]), &whole["usage"]["total_tokens"])
    );
    assert_eq!(done, "[DONE]");
}

#[test]
fn probabilities_are_the_models_own_and_exact() {
    let server = start();
    let body =
        json!({"prompt": "hello", "n_predict": 5, "n_probs": TinyModel::VOCABULARY, "return_tokens": true});
    let cold = server.post("/completion", &body);
    let entries = cold["completion_probabilities"].as_array().unwrap();
    assert_eq!(json!(entries.iter().map(|entry| &entry["id"]).collect::<Vec<_>>()), cold["tokens"]);
    let top: Vec<_> = entries[0]["top_logprobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|top| top["logprob"].as_f64().unwrap())
        .collect();
    assert!(top.is_sorted_by(|a, b| a >= b) && (top.iter().map(|p| p.exp()).sum::<f64>() - 1.0).abs() < 1e-5);
    assert!(top.iter().all(|&p| (f64::from(p as f32) - p).abs() < 1e-14), "not whole f32s: {top:?}");

    // "hell" is token 260.
    let warm = server.post("/completion", &with(&body, json!({"prompt": [260, b'o']})));
    assert_eq!((&cold["timings"]["cache_n"], &warm["timings"]["cache_n"]), (&json!(0), &json!(1)));
    assert_eq!(warm["completion_probabilities"], cold["completion_probabilities"]);
    assert_eq!(
        server.post("/completion", &with(&body, json!({"cache_prompt": false})))["timings"]["prompt_n"],
        2
    );

    let skewed = server
        .post("/completion", &with(&body, json!({"temperature": 0, "top_k": 1, "logit_bias": {"65": 100}})));
    assert_eq!(skewed["completion_probabilities"][0]["top_logprobs"], entries[0]["top_logprobs"]);
    let streamed = stream(&server, "/completion", &body);
    assert_eq!(
        (&streamed[4]["completion_probabilities"][0], &streamed[5]["stop"]),
        (&entries[4], &json!(true))
    );
}

#[test]
fn each_way_of_ending_is_reported() {
    let server = start();
    let ending = |more: Value| {
        let answer =
            server.post("/completion", &with(&json!({"prompt": "x", "logit_bias": [[65, 100]]}), more));
        json!([answer["content"], answer["stop_type"], answer["tokens_predicted"], answer["truncated"]])
    };
    assert_eq!(ending(json!({"n_predict": 2, "stop": "AAB"})), json!(["AA", "limit", 2, false]));
    assert_eq!(ending(json!({"n_predict": 0})), json!(["", "limit", 0, false]));
    assert_eq!(ending(json!({"stop": ["B", "AAA"]})), json!(["", "word", 3, false]));
    assert_eq!(
        ending(json!({"ignore_eos": false, "logit_bias": [[TinyModel::END_TOKEN, 100]]})),
        json!(["", "eos", 1, false])
    );
    assert_eq!(
        ending(json!({"prompt": vec![1; 197], "n_predict": 1_000_000})),
        json!(["AAA", "limit", 3, true])
    );
}

#[test]
fn a_clients_mistakes_get_400_and_are_named() {
    let server = start();
    let cases = [
        ("/completion", r#"{"prompt": "#, "not valid JSON"),
        ("/completion", "[]", "object"),
        ("/completion", "{}", "prompt"),
        ("/completion", r#"{"prompt": ""}"#, "empty"),
        ("/completion", r#"{"prompt": [267]}"#, "token 267"),
        ("/completion", r#"{"prompt": [-1]}"#, "prompt"),
        ("/completion", r#"{"prompt": "x", "temperature": "hot"}"#, "temperature"),
        ("/completion", r#"{"prompt": "x", "min_p": 2}"#, "min_p"),
        ("/completion", r#"{"prompt": "x", "logit_bias": [[999, 1]]}"#, "token 999"),
        ("/completion", r#"{"prompt": "x", "n_probs": 99999999}"#, "at most"),
        ("/completion", r#"{"prompt": "x", "mirostat": 2}"#, "mirostat"),
        (CHAT, r#"{"messages": []}"#, "at least one"),
        (CHAT, r#"{"messages": [{"role": "user", "text": "x"}]}"#, "messages[0].content"),
        (CHAT, r#"{"messages": [{"role": "robot", "content": "x"}]}"#, "messages[0].role"),
        (CHAT, r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#, "text parts"),
        (CHAT, r#"{"messages": [{"role": "user", "content": "x"}], "tools": [{}]}"#, "tools"),
    ];
    for (route, body, cause) in cases {
        let (status, text) = server.call(route, Some(body));
        assert!(
            status == 400 && text.contains(cause) && text.contains("invalid_request_error"),
            "{body}: {status} {text}"
        );
    }
    let (status, text) =
        server.call("/completion", Some(&json!({"prompt": vec![1; 201], "stream": true}).to_string()));
    assert!(status == 400 && text.contains(r#""n_prompt_tokens":201,"n_ctx":200"#), "{text}");
}

#[test]
fn a_client_that_hangs_up_frees_the_model() {
    // Left alone, each of these answers would take hours.
    let server = Sandbox::new().serve("-m model.gguf -c 10000000 --ignore-eos -np 1");
    for streamed in [true, false] {
        let body = json!({"prompt": "x", "stream": streamed}).to_string();
        let mut client = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        write!(
            client,
            "POST /completion HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        client.set_read_timeout(Some(std::time::Duration::from_millis(200))).unwrap();
        // Only to let the answer begin.
        let _ = client.read_exact(&mut [0; 1000]);
        drop(client);
        assert_eq!(
            server.post("/completion", &json!({"prompt": "y", "n_predict": 1}))["tokens_predicted"],
            1
        );
    }
}

#[test]
fn a_port_in_use_is_named() {
    let server = start();
    let port = server.url.rsplit(':').next().unwrap();
    Sandbox::new().assert_refused(&format!("serve -m model.gguf --port {port}"), &[port, "--port"]);
}
