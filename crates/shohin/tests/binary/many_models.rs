//! One server with several models: choosing, loading and unloading them.

use std::io::BufReader;

use serde_json::{Value, json};
use shohin_testkit::{Family, Random, TinyModel};

use crate::support::{Client, Sandbox, read_until, wait_until, with};

const NAMES: [&str; 3] = ["a", "b", "c"];

fn tiny(name: &str) -> TinyModel {
    let model = TinyModel { seed: name.as_bytes()[0].into(), ..TinyModel::narrow() };
    if name == "b" { model.hybrid() } else { model }
}

/// `models` has a dense model, a hybrid and another dense one.
fn with_folder() -> Sandbox {
    let sandbox = Sandbox::new();
    for name in NAMES {
        sandbox.write(format!("models/{name}.gguf"), tiny(name).gguf().to_bytes());
    }
    sandbox
}

fn question(model: &str, length: usize) -> Value {
    let prompt = Random::new(1).tokens(length, 256);
    json!({"model": model, "prompt": prompt, "n_predict": 12, "n_probs": 3, "seed": 1, "ignore_eos": true})
}

fn ask(server: &Client, model: &str) -> Value {
    server.post("/completion", &question(model, 200))
}

/// A chat that has gone on from `ask`'s, which even a hybrid can take from the cache.
fn follow_up(server: &Client, model: &str, first: &Value) -> Value {
    let mut body = question(model, 200);
    let reply = first["completion_probabilities"].as_array().unwrap().iter().map(|token| token["id"].clone());
    body["prompt"].as_array_mut().unwrap().extend(reply.chain([json!(9)]));
    server.post("/completion", &body)
}

fn refusal(server: &Client, route: &str, body: &Value) -> (u16, String) {
    server.call(route, Some(&body.to_string()))
}

#[test]
fn a_request_loads_its_model_and_the_cache_outlives_the_weights() {
    let sandbox = with_folder();
    let server = sandbox.serve("--models-dir models --models-max 2");
    assert_eq!(server.models(), ["a unloaded", "b unloaded", "c unloaded"]);
    let first = NAMES.map(|name| ask(&server, name));
    assert_eq!(server.models(), ["a unloaded", "b loaded", "c loaded"]);
    for (name, first) in NAMES.iter().zip(first) {
        let again = follow_up(&server, name, &first);
        let alone = follow_up(&sandbox.serve(&format!("-m models/{name}.gguf")), "anything", &first);
        assert_eq!(again["completion_probabilities"], alone["completion_probabilities"]);
        assert!(again["model"] == *name && again["timings"]["cache_n"].as_u64() >= Some(200), "{again}");
    }
}

#[test]
fn a_file_that_is_replaced_gets_none_of_the_old_cache() {
    let sandbox = with_folder();
    let server = sandbox.serve("--models-dir models --models-max 1");
    let [_, other] = ["a", "c"].map(|name| ask(&server, name));
    let time = sandbox.path("models/a.gguf").metadata().unwrap().modified().unwrap();
    sandbox.write("models/a.gguf", tiny("c").gguf().to_bytes());
    std::fs::File::options()
        .write(true)
        .open(sandbox.path("models/a.gguf"))
        .unwrap()
        .set_modified(time)
        .unwrap();
    assert_eq!(ask(&server, "a")["completion_probabilities"], other["completion_probabilities"]);
}

#[test]
fn the_caches_of_all_models_share_one_limit() {
    // Each model's KV takes 64 KiB for 128 tokens, so the limit holds four such prompts.
    let server = with_folder();
    let server = server.serve("--models-dir models --models-max 1 --cache-ram 1");
    ask(&server, "a");
    for seed in 0..6 {
        server.post(
            "/completion",
            &with(&question("c", 1), json!({"prompt": Random::new(seed).tokens(490, 256)})),
        );
    }
    assert_eq!(ask(&server, "a")["timings"]["cache_n"], 0);
}

