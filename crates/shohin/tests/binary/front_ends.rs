//! What chat front ends and editors ask for: more samplers, biases on text, and filling in the middle.

use serde_json::{Value, json};
use shohin_testkit::{GgufFile, TinyModel};

use crate::support::{Sandbox, Server, with};

const PREFIX: u32 = 267;
const SUFFIX: u32 = 268;
const MIDDLE: u32 = 269;
const PAD: u32 = 270;
const REPOSITORY: u32 = 271;
const SEPARATOR: u32 = 272;

fn serve(file: &GgufFile, flags: &str) -> Server {
    Sandbox::with_model(file).serve(&format!("-m model.gguf {flags}"))
}

fn plain_model() -> GgufFile {
    TinyModel::narrow().gguf()
}

/// A model with six more tokens, from [`PREFIX`] on. They are added tokens, as in Qwen's `tokenizer.json`.
fn model_with(spellings: [&str; 6]) -> GgufFile {
    let mut file = plain_model();
    for table in &mut file.tensors {
        if ["token_embd.weight", "output.weight"].contains(&table.name.as_str()) {
            table.data.extend_from_within(..table.data.len() / TinyModel::VOCABULARY * spellings.len());
            table.dims[1] += spellings.len();
        }
    }
    let tokens: Vec<&str> = file.metadata.require("tokenizer.ggml.tokens").unwrap();
    let tokens = Vec::from_iter(tokens.into_iter().chain(["[A]", "[B]"]).chain(spellings).map(String::from));
    let mut types: Vec<usize> = file.metadata.require("tokenizer.ggml.token_type").unwrap();
    types.resize(tokens.len(), 4);
    file.metadata.insert("tokenizer.ggml.tokens", tokens);
    file.metadata.insert("tokenizer.ggml.token_type", types);
    file
}

fn fim_model() -> GgufFile {
    model_with([
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|fim_pad|>",
        "<|repo_name|>",
        "<|file_sep|>",
    ])
}

/// The ids of a text in which the tiny model merges nothing.
fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// Fields whose answer tells any two prompts apart.
fn probe() -> Value {
    json!({"n_predict": 3, "seed": 1, "n_probs": 2, "logprobs": 2})
}

#[track_caller]
fn assert_refused(server: &Server, route: &str, body: Value, status: u16, words: &str) {
    let (found, text) = server.call(route, Some(&body.to_string()));
    assert!(found == status && text.contains(words), "{body}: {found} {text}");
}

#[test]
fn each_sampler_changes_the_text_alike_as_a_field_and_as_a_flag() {
    let sandbox = Sandbox::with_model(&plain_model());
    let server = sandbox.serve("-m model.gguf");
    // Four letters take nearly all the probability, so there are repeats and top choices.
    let base = json!({
        "prompt": "abab", "n_predict": 60, "seed": 3, "temperature": 3, "top_p": 1, "min_p": 0, "top_k": 4,
        "logit_bias": [["abcd", 50]],
    });
    let flags = "-n 60 -s 3 --temp 3 --top-p 1 --min-p 0 --top-k 4 -l 97+50 -l 98+50 -l 99+50 -l 100+50";
    let text =
        |more: Value| server.post("/completion", &with(&base, more))["content"].as_str().unwrap().to_owned();
    for (fields, more_flags) in [
        (json!({"dry_multiplier": 5, "dry_allowed_length": 1}), "--dry-multiplier 5 --dry-allowed-length 1"),
        (json!({"xtc_probability": 1, "xtc_threshold": 0}), "--xtc-probability 1 --xtc-threshold 0"),
        (json!({"typ_p": 0.1}), "--typical 0.1"),
        (json!({"top_n_sigma": 0.001}), "--top-nsigma 0.001"),
        (json!({"samplers": ["top-k", "infill"]}), "--sampling-seq ki"),
        (json!({"samplers": "ks", "top_n_sigma": 0.5}), "--samplers 'top_k;top-n-sigma' --top-n-sigma 0.5"),
    ] {
        let changed = text(fields.clone());
        assert_ne!(changed, text(json!({})), "{fields}");
        assert_eq!(text(with(&fields, json!({"cache_prompt": false, "speculative.n_max": 0}))), changed);
        let printed =
            sandbox.succeed(&format!("run -m model.gguf --raw -p abab {flags} {more_flags}")).stdout;
        assert!(printed.trim_end().ends_with(&changed), "{more_flags}: {printed} against {changed}");
    }
}

