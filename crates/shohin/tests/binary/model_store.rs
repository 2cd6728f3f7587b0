//! Models in the hub's cache: their names, `list` and `rm`, and a server that downloads and deletes them.

use std::io::BufReader;

use serde_json::{Value, json};
use shohin_testkit::{Family, TinyModel};

use crate::mock_hub::{COMMIT, MockHub};
use crate::support::{Sandbox, read_all, read_until};

const REPO: &str = "prism-ml/Ternary-Bonsai-2-9B-gguf";
const FOLDER: &str = "hf/hub/models--prism-ml--Ternary-Bonsai-2-9B-gguf";
const DEFAULT: &str = "hf/hub/models--prism-ml--Ternary-Bonsai-1.7B-gguf/snapshots/1/default-PQ2_0.gguf";

fn hub() -> (MockHub, Sandbox) {
    let tiny = TinyModel::narrow();
    let mut thinker = tiny.gguf();
    thinker.metadata.insert("tokenizer.chat_template", TinyModel::THINKING_TEMPLATE);
    let files =
        [("B-PQ2_0", thinker), ("B-Q2_0", tiny.gguf()), ("B-DFlash2-Q8_0", tiny.dflash(Family::Dflash2))];
    let hub =
        MockHub::start(REPO, files.map(|(name, file)| (format!("{name}.gguf"), file.to_bytes())).into());
    let mut sandbox = Sandbox::new();
    sandbox.use_hub(hub.url());
    (hub, sandbox)
}

fn listed(sandbox: &Sandbox) -> Vec<String> {
    sandbox
        .succeed("list")
        .stdout
        .lines()
        .skip(1)
        .map(|line| line.split(' ').next().unwrap().to_owned())
        .collect()
}

#[test]
fn a_short_name_brings_the_drafter_and_the_makers_sampling() {
    let (_hub, sandbox) = hub();
    assert!(sandbox.succeed("list").stdout.contains("bonsai-2:9b") && listed(&sandbox).len() == 13);
    let server = sandbox.serve("bonsai-2:9b --top-p 0.5");
    assert!(server.log.contains("loaded the DFlash 2 drafter"), "{}", server.log);
    for (thinks, temperature, penalty) in [(true, 1.0, 1.0), (false, 0.7, 1.5)] {
        let chat = json!({"messages": [{"role": "user", "content": "?"}], "max_tokens": 1, "enable_thinking": thinks});
        server.post("/v1/chat/completions", &chat);
        let used = &server.get("/slots")[0]["params"];
        assert_eq!(
            json!([used["temperature"], used["presence_penalty"], used["top_k"], used["top_p"]]),
            json!([temperature, penalty, 20, 0.5])
        );
    }
    let line = sandbox.succeed("list").stdout;
    assert!(
        ["B-PQ2_0 ", " Q2_0 ", " kB ", "chat, tools, thinking", "yes"].iter().all(|part| line.contains(part)),
        "{line}"
    );
}

#[test]
fn run_takes_every_form_of_a_name_and_no_folder_shadows_a_repository() {
    let (_hub, sandbox) = hub();
    let answer = |name: &str| {
        sandbox
            .succeed(&format!(
                "run {name} Say this -n 8 -s 1 --temp 1 --top-k 9 --top-p 1 --min-p 0 --presence-penalty 0"
            ))
            .stdout
    };
    let expected = answer(&format!("{REPO}:Q2_0"));
    let path = format!("{FOLDER}/snapshots/{COMMIT}/B-Q2_0.gguf");
    for name in [
        &format!("hf.co/{REPO}:q2_0"),
        &format!("https://huggingface.co/{REPO}/blob/main/B-Q2_0.gguf"),
        "B-Q2_0",
        &path,
    ] {
        assert_eq!(answer(name), expected, "{name}");
    }
    sandbox.assert_refused("run nothing hello", &["there is no model", "B-Q2_0"]);
    sandbox.assert_refused("run models/typo.gguf hello", &["there is no file"]);
    sandbox.write(format!("{REPO}/README.md"), "");
    sandbox.assert_refused(&format!("run {REPO} hello"), &["./prism-ml/", "hf.co/prism-ml/"]);
}

#[test]
#[cfg(unix)]
fn rm_leaves_what_other_models_snapshots_and_programs_use() {
    use std::fs;

    let (_hub, sandbox) = hub();
    sandbox.succeed("pull bonsai-2:9b");
    sandbox.succeed(&format!("pull {REPO}:Q2_0"));
    let snapshot = sandbox.path(&format!("{FOLDER}/snapshots/{COMMIT}"));
    let older = sandbox.path(&format!("{FOLDER}/snapshots/older"));
    fs::create_dir(&older).unwrap();
    std::os::unix::fs::symlink(
        fs::read_link(snapshot.join("B-Q2_0.gguf")).unwrap(),
        older.join("B-Q2_0.gguf"),
    )
    .unwrap();
    let mut foreign = TinyModel::narrow().gguf();
    foreign.metadata.insert("general.architecture", "whisper");
    sandbox.write("hf/hub/models--other--speech/snapshots/1/speech.gguf", foreign.to_bytes());
    let blobs = || fs::read_dir(sandbox.path(&format!("{FOLDER}/blobs"))).unwrap().count();
    assert_eq!((listed(&sandbox), blobs()), (vec!["B-PQ2_0".to_owned(), "B-Q2_0".to_owned()], 3));

    sandbox.assert_refused("rm B-Q2_0 speech", &["left alone"]);
    sandbox.assert_refused("rm model.gguf", &["there is no model"]);
    sandbox.assert_refused(&format!("rm {REPO}"), &["any of B-PQ2_0, B-Q2_0"]);
    sandbox.succeed("rm B-PQ2_0");
    assert!(snapshot.join("B-DFlash2-Q8_0.gguf").exists() && blobs() == 2);
    assert!(sandbox.succeed("rm B-Q2_0").stderr.contains("an older revision"));
    assert!(!snapshot.exists() && older.join("B-Q2_0.gguf").exists() && blobs() == 1);
    sandbox.succeed("rm B-Q2_0");
    assert!(
        !sandbox.path(FOLDER).exists()
            && sandbox.path("hf/hub/models--other--speech/snapshots/1/speech.gguf").exists()
    );
}

