//! What a client and the log are told about the reading of a prompt.

use serde_json::json;

use crate::support::{Sandbox, with};

#[test]
fn progress_reaches_the_total_before_the_first_token() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("-m model.gguf -c 1024 -ub 256");
    let common = json!({"stream": true, "return_progress": true, "max_tokens": 1, "ignore_eos": true});
    let text = "x".repeat(300);
    for (route, prompt) in [
        ("/completion", json!({"prompt": text})),
        ("/v1/chat/completions", json!({"messages": [{"role": "user", "content": text}]})),
    ] {
        // The second time, nearly all of it comes from the cache.
        for _ in 0..2 {
            // Progress is never sent after a token.
            let chunks = server.stream(route, &with(&common, prompt.clone()));
            let last = chunks.iter().rev().find_map(|chunk| chunk.get("prompt_progress")).unwrap();
            assert!(last["total"].as_u64() >= Some(300), "{last}");
            assert_eq!(last["processed"], last["total"], "{route}");
        }
    }
}

#[test]
fn cache_miss_is_explained_in_timings_and_the_log() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("-m model.gguf -c 1024");
    let miss = |body| {
        let answer = server.post("/completion", &with(&json!({"n_predict": 1}), body));
        json!([answer["timings"]["cache_miss_reason"], answer["timings"]["cache_miss_n"]])
    };
    let prompt = [vec![1; 10], vec![2; 320]].concat();
    let changed = [vec![1; 10], vec![3], vec![2; 320]].concat();
    assert_eq!(miss(json!({"prompt": prompt})), json!(["new_prompt", 330]));
    assert_eq!(miss(json!({"prompt": changed})), json!(["diverged", 320]));
    assert_eq!(miss(json!({"prompt": prompt, "cache_prompt": false})), json!(["opted_out", 330]));
    assert_eq!(miss(json!({"prompt": prompt})), json!([null, 0]));
    let log = server.stop();
    let lines: Vec<_> = log.iter().filter(|line| line.contains("cache miss of")).collect();
    assert_eq!(lines.len(), 3, "{log:?}");
    assert!(lines[1].contains("at token 10") && lines[2].contains("cache_prompt"), "{lines:?}");
}