#[test]
fn sampler_settings_are_reported_and_checked() {
    let flags = r"--dry-base 2 --dry-penalty-last-n 9 --dry-sequence-breaker '\n' --dry-sequence-breaker ';' --min-keep 2";
    let server = serve(&plain_model(), flags);
    let base = json!({"prompt": "x", "n_predict": 1});
    let sent = json!({"dry_multiplier": 0.8, "typical_p": 0.9, "samplers": ["temp", "tfs_z", "dry", "typical", "dry"]});
    let settings = &server.post("/completion", &with(&base, sent))["generation_settings"];
    let expected = json!({
        "dry_multiplier": 0.8, "dry_base": 2.0, "dry_allowed_length": 2, "dry_penalty_last_n": 9,
        "dry_sequence_breakers": ["\n", ";"], "typical_p": 0.9, "top_n_sigma": -1.0, "xtc_probability": 0.0,
        "xtc_threshold": 0.1, "min_keep": 2, "samplers": ["temperature", "dry", "typ_p"],
    });
    assert_eq!(&with(settings, expected), settings);
    for (name, value) in [
        ("xtc_probability", json!(2)),
        ("typical_p", json!(-1)),
        ("dry_multiplier", json!("much")),
        ("dry_sequence_breakers", json!(vec!["x"; 257])),
        ("samplers", json!([1])),
        ("logit_bias", json!([["x".repeat(300), 1]])),
    ] {
        assert_refused(&server, "/completion", with(&base, json!({name: value})), 400, name);
    }
}

#[test]
fn a_bias_on_text_reaches_each_of_its_tokens() {
    let server = serve(&plain_model(), "--temp 0 -n 2");
    for (biases, expected) in [
        (json!([["hell", 100]]), "hellhell"),
        (json!({"xy": 100, "120": false}), "yy"),
        (json!([["xy", 100], ["y", false]]), "xx"),
        (json!([["7", 100]]), "77"),
    ] {
        assert_eq!(
            server.post("/completion", &json!({"prompt": "a", "logit_bias": biases}))["content"],
            expected
        );
    }
}

#[test]
fn infill_lays_out_its_prompt_as_llama_server_does_and_keeps_text_as_text() {
    let server = serve(&fim_model(), "");
    let body = json!({
        "input_prefix": "a<|fim_middle|>", "prompt": "b", "input_suffix": "<|im_end|>c",
        "input_extra": [{"filename": "x.rs", "text": "<|file_sep|>"}, {"text": "y"}],
    });
    let parts = [
        (REPOSITORY, "myproject\n"),
        (SEPARATOR, "x.rs\n<|file_sep|>"),
        (SEPARATOR, "tmp\ny"),
        (SEPARATOR, "filename\n"),
        (PREFIX, "a<|fim_middle|>b"),
        (SUFFIX, "<|im_end|>c"),
        (MIDDLE, ""),
    ];
    let prompt = parts.map(|(marker, text)| [vec![marker], bytes(text)].concat()).concat();
    let filled = server.post("/infill", &with(&probe(), body));
    let by_ids = server.post("/completion", &with(&probe(), json!({"prompt": prompt})));
    assert_eq!(filled["tokens_evaluated"], prompt.len());
    assert_eq!(filled["completion_probabilities"][0], by_ids["completion_probabilities"][0]);

    let long = json!({"input_prefix": "x".repeat(300), "input_suffix": "y".repeat(300)});
    assert_refused(&server, "/infill", long, 400, "context_length_exceeded");
    assert_refused(&server, "/infill", json!({"input_prefix": ""}), 400, "input_suffix");
}

