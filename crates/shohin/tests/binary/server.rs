//! The HTTP routes.

use serde_json::{Value, json};
use shohin_testkit::TinyModel;

use crate::support::{Sandbox, Server, with};

const CHAT: &str = "/v1/chat/completions";

fn start() -> Server {
    Sandbox::new().serve("-m model.gguf -c 200 --seed 3 --temp 2 --ignore-eos -n 20")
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

    let events = server.stream(CHAT, &with(&body, json!({"stream_options": {"include_usage": true}})));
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
    let streamed = server.stream("/completion", &body);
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
        (CHAT, r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#, "only text"),
        (
            CHAT,
            r#"{"messages": [{"role": "user", "content": "x"}], "tools": [{"type": "function", "function": {}}]}"#,
            "tools[0].function.name",
        ),
        (
            CHAT,
            r#"{"messages": [{"role": "user", "content": "x"}], "tool_choice": "required"}"#,
            "tool_choice",
        ),
        (CHAT, r#"{"messages": [{"role": "user", "content": "x"}], "n": 0}"#, "n: must be at least 1"),
        (CHAT, r#"{"messages": [{"role": "user", "content": "x"}], "max_tokens": -5}"#, "max_tokens"),
        (CHAT, r#"{"messages": [{"role": "user", "content": "x"}], "stop": ["a", 1]}"#, "stop[1]"),
        (CHAT, r#"{"messages": [{"role": "user", "content": "x"}], "stream": "yes"}"#, "stream"),
        (
            CHAT,
            r#"{"messages": [{"role": "user", "content": "x"}], "reasoning_effort": "huge"}"#,
            "reasoning_effort",
        ),
        (
            CHAT,
            r#"{"messages": [{"role": "user", "content": "x"}], "grammar": "root ::= ("}"#,
            "grammar: expected )",
        ),
        (
            CHAT,
            r#"{"messages": [{"role": "user", "content": "x"}], "response_format": {"type": "xml"}}"#,
            "response_format.type",
        ),
        (
            CHAT,
            r#"{"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]}"#,
            "messages[0].tool_calls[0].function.name",
        ),
        ("/v1/completions", r#"{"prompt": [[1], [2, 999]]}"#, "prompt[1][1]"),
        ("/v1/responses", r#"{"input": "x", "previous_response_id": "resp_1"}"#, "previous_response_id"),
        (
            "/v1/responses",
            r#"{"input": [{"role": "user", "content": [{"type": "input_image"}]}]}"#,
            "input[0].content[0].type",
        ),
        (
            "/v1/messages",
            r#"{"max_tokens": 1}"#,
            r#"{"type":"error","error":{"type":"invalid_request_error","message":"messages"#,
        ),
        (
            "/v1/messages/count_tokens",
            r#"{"messages": [{"role": "user", "content": [{"type": "text"}]}]}"#,
            "messages[0].content[0].text",
        ),
        ("/detokenize", r#"{"tokens": [1, 267]}"#, "tokens[1]"),
        ("/tokenize", r#"{"content": 1}"#, "content"),
        ("/completion", &format!(r#"{{"prompt": "x", "unknown": {}"#, "[".repeat(100_000)), "nesting"),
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
fn other_apis_fields_are_ignored_and_samplers_that_are_left_out_are_off() {
    let body = json!({"prompt": "x", "n_predict": 1, "text": "hi", "output_format": "text", "top_k": 1, "samplers": ["top_p"]});
    let settings = &start().post("/completion", &body)["generation_settings"];
    assert_eq!(json!([settings["top_k"], settings["temperature"]]), json!([0, 1.0]));
}

#[test]
fn a_window_that_memory_narrows_is_reported_as_the_context() {
    let server = Sandbox::new().serve("-m model.gguf -c 4096 --cache-ram 1");
    assert!(server.log.contains("holds 1024 tokens, which is less than -c"), "{}", server.log);
    assert_eq!(server.get("/props")["default_generation_settings"]["n_ctx"], 1024);
    let (status, text) = server.call("/completion", Some(&json!({"prompt": vec![1; 1025]}).to_string()));
    assert!(status == 400 && text.contains("exceed_context_size_error"), "{text}");
}

#[test]
fn a_port_in_use_is_named() {
    let server = start();
    let port = server.url.rsplit(':').next().unwrap();
    Sandbox::new().assert_refused(&format!("serve -m model.gguf --port {port}"), &[port, "--port"]);
}

#[test]
fn what_is_far_too_large_is_refused_with_its_limit() {
    let server = start();
    let (status, text) = server.call("/v1/messages", Some(&" ".repeat(33 << 20)));
    assert!(status == 413 && text.contains("32 MiB") && text.contains("request_too_large"), "{text}");
    let body = json!({"messages": [{"role": "user", "content": "x".repeat(2 << 20)}]}).to_string();
    assert!(server.call(CHAT, Some(&body)).1.contains("the request (at least "));
    assert!(server.call("/v1/messages", Some(&body)).1.contains(" tokens > 200 maximum"));
}

#[test]
fn choices_differ_are_each_repeatable_and_are_all_counted_even_with_one_slot() {
    let server = Sandbox::new().serve("-m model.gguf -np 1 --temp 2 --ignore-eos -n 9");
    let body = json!({"messages": [{"role": "user", "content": "hi"}], "seed": 5, "n": 3});
    let whole = server.post(CHAT, &body);
    let texts = [0, 1, 2].map(|index| whole["choices"][index]["message"]["content"].as_str().unwrap());
    assert!(texts[0] != texts[1] && texts[1] != texts[2] && whole["usage"]["completion_tokens"] == 27);
    let alone = server.post(CHAT, &with(&body, json!({"n": 1})));
    assert!(
        alone["choices"][0] == whole["choices"][0]
            && alone["usage"]["prompt_tokens"] == whole["usage"]["prompt_tokens"]
    );
    let mut streamed = [const { String::new() }; 3];
    for choice in server.stream(CHAT, &body).iter().filter_map(|chunk| chunk["choices"].get(0)) {
        streamed[choice["index"].as_u64().unwrap() as usize] +=
            choice["delta"]["content"].as_str().unwrap_or_default();
    }
    assert_eq!(streamed, texts);
}

#[test]
fn an_echoed_prompt_has_the_probabilities_that_its_tokens_had_when_generated() {
    let server = Sandbox::new().serve("-m model.gguf -ub 4 --temp 2 --seed 1 --ignore-eos");
    let native = server
        .post("/completion", &json!({"prompt": [65], "n_predict": 11, "n_probs": 1, "return_tokens": true}));
    let prompt = [&[json!(65)], &native["tokens"].as_array().unwrap()[..]].concat();
    let answer = server.post(
        "/v1/completions",
        &json!({"prompt": [prompt, [66]], "echo": true, "logprobs": 2, "max_tokens": 0}),
    );
    let generated =
        native["completion_probabilities"].as_array().unwrap().iter().map(|token| token["logprob"].clone());
    assert_eq!(
        answer["choices"][0]["logprobs"]["token_logprobs"],
        Value::from_iter([Value::Null].into_iter().chain(generated))
    );
    assert_eq!(
        json!([answer["choices"][1]["text"], answer["choices"][1]["logprobs"]["tokens"]]),
        json!(["B", ["B"]])
    );
}

#[test]
fn forced_tokens_are_drafted_and_change_nothing() {
    let (server, grammar) = (start(), r#"root ::= "The quick brown fox jumps over " [0-9]{3} " lazy dogs""#);
    let body = json!({"prompt": "x", "grammar": grammar, "n_predict": 99, "speculative.n_min": 4});
    let (drafted, plain) = (
        server.post("/completion", &body),
        server.post("/completion", &with(&body, json!({"speculative.n_max": 0}))),
    );
    assert!(
        drafted["content"] == plain["content"]
            && drafted["content"].as_str().unwrap().ends_with(" lazy dogs"),
        "{drafted}"
    );
    assert!(
        drafted["stop_type"] == "eos" && drafted["timings"]["draft_n_accepted"].as_u64() > Some(20),
        "{drafted}"
    );
}

#[test]
fn the_server_describes_itself() {
    let server = start();
    let pieces = server.post("/tokenize", &json!({"content": "hé<|im_end|>", "with_pieces": true}));
    assert_eq!(
        json!([0, 1, 3].map(|index| &pieces["tokens"][index]["piece"])),
        json!(["h", [195], "<|im_end|>"])
    );
    assert_eq!(
        server.post("/detokenize", &json!({"tokens": [260, 195, 169, 263]}))["content"],
        "hellé<|im_end|>"
    );
    let props = server.get("/props");
    let defaults = &props["default_generation_settings"];
    assert_eq!(
        json!([props["total_slots"], props["eos_token"], defaults["n_ctx"], defaults["params"]["top_p"]]),
        json!([8, "<|im_end|>", 200, 0.95])
    );

    server.post("/completion", &json!({"prompt": "abcde"}));
    assert_eq!(
        server.post("/completion", &json!({"prompt": "abcXY", "top_k": 7}))["timings"]["cache_diverged_at"],
        3
    );
    let slot = &server.get("/slots")[0];
    assert_eq!(
        json!([slot["is_processing"], slot["speculative"], slot["params"]["top_k"]]),
        json!([false, true, 7])
    );
    let metrics = server.call("/metrics", None).1;
    for line in [
        "llamacpp:prompt_tokens_total 7",
        "shohin:cached_prompt_tokens_total 3",
        "llamacpp:tokens_predicted_total 40",
        "llamacpp:requests_processing 0",
        "shohin:time_to_first_token_seconds_count 2",
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in {metrics}");
    }
}

#[test]
fn llama_server_s_other_flags_work_or_get_a_notice() {
    let mut sandbox = Sandbox::new();
    sandbox.variables.extend([("LLAMA_ARG_CTX_SIZE", "77".into()), ("LLAMA_ARG_NO_WEBUI", "1".into())]);
    let flags = "-m model.gguf -bs -tb 2 -b 512 -to 9 --metrics --no-slots --log-file log -rea off --reasoning-format none -fit off \
        -ctxcp 8 --context-shift --no-mmproj -dev none --slot-save-path s --mirostat 1 --no-jinja -ngl 99 \
        --chat-template '{{ enable_thinking }} {{ mood }}' --chat-template-kwargs '{\"mood\": 3}'";
    let server = sandbox.serve(flags);
    for flag in
        ["--ctx-checkpoints", "--context-shift", "--slot-save-path", "--mirostat", "--no-jinja", "-ngl"]
    {
        assert!(
            server.log.lines().any(|line| line.starts_with("warning") && line.contains(flag)),
            "{flag}: {}",
            server.log
        );
    }
    crate::support::wait_until(|| {
        std::fs::read_to_string(sandbox.path("log")).unwrap().contains("context 77")
    });
    assert_eq!(["/slots", "/"].map(|route| server.call(route, None).0), [501, 404]);
    let prompt = server.post("/apply-template", &json!({"messages": [{"role": "user", "content": ""}]}));
    assert_eq!(prompt["prompt"].as_str().unwrap().to_lowercase(), "false 3");
}
