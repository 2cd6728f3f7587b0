//! Speculation, the prefix cache and batching, over HTTP.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use shohin_testkit::{GgufFile, Random, TinyModel};

use crate::mock_hub::MockHub;
use crate::support::{Sandbox, Server, with};

fn tiny() -> TinyModel {
    TinyModel { layers: 24, ..TinyModel::narrow() }
}

/// Whether drafts pay depends on the machine and its load. With this they are made in any case.
const ALWAYS: &str = "--spec-draft-n-min 1";

/// With `drafter.gguf`, which is often right, and `wrong.gguf`.
fn sandbox() -> Sandbox {
    let (target, drafter) = tiny().gguf_and_drafter();
    let sandbox = Sandbox::with_model(&target);
    sandbox.write("drafter.gguf", drafter.to_bytes());
    sandbox.write("wrong.gguf", TinyModel { layers: 1, seed: 7, ..tiny() }.gguf().to_bytes());
    sandbox
}

/// Prompts that part from one another around the edges of pages, under several samplings.
fn requests() -> Vec<Value> {
    let mut random = Random::new(0);
    let shared = random.tokens(300, 256);
    let samplings = [
        json!({"temperature": 0, "speculative.n_min": 3}),
        json!({"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}),
        json!({"temperature": 0.1, "logit_bias": [[1, 8], [2, 8], [3, 8]], "speculative.n_max": 2}),
    ];
    let request = |(index, len): (usize, usize)| {
        let prompt = [&shared[..len], &random.tokens(index, 256)].concat();
        let body =
            json!({"prompt": prompt, "seed": index, "n_predict": 60, "ignore_eos": true, "n_probs": 20});
        with(&body, samplings[index % 3].clone())
    };
    [300, 100, 127, 128, 129, 250, 256, 1].into_iter().enumerate().map(request).collect()
}

pub fn total(answers: &[Value], timing: &str) -> u64 {
    answers.iter().map(|answer| answer["timings"][timing].as_u64().unwrap()).sum()
}

pub fn in_turn(server: &Server) -> Vec<Value> {
    requests().iter().map(|body| server.post("/completion", body)).collect()
}

pub fn at_once(server: &Server) -> Vec<Value> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = requests()
            .into_iter()
            .map(|body| scope.spawn(move || server.post("/completion", &body)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn every_mix_gives_the_probabilities_of_a_cold_lone_plain_run() {
    let sandbox = sandbox();
    let plain = in_turn(&sandbox.serve("-m model.gguf --spec-type none --no-cache-prompt -np 1"));
    assert_eq!(["predicted_n", "draft_n", "cache_n"].map(|timing| total(&plain, timing)), [480, 0, 0]);

    for flags in ["", "-md drafter.gguf", "-md wrong.gguf -ub 50", "-md drafter.gguf --cache-ram 3 -np 3"] {
        let server = sandbox.serve(&format!("-m model.gguf {flags}"));
        let answers = [at_once(&server), in_turn(&server), at_once(&server)].concat();
        for (index, (answer, plain)) in answers.iter().zip(plain.iter().cycle()).enumerate() {
            assert!(
                answer["completion_probabilities"] == plain["completion_probabilities"],
                "{flags}: request {index}"
            );
        }
        let [cached, drafted, accepted] =
            ["cache_n", "draft_n", "draft_n_accepted"].map(|timing| total(&answers, timing));
        assert!(
            cached > 1000 && accepted > 0 && drafted > accepted,
            "{flags}: {cached} {drafted} {accepted}"
        );
    }
}

#[test]
fn a_request_can_turn_the_speed_ups_off_and_a_chat_reports_its_hit() {
    let server =
        sandbox().serve(&format!("-m model.gguf -md drafter.gguf {ALWAYS} -v --temp 0 -n 40 --ignore-eos"));
    let chat = |question: &str, more: Value| {
        let body = json!({"messages": [{"role": "user", "content": question}]});
        server.post("/v1/chat/completions", &with(&body, more))
    };
    let first = chat("0123 a", json!({}));
    assert!(first["timings"]["draft_n_accepted"].as_u64() > Some(0), "{first}");
    for off in [json!({"speculative.n_max": 0}), json!({"speculative": {"n_max": 0}})] {
        let answer = chat("0123 a", with(&off, json!({"cache_prompt": false})));
        assert_eq!(json!([answer["timings"]["draft_n"], answer["timings"]["cache_n"]]), json!([0, 0]));
        assert_eq!(answer["choices"], first["choices"]);
    }
    assert_eq!(chat("0123 b", json!({}))["usage"]["prompt_tokens_details"]["cached_tokens"], 11);
    let log = server.stop();
    assert!(
        log.iter().any(|line| line.contains(r#"at token 11: it has "b"#) && line.contains(r#"that has "a"#)),
        "{log:?}"
    );
}

#[test]
fn a_drafter_that_is_never_right_gets_one_warning() {
    let warnings = |drafter: &str| {
        let server = sandbox().serve(&format!("-m model.gguf -md {drafter} {ALWAYS}"));
        for _ in 0..3 {
            server.post("/completion", &requests()[0]);
        }
        server.stop().iter().filter(|line| line.starts_with("warning: the drafter's acceptance")).count()
    };
    assert_eq!(["wrong.gguf", "drafter.gguf"].map(warnings), [1, 0]);
}

#[test]
fn a_full_queue_and_a_request_that_can_never_fit_are_refused() {
    let server =
        Sandbox::new().serve("-m model.gguf -np 1 --max-queue 0 -c 10000000 --cache-ram 500 --ignore-eos");
    let (status, text) = server.call("/completion", Some(r#"{"prompt": "x", "n_predict": 1024000}"#));
    assert!(
        status == 400 && text.contains("need 1000.0 MiB") && text.contains("limit is 500.0 MiB"),
        "{text}"
    );

    // Left alone, this answer would take hours.
    let agent: ureq::Agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let post = |body: &str| agent.post(format!("{}/completion", server.url)).send(body).unwrap();
    let mut stream = BufReader::new(post(r#"{"prompt": "x", "stream": true}"#).into_body().into_reader());
    stream.read_line(&mut String::new()).unwrap();
    let refusal = post(r#"{"prompt": "y"}"#);
    assert!(refusal.status() == 503 && refusal.headers().contains_key("retry-after"));
}

/// Adds rows of padding to the embedding and the head.
fn padded(mut file: GgufFile, rows: usize) -> GgufFile {
    for name in ["token_embd.weight", "output.weight"] {
        let tensor = file.tensor(name);
        let row = tensor.data[..tensor.data.len() / tensor.dims[1]].to_vec();
        tensor.dims[1] += rows;
        tensor.data.extend(row.repeat(rows));
    }
    file
}

#[test]
fn padding_may_differ_either_way_and_a_token_may_not() {
    let (sandbox, (target, mut drafter)) = (sandbox(), tiny().gguf_and_drafter());
    sandbox.write("large-target.gguf", padded(target, 300).to_bytes());
    sandbox.write("large-drafter.gguf", padded(drafter.clone(), 300).to_bytes());
    for (model, drafter, bias) in [("model", "large-drafter", 0), ("large-target", "drafter", 500)] {
        let run =
            format!("run -m {model}.gguf -p hi -n 60 --seed 1 --ignore-eos -l {bias}+3 --presence-penalty 1");
        let drafted = sandbox.succeed(&format!("{run} -md {drafter}.gguf {ALWAYS}"));
        assert!(drafted.stderr.contains("drafts accepted"), "{}", drafted.stderr);
        assert_eq!(drafted.stdout, sandbox.succeed(&format!("{run} --spec-type none")).stdout);
    }

    let mut tokens: Vec<&str> = drafter.metadata.require("tokenizer.ggml.tokens").unwrap();
    tokens[264] = "<plan>";
    let tokens = shohin_formats::Value::from(tokens);
    drafter.metadata.insert("tokenizer.ggml.tokens", tokens);
    sandbox.write("other.gguf", drafter.to_bytes());
    let run = "run -m model.gguf -p hi -md other.gguf";
    sandbox.assert_refused(
        run,
        &["other.gguf", "token 264", r#""<plan>" in the drafter"#, r#""<think>" in the model"#],
    );

    let mut types: Vec<usize> = drafter.metadata.require("tokenizer.ggml.token_type").unwrap();
    types[264] = 5;
    drafter.metadata.insert("tokenizer.ggml.token_type", types);
    sandbox.write("other.gguf", drafter.to_bytes());
    assert!(sandbox.succeed(&format!("{run} -n 1")).stderr.contains("1 tokens are in only one"));
}

#[test]
fn only_with_a_history_does_the_lookup_know_an_earlier_answer() {
    let request = json!({"prompt": "hi", "n_predict": 40, "seed": 1, "temperature": 5, "ignore_eos": true});
    let [without, with_history] = [0, 1000].map(|tokens| {
        let sandbox = sandbox();
        let server = sandbox.serve(&format!("-m model.gguf {ALWAYS} --spec-lookup-history {tokens}"));
        let answers = [(); 2].map(|()| server.post("/completion", &request));
        assert_eq!(answers[0]["content"], answers[1]["content"]);
        answers[1]["timings"]["draft_n_accepted"].as_u64().unwrap_or(0)
    });
    assert!(without < 8 && with_history > 15, "{without} {with_history}");
}

#[test]
fn the_published_command_line_works_with_a_drafter_from_the_hub() {
    let mut sandbox = sandbox();
    let drafter = std::fs::read(sandbox.path("drafter.gguf")).unwrap();
    let hub = MockHub::start("some/drafter", vec![("flash-Q4_0.gguf".into(), drafter)]);
    sandbox.use_hub(hub.url());
    let flags = "-ngl 99 -ngld 99 -fa on -np 1 -c 4096 --spec-type draft-simple --spec-draft-n-max 3";
    let server = sandbox.serve(&format!("-m model.gguf -hfd some/drafter {flags}"));
    assert!(server.log.contains("speculation: drafter and lookup; prefix cache: on"), "{}", server.log);
    assert!(total(&[server.post("/completion", &requests()[0])], "draft_n_accepted") > 0);

    let run = "run -m model.gguf -p hi -n 1";
    assert!(sandbox.succeed(&format!("{run} --spec-type ngram-mod")).stderr.contains("speculation: lookup"));
    sandbox.assert_refused(&format!("{run} --spec-type draft-simple"), &["needs a drafter", "-md"]);
    assert!(
        sandbox
            .succeed(&format!("{run} --spec-type draft-eagle3"))
            .stderr
            .contains("draft-eagle3 has no effect")
    );
    sandbox.assert_refused(&format!("{run} --spec-draft-p-min 2"), &["p_min is 2"]);
}