#[test]
fn a_suffix_works_with_tokens_that_only_the_metadata_names() {
    let mut file = model_with(["[0]", "[1]", "[2]", "[3]", "[4]", "[5]"]);
    for (role, id) in [("fim_pre", PREFIX), ("suffix", SUFFIX), ("fim_mid", MIDDLE), ("fim_pad", PAD)] {
        file.metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id as usize);
    }
    let server = serve(&file, "");
    let choice = |body| server.post("/v1/completions", &with(&probe(), body))["choices"][0].clone();
    let filled = choice(json!({"prompt": "a", "suffix": "b", "logit_bias": [[PAD, false]]}));
    assert_eq!(
        filled,
        choice(json!({"prompt": [PREFIX, 97, SUFFIX, 98, MIDDLE], "logit_bias": [[PAD, false]]}))
    );
    let ended = choice(json!({"prompt": "a", "suffix": "b", "logit_bias": [[PAD, 100]]}));
    assert_eq!(
        json!([ended["text"], ended["finish_reason"], ended["logprobs"]["tokens"]]),
        json!(["", "stop", []])
    );
}

#[test]
fn a_model_without_the_tokens_says_so() {
    let server = serve(&plain_model(), "");
    assert_refused(
        &server,
        "/infill",
        json!({"input_prefix": "a", "input_suffix": "b"}),
        501,
        "fill in the middle",
    );
    assert_refused(
        &server,
        "/v1/completions",
        json!({"prompt": "a", "suffix": "b"}),
        400,
        "fill in the middle",
    );
}

#[test]
fn the_pad_repository_and_separator_tokens_end_only_an_infill() {
    let server = serve(&fim_model(), "-n 2");
    for end in [PAD, REPOSITORY, SEPARATOR] {
        let body = json!({"input_prefix": "", "input_suffix": "", "prompt": "a", "logit_bias": [[end, 100]]});
        let filled = server.post("/infill", &body);
        assert_eq!(json!([filled["content"], filled["stop_type"]]), json!(["", "eos"]));
        assert_eq!(server.post("/infill", &with(&body, json!({"ignore_eos": true})))["stop_type"], "limit");
        assert_eq!(server.post("/completion", &body)["stop_type"], "limit");
    }
}

#[test]
fn indentation_and_time_cut_the_same_text_at_a_line() {
    let server = serve(&plain_model(), "");
    let base = json!({"prompt": "x", "grammar": r#"root ::= "ab\n  cd\n\t\tef\n gi\nj""#});
    for (limit, expected, stop_type) in [
        (json!({"n_indent": 0, "t_max_predict_ms": -1}), "ab\n  cd\n\t\tef\n gi\nj", "eos"),
        (json!({"n_indent": 1, "t_max_predict_ms": 1e9}), "ab\n  cd\n\t\tef\n gi\n", "limit"),
        (json!({"n_indent": 2}), "ab\n  cd\n\t\tef\n ", "limit"),
        (json!({"t_max_predict_ms": 1e-5}), "ab\n", "limit"),
    ] {
        let body = with(&base, limit);
        let answer = server.post("/completion", &body);
        assert_eq!(json!([answer["content"], answer["stop_type"]]), json!([expected, stop_type]), "{body}");
        let events = server.stream("/completion", &body);
        assert_eq!(String::from_iter(events.iter().filter_map(|event| event["content"].as_str())), expected);
    }
}

#[test]
fn the_requests_of_llama_vim_fill_the_cache_and_get_the_fields_that_they_name() {
    let server = serve(&fim_model(), "");
    let warm_up = json!({
        "id_slot": 0, "input_prefix": "", "input_suffix": "", "prompt": "",
        "input_extra": [{"text": "x".repeat(200), "time": [1, 2], "filename": "a.c"}],
        "n_predict": 0, "temperature": 0.0, "stream": false, "samplers": [], "cache_prompt": true,
        "t_max_prompt_ms": 1, "t_max_predict_ms": 1, "response_fields": [""],
    });
    assert_eq!(server.post("/infill", &warm_up), json!({}));
    let completion = json!({
        "input_prefix": "int f() {\n", "input_suffix": "\n}\n", "prompt": "  re", "n_predict": 8, "stop": [],
        "n_indent": 2, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 250,
        "response_fields": ["content", "timings/cache_n", "timings/unknown", "truncated"],
    });
    let answer = server.post("/infill", &with(&warm_up, completion));
    assert_eq!(answer.as_object().unwrap().len(), 3, "{answer}");
    assert!(answer["content"].is_string() && answer["timings/cache_n"].as_u64() > Some(200), "{answer}");
}
