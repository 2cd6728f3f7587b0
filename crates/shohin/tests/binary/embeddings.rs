//! Embeddings, through every route.

use base64::prelude::*;
use serde_json::{Value, json};
use shohin_testkit::{GgufFile, Random, TinyModel, tiny_bert};

use crate::support::*;

fn floats(vector: &Value) -> Vec<f32> {
    vector.as_array().unwrap().iter().map(|value| value.as_f64().unwrap() as f32).collect()
}

pub fn embed(server: &Client, input: impl Into<Value>) -> Vec<Vec<f32>> {
    let answer = server.post("/v1/embeddings", &json!({"input": input.into()}));
    answer["data"].as_array().unwrap().iter().map(|entry| floats(&entry["embedding"])).collect()
}

fn qwen3_embedding() -> GgufFile {
    let mut file = TinyModel::narrow().gguf();
    file.metadata.insert("qwen3.pooling_type", 3);
    file
}

#[test]
fn a_text_gets_the_same_bits_in_any_batch_on_any_tier() {
    let random = &mut Random::new(1);
    let mut text = |words: usize| {
        (0..words).map(|_| ["a", "tree", "ab", "small,"][random.below(4)]).collect::<Vec<_>>().join(" ")
    };
    let texts = Vec::from_iter((0..45).map(|index| text(1 + index * 7 % 90)));
    for model in [tiny_bert(), qwen3_embedding()] {
        let sandbox = Sandbox::with_model(&model);
        let alone = sandbox.serve("-m model.gguf --isa portable -t 1 -ub 16");
        let expected = Vec::from_iter(texts.iter().map(|text| embed(&alone, text.as_str()).remove(0)));
        assert_eq!(embed(&sandbox.serve("-m model.gguf -t 2"), texts.clone()), expected);
        assert!(
            expected[0] != expected[1]
                && (expected[0].iter().map(|value| value * value).sum::<f32>() - 1.0).abs() < 1e-5
        );
    }
}

#[test]
fn every_route_gives_the_same_vector() {
    let sandbox = Sandbox::with_model(&tiny_bert());
    let server = sandbox.serve("-m model.gguf");
    let expected = embed(&server, "A small TREE").remove(0);
    let ids =
        server.post("/tokenize", &json!({"content": "A small TREE", "add_special": true}))["tokens"].clone();
    assert_eq!(ids, json!([2, 8, 5, 4, 3]));
    assert_eq!(embed(&server, ids), std::slice::from_ref(&expected));

    let encoded =
        server.post("/v1/embeddings", &json!({"input": "a small tree", "encoding_format": "base64"}));
    let bytes = BASE64_STANDARD.decode(encoded["data"][0]["embedding"].as_str().unwrap()).unwrap();
    assert_eq!(Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)), expected);
    assert_eq!(encoded["usage"], json!({"prompt_tokens": 5, "total_tokens": 5}));
    assert_eq!(
        floats(&server.post("/embedding", &json!({"content": "a small tree"}))[0]["embedding"][0]),
        expected
    );
    assert_eq!(
        floats(&server.post("/api/embed", &json!({"input": ["a small tree"]}))["embeddings"][0]),
        expected
    );

    let assert_parallel = |vector: Vec<f32>, is_unit: bool| {
        let length = |vector: &[f32]| vector.iter().map(|value| value * value).sum::<f32>().sqrt();
        let cosine = vector.iter().zip(&expected).map(|(a, b)| a * b).sum::<f32>()
            / length(&vector)
            / length(&expected[..vector.len()]);
        assert!(cosine > 0.99999 && ((length(&vector) - 1.0).abs() < 1e-5) == is_unit);
    };
    assert_parallel(
        floats(&server.post("/api/embeddings", &json!({"prompt": "a small tree"}))["embedding"]),
        false,
    );
    let short = floats(
        &server.post("/v1/embeddings", &json!({"input": "a small tree", "dimensions": 10}))["data"][0]["embedding"],
    );
    assert_eq!(short.len(), 10);
    assert_parallel(short, true);
    assert_eq!(server.post("/api/show", &json!({"model": "any"}))["capabilities"], json!(["embedding"]));
}

#[test]
fn a_long_text_is_cut_only_on_request_and_mistakes_are_named() {
    let sandbox = Sandbox::with_model(&tiny_bert());
    let server = sandbox.serve("-m model.gguf");
    let long = "tree ".repeat(400);
    for (route, body, words) in [
        (
            "/v1/embeddings",
            json!({"input": ["a", long]}),
            "input[1]: the text has 402 tokens, and the model takes 300",
        ),
        ("/api/embed", json!({"input": long}), "the text has 402 tokens"),
        ("/v1/embeddings", json!({"input": "a", "dimensions": 97}), "only 96"),
        ("/v1/embeddings", json!({"input": []}), "at least one"),
        ("/v1/embeddings", json!({"input": [[]]}), "empty"),
        ("/v1/embeddings", json!({"input": [1, 999]}), "not in the vocabulary"),
        ("/v1/embeddings", json!({}), "required"),
        ("/completion", json!({"prompt": "a"}), "only makes embeddings"),
    ] {
        let (status, text) = server.call(route, Some(&body.to_string()));
        assert!(status == 400 && text.contains(words), "{route}: {status} {text}");
    }
    let cut = server.post("/api/embed", &json!({"input": long, "truncate": true}));
    assert_eq!([floats(&cut["embeddings"][0])], embed(&server, "tree ".repeat(298))[..]);
    for command in ["run -m model.gguf -p a", "bench -m model.gguf"] {
        sandbox.assert_refused(command, &["only makes embeddings"]);
    }
}

#[test]
fn the_pooling_is_the_files_or_the_flags() {
    let sandbox = Sandbox::with_model(&qwen3_embedding());
    let states = sandbox.serve("-m model.gguf --pooling none").post("/embedding", &json!({"content": "abc"}))
        [0]["embedding"]
        .take();
    let states = Vec::from_iter(states.as_array().unwrap().iter().map(floats));
    assert_eq!(states.len(), 4, "the text is closed by <|endoftext|>");
    let mean =
        Vec::from_iter((0..states[0].len()).map(|i| states.iter().map(|state| state[i]).sum::<f32>() / 4.0));
    for (flag, expected) in [("", &states[3]), ("--pooling cls", &states[0]), ("--pooling mean", &mean)] {
        let answer = sandbox
            .serve(&format!("-m model.gguf {flag}"))
            .post("/embedding", &json!({"content": "abc", "embd_normalize": -1}));
        assert_eq!(&floats(&answer[0]["embedding"][0]), expected, "{flag}");
    }

    let chat_model = Sandbox::new();
    let (status, text) = chat_model.serve("-m model.gguf").call("/v1/embeddings", Some(r#"{"input": "a"}"#));
    assert!(status == 501 && text.contains("--embeddings"), "{text}");
    assert_eq!(embed(&chat_model.serve("-m model.gguf --embeddings"), "a")[0].len(), 256);
}