#[test]
fn an_unknown_name_lists_the_choices_and_opens_no_path() {
    let sandbox = with_folder();
    let server = sandbox.serve("--models-dir models");
    let outside = sandbox.path("model.gguf").display().to_string();
    for name in ["d", "", "../model", "model.gguf", &outside, "bonsai-2:9b"] {
        let (status, text) = refusal(&server, "/completion", &question(name, 1));
        assert!(status == 400 && text.contains("a, b, c"), "{name}: {text}");
    }
    let (status, text) = refusal(&server, "/api/generate", &json!({"model": "d", "prompt": "x"}));
    assert!(status == 404 && text.starts_with(r#"{"error":"there is no model"#), "{text}");
    for name in ["A", "a.gguf", "a:latest"] {
        assert_eq!(ask(&server, name)["model"], "a");
    }
    sandbox.write("models/late/file.gguf", tiny("a").gguf().to_bytes());
    assert_eq!(
        [ask(&server, "late"), ask(&server, "file")].map(|answer| answer["model"].clone()),
        ["late", "late"]
    );
}

#[test]
fn a_folder_that_is_not_there_is_refused() {
    for command in ["list", "serve --port 0"] {
        for path in ["modles", "model.gguf"] {
            with_folder().assert_refused(&format!("{command} --models-dir {path}"), &["no folder", path]);
        }
    }
}

#[test]
fn a_damaged_model_or_drafter_fails_only_what_needs_it() {
    let sandbox = with_folder();
    sandbox.write("models/cut.gguf", &tiny("a").gguf().to_bytes()[..9000]);
    let mut poisoned = tiny("a").gguf();
    poisoned.tensor("blk.1.ffn_up.weight").data[..2].fill(0xff);
    sandbox.write("models/nan.gguf", poisoned.to_bytes());
    let mut drafter = tiny("c").dflash(Family::Dflash);
    sandbox.write("models/c-dflash.gguf", drafter.to_bytes());
    drafter.tensor("fc.weight").data[..2].fill(0xff);
    sandbox.write("models/a-dflash.gguf", drafter.to_bytes());

    let server = sandbox.serve("--models-dir models --draft-min 2 --spec-type lookup,draft-dflash");
    assert!(ask(&server, "c")["timings"]["draft_n"].as_u64() > Some(0));
    let server = sandbox.serve("--models-dir models");
    for (name, cause) in [("cut", "cut short"), ("nan", "NaN"), ("nan", "NaN")] {
        let (status, text) = refusal(&server, "/completion", &question(name, 1));
        assert!(status == 500 && text.contains(cause), "{text}");
    }
    ask(&server, "a");
    assert_eq!(server.call("/health", None).0, 200);
    assert_eq!(server.get("/v1/models/nan")["status"]["failed"], true);
    sandbox.write("models/nan.gguf", tiny("a").gguf().to_bytes());
    sandbox.write("models/cut.gguf", tiny("a").gguf().to_bytes());
    for name in ["nan", "cut"] {
        ask(&server, name);
        assert!(server.models().contains(&format!("{name} loaded")));
    }
}

#[test]
fn the_routers_routes_load_and_unload_and_tell_their_listeners() {
    let sandbox = with_folder();
    let server = sandbox.serve("--models-dir models --no-models-autoload");
    let events = &mut BufReader::new(server.open("GET /models/sse", "", ""));
    read_until(events, "listening");
    assert!(refusal(&server, "/completion", &question("a", 1)).1.contains("not loaded"));
    assert_eq!(server.post("/models/load", &json!({"model": "a"})), json!({"success": true}));
    read_until(events, r#"{"model":"a","event":"model_status","data":{"status":"loaded"}}"#);
    ask(&server, "a");
    server.post("/completion?autoload=true", &question("b", 1));
    assert_eq!(
        (&server.get("/props")["role"], &server.get("/props?model=b")["model_alias"]),
        (&json!("router"), &json!("b"))
    );
    server.post("/models/unload", &json!({"model": "a"}));
    assert_eq!(server.models(), ["a unloaded", "b loaded", "c unloaded"]);
    assert!(
        sandbox.succeed(&format!("ps --url {}", server.url)).stdout.lines().nth(1).unwrap().starts_with("b ")
    );
    assert!(sandbox.succeed(&format!("connect codex -m c --url {}", server.url)).stdout.contains("\"c\""));
}

#[test]
fn an_idle_model_sleeps_and_is_described_without_waking() {
    let sandbox = with_folder();
    let server = sandbox.serve("-m models/a.gguf --sleep-idle-seconds 1");
    let first = ask(&server, "x");
    wait_until(|| server.get("/props")["is_sleeping"] == true);
    assert_eq!((server.call("/health", None).0, server.models()), (200, vec!["a.gguf sleeping".to_owned()]));
    let again = ask(&server, "y");
    assert!(again["content"] == first["content"] && again["timings"]["cache_n"] == 199, "{again}");
}

#[test]
fn the_command_line_beats_a_section_which_beats_the_common_one() {
    let sandbox = with_folder();
    let presets = "version = 1\r\n[*]\r\nc = 300\r\ntop-k = 5\r\n\r\n[a]\r\n; a remark\r\nLLAMA_ARG_CTX_SIZE = 400 ; another\r\ntemp = 0.1\r\n\
        jinja = true\r\n[mine]\r\nmodel = model.gguf\r\nload-on-startup = true\r\n[lost]\r\nhf-repo = no/where\r\n";
    sandbox.write("models.ini", format!("\u{feff}{presets}"));
    let server = sandbox.serve("--models-dir models --models-preset models.ini --temp 0.3");
    assert_eq!(server.models(), ["mine loaded", "lost unloaded", "a unloaded", "b unloaded", "c unloaded"]);
    for (name, context) in [("a", 400), ("b", 300), ("mine", 300)] {
        let settings = &server.get(&format!("/props?model={name}"))["default_generation_settings"];
        assert_eq!(
            json!([settings["n_ctx"], settings["params"]["top_k"], settings["params"]["temperature"]]),
            json!([context, 5, 0.3])
        );
    }
    assert_eq!(refusal(&server, "/completion", &question("lost", 1)).0, 500);
    for (line, words) in [
        ("colour = red", ["[a]", "colour"]),
        ("c = many", ["[a]", "many"]),
        ("api-key = k", ["[a]", "--api-key"]),
        ("jinja", ["models.ini", "KEY = true"]),
    ] {
        sandbox.write("models.ini", format!("[a]\n{line}\n"));
        sandbox.assert_refused("serve --port 0 --models-preset models.ini", &words);
    }
}

#[test]
fn a_running_request_ends_before_its_model_gives_way_and_newcomers_cannot_prolong_that() {
    let sandbox = with_folder();
    let server = sandbox.serve("--models-dir models --models-max 1 -c 100000 -t 1");
    let endless = with(&question("a", 1), json!({"n_predict": 90_000, "stream": true, "n_probs": 0}));
    let mut stream = BufReader::new(server.open("POST /completion", "", &endless.to_string()));
    read_until(&mut stream, "data: ");
    std::thread::scope(|scope| {
        let other = scope.spawn(|| ask(&server, "b"));
        wait_until(|| server.models()[1] == "b loading");
        for _ in 0..200 {
            assert!(!read_until(&mut stream, "data: ").contains("error"));
        }
        let latecomer = server.open("POST /completion", "", &endless.to_string());
        assert!(!other.is_finished());
        drop(stream);
        assert_eq!(other.join().unwrap()["model"], "b");
        read_until(&mut BufReader::new(latecomer), "data: ");
    });
}

#[test]
fn every_answer_is_its_lone_run_through_loads_unloads_hang_ups_and_a_kill() {
    const LENGTHS: [usize; 3] = [5, 140, 300];
    let sandbox = with_folder();
    let expected = NAMES.map(|name| {
        let alone = sandbox.serve(&format!("-m models/{name}.gguf --no-cache-prompt --spec-type none"));
        LENGTHS.map(|length| {
            alone.post("/completion", &question(name, length))["completion_probabilities"].clone()
        })
    });
    let cached_answers = std::sync::atomic::AtomicUsize::new(0);
    for round in 0..2 {
        let server = sandbox.serve("--models-dir models --models-max 1 --cache-dir kv -np 2 -t 1");
        let client = |seed: u64| {
            let mut random = Random::new(seed);
            for _ in 0..30 {
                let (model, length) = (random.below(3), random.below(3));
                let body = question(NAMES[model], LENGTHS[length]);
                match random.below(8) {
                    0 => _ = server.post("/models/unload", &body),
                    1 => _ = server.post("/models/load", &body),
                    2 => drop(server.open("POST /completion", "", &body.to_string())),
                    3 => {
                        let stream = server.open(
                            "POST /completion",
                            "",
                            &with(&body, json!({"stream": true})).to_string(),
                        );
                        read_until(&mut BufReader::new(stream), "data: ");
                    }
                    _ => {
                        let answer = server.post("/completion", &body);
                        assert_eq!(answer["completion_probabilities"], expected[model][length]);
                        cached_answers.fetch_add(
                            usize::from(answer["timings"]["cache_n"] != 0),
                            std::sync::atomic::Ordering::Relaxed,
                        );
                    }
                }
            }
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|index| _ = scope.spawn(move || client(4 * round + index)))
        });
        // The server is killed with loads and writes under way.
        let _unread = NAMES.map(|name| server.open("POST /completion", "", &question(name, 400).to_string()));
        server.stop();
    }
    assert!(cached_answers.into_inner() > 20);
}
