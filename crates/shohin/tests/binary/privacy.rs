//! What the holder of one key can learn of another's requests.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use shohin_testkit::TinyModel;

use crate::support::{Sandbox, Server, read_all, with};

fn call(server: &Server, key: &str, start: &str, body: &Value) -> Value {
    let text = read_all(server.open(start, &format!("x-api-key: {key}\r\n"), &body.to_string()));
    assert!(text.starts_with("HTTP/1.1 200"), "{text}");
    serde_json::from_str(text.split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[test]
fn keys_and_salts_share_no_cache_on_any_route_and_a_key_sees_only_its_own_slots() {
    let server = Sandbox::new().serve("-m model.gguf -n 1 --api-key one,two,one");
    for route in ["/completion", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"] {
        let text = format!("{route}: my number is 314159");
        let body = match route {
            "/v1/responses" => json!({"input": text}),
            _ => json!({"prompt": text, "messages": [{"role": "user", "content": text}]}),
        };
        // The routes' prompts begin alike, so each gets its own salts.
        let salted = |salt: &str| with(&body, json!({"cache_salt": format!("{salt}{route}")}));
        let reused = |key: &str, body: &Value| {
            call(&server, key, &format!("POST {route}"), body)["timings"]["cache_n"].as_u64().unwrap()
        };
        reused("one", &body);
        assert!(reused("two", &body) < 16 && reused("one", &body) > 20, "{route}");
        let firsts = [("one", "a"), ("one", "b"), ("two", "a")].map(|(key, salt)| reused(key, &salted(salt)));
        assert!(firsts == [0; 3] && reused("one", &salted("a")) > 20, "{route}");
    }
    let shown = |key: &str| call(&server, key, "GET /slots", &json!({})).to_string().contains("timings");
    assert_eq!(["one", "two"].map(shown), [false, false], "the last request had a salt");
    call(&server, "one", "POST /completion", &json!({"prompt": "x"}));
    assert_eq!(["one", "two"].map(shown), [true, false]);
}

#[test]
fn a_request_with_cache_prompt_false_is_not_found_by_the_next() {
    let server = Sandbox::new().serve("-m model.gguf -n 1");
    server.post("/completion", &json!({"prompt": "my number is 314159", "cache_prompt": false}));
    let timings = &server.post("/completion", &json!({"prompt": "my number is 3X"}))["timings"];
    assert_eq!(json!([timings["cache_n"], timings["cache_diverged_at"]]), json!([0, null]));
    assert_eq!(server.call("/completion", Some(r#"{"prompt": "x", "cache_salt": ""}"#)).0, 400);
}

/// The files were written by 0.1.0, for this model and this prompt.
#[test]
fn a_cache_of_format_1_is_a_hit_with_one_key_or_none_and_is_hidden_from_several() {
    let body = json!({"prompt": "0123456789".repeat(14), "n_predict": 4, "seed": 1, "n_probs": 5});
    let answers = ["", "--api-key one", "--api-key one,two"].map(|keys| {
        let sandbox = Sandbox::with_model(&TinyModel::narrow().gguf());
        for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/disk_cache_1")).unwrap() {
            let file = file.unwrap();
            sandbox.write(Path::new("kv").join(file.file_name()), fs::read(file.path()).unwrap());
        }
        let server = sandbox.serve(&format!("-m model.gguf -ctk q4_0 -ctv q4_0 --cache-dir kv {keys}"));
        call(&server, "one", "POST /completion", &body)
    });
    assert_eq!(answers.each_ref().map(|answer| answer["timings"]["cache_n"].clone()), [139, 139, 0]);
    assert!(
        answers
            .iter()
            .all(|answer| answer["completion_probabilities"] == answers[2]["completion_probabilities"])
    );
}