#[test]
fn a_bare_server_that_cannot_get_its_default_offers_what_is_there() {
    let (_hub, sandbox) = hub();
    sandbox.succeed("pull bonsai-2:9b");
    let server = sandbox.serve("--offline");
    let ask = |model: &str| {
        server.call("/completion", Some(&json!({"model": model, "prompt": "x", "n_predict": 1}).to_string()))
    };
    assert_eq!(ask("bonsai-2:9b").0, 200);
    assert!(ask("gpt-4").1.contains("B-PQ2_0"));
}

#[test]
fn a_bare_server_falls_back_to_its_default_and_a_chat_downloads_nothing() {
    let (hub, sandbox) = hub();
    sandbox.write(DEFAULT, TinyModel::narrow().gguf().to_bytes());
    let server = sandbox.serve("");
    let generate = |route: &str, model: &str| {
        let body = json!({"model": model, "prompt": "x", "max_tokens": 1, "stream": false, "options": {"num_predict": 1}});
        let (status, text) = server.call(route, Some(&body.to_string()));
        (status, serde_json::from_str::<Value>(&text).unwrap()["model"].clone())
    };
    for route in ["/v1/completions", "/api/generate"] {
        assert_eq!(generate(route, "bonsai-2:9b"), (200, json!("default-PQ2_0")));
    }
    assert!(hub.state().downloads.is_empty());

    let lines = server.lines("/api/pull", &json!({"model": "bonsai-2:9b"}));
    assert!(
        lines.last() == Some(&json!({"status": "success"}))
            && lines.iter().any(|line| line["completed"].as_u64() > Some(0))
    );
    assert_eq!(generate("/api/generate", "bonsai-2:9b"), (200, json!("B-PQ2_0")));
    assert_eq!([generate("/v1/completions", "gpt-4").0, generate("/api/generate", "gpt-4").0], [200, 404]);
    // A configuration for the wrong model would last.
    let connect = format!("connect codex --url {}", server.url);
    assert!(sandbox.succeed(&connect).stderr.contains("--model chooses another: B-PQ2_0"));
    assert!(sandbox.succeed(&format!("{connect} --model bonsai-2:9b")).stdout.contains("B-PQ2_0"));
    sandbox.assert_refused(&format!("{connect} --model bonsai-2:4b"), &["bonsai-2:4b", "B-PQ2_0"]);
    assert!(server.lines("/api/pull", &json!({"name": "no/where"})).last().unwrap()["error"].is_string());
    assert!(server.delete("/api/delete", "", &json!({"model": "default-PQ2_0"})).contains("400"));
    for status in ["200", "404"] {
        assert!(server.delete("/api/delete", "", &json!({"model": "B-PQ2_0"})).contains(status));
    }
    assert_eq!(server.models(), ["default-PQ2_0 loaded"]);
}

#[test]
fn only_a_private_or_keyed_server_with_many_models_changes_the_disk() {
    let (hub, sandbox) = hub();
    sandbox.write("models/own.gguf", TinyModel::narrow().gguf().to_bytes());
    let body = json!({"model": format!("{REPO}:Q2_0")});
    for (flags, status) in [
        ("-m model.gguf", "404"),
        ("--models-dir models --cors-origin http://localhost:3000", "403"),
        ("--models-dir models --allowed-host example.org", "403"),
        ("--models-dir models --api-key k", "401"),
    ] {
        let server = sandbox.serve(flags);
        for start in ["POST /api/pull", "POST /models", "DELETE /api/delete", "DELETE /models?model=own"] {
            assert!(
                read_all(server.open(start, "", &body.to_string()))
                    .starts_with(&format!("HTTP/1.1 {status}")),
                "{flags}: {start}"
            );
        }
    }
    assert!(hub.state().downloads.is_empty());

    const KEY: &str = "Authorization: Bearer k\r\n";
    let server = sandbox.serve("--models-dir models --api-key k --allowed-host example.org");
    let events = &mut BufReader::new(server.open("GET /models/sse", KEY, ""));
    read_until(events, "listening");
    assert!(read_all(server.open("POST /models", KEY, &body.to_string())).ends_with(r#"{"success":true}"#));
    read_until(events, "download_progress");
    assert!(read_until(events, "download_finished").contains(r#""id":"B-Q2_0""#));
    assert!(
        server.delete("/models?model=own", KEY, &Value::Null).contains("400")
            && sandbox.path("models/own.gguf").exists()
    );
    assert!(
        server.delete("/models?model=B-Q2_0", KEY, &Value::Null).contains("200")
            && !sandbox.path(FOLDER).exists()
    );
}
