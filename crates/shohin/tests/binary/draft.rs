//! `shohin draft`. What the trainer makes of its files is in the conformance suite.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;
use shohin_testkit::TinyModel;

use crate::support::Sandbox;

const DATA: &str = "draft data -m model.gguf --prompts prompts.txt -n 12";

fn sandbox() -> Sandbox {
    let (target, drafter) = TinyModel::narrow().gguf_and_drafter();
    let sandbox = Sandbox::with_model(&target);
    sandbox.write("drafter.gguf", drafter.to_bytes());
    sandbox.write("prompts.txt", String::from_iter((0..70).map(|number| format!("What is {number}?\n"))));
    sandbox
}

fn files(sandbox: &Sandbox, folder: &str) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(sandbox.path(folder)).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn data_is_unchanged_by_resuming_batching_drafters_and_prompt_format() {
    let sandbox = sandbox();
    let log = sandbox.succeed(&format!("{DATA} -o first")).stderr;
    assert!(log.contains("70 prompts, 4 of them held out, will take up to"), "{log}");
    let expected = files(&sandbox, "first");
    assert_eq!(expected.keys().filter(|name| name.starts_with("texts-")).count(), 3);

    fs::remove_file(sandbox.path("first/texts-00001.safetensors")).unwrap();
    sandbox.write("first/texts-00001.safetensors.abc.unfinished", "half");
    let log = sandbox.succeed(&format!("{DATA} -o first -np 3 -ub 7 -md drafter.gguf --draft-min 2")).stderr;
    assert!(log.contains("38 of them have been answered") && files(&sandbox, "first") == expected, "{log}");

    let lines = String::from_iter(
        (0..70).map(|number| format!("{{\"instruction\": \"What is {number}?\"}}\r\n\r\n")),
    );
    sandbox.write("prompts.txt", format!("\u{feff}{lines}"));
    // There is too little memory for them all, so some are set aside and read again.
    sandbox.succeed(&format!("{DATA} -o second -np 40 --cache-ram 1"));
    assert!(files(&sandbox, "second") == expected);
}

#[test]
fn data_refuses_what_would_spoil_a_folder() {
    let sandbox = sandbox();
    sandbox.succeed(&format!("{DATA} -o data --for lora"));
    let before = files(&sandbox, "data");
    sandbox.write("bad.jsonl", "{\"prompt\": \"a\"}\n\nnot JSON\n");
    fs::create_dir(sandbox.path("busy")).unwrap();
    sandbox.write("busy/model.gguf.abc.unfinished", "another command's");
    sandbox.write("empty.txt", "\n \n");
    for (flags, words) in [
        ("-o data --for lora --temp 0.1", "begun with temperature \"0.8\", not \"0.1\""),
        ("-o data --for mtp", "begun with kinds"),
        ("-o data --prompts bad.jsonl", "line 3 of bad.jsonl"),
        ("-o data --prompts empty.txt", "no prompts"),
        ("-o data -c 8", "line 1 of prompts.txt"),
        ("-o data --taps 3", "no tap 3"),
        ("-o .", "other files"),
        ("-o busy", "other files"),
    ] {
        sandbox.assert_refused(&format!("{DATA} {flags}"), &[words]);
    }
    assert!(files(&sandbox, "data") == before);
}

#[test]
fn eval_tells_a_perfect_drafter_from_a_worse_one() {
    let sandbox = sandbox();
    sandbox.succeed(&format!("{DATA} -o data --for lora"));
    let eval = |flags: &str| -> Vec<Value> {
        serde_json::from_str(
            &sandbox.succeed(&format!("draft eval -m model.gguf -n 40 --ignore-eos -o json {flags}")).stdout,
        )
        .unwrap()
    };
    let perfect = eval("-md model.gguf --prompts data --depth 2");
    let worse = eval("-md drafter.gguf --limit 2");
    assert!(perfect[1]["prompts"] == 4 && perfect[1]["agreement"][0].as_f64() > Some(0.3), "{perfect:?}");
    assert_eq!(Vec::from_iter(worse.iter().map(|row| &row["kind"])), ["chat", "code", "edit", "all"]);
    let tokens_a_round = |row: &Value| row["tokens_a_round"].as_f64().unwrap();
    assert!(
        tokens_a_round(&perfect[1]) > 2.7 && (1.1..3.9).contains(&tokens_a_round(&worse[3])),
        "{perfect:?} {worse:?}"
    );
    sandbox.assert_refused("draft eval -m model.gguf", &["no drafter"]);
    sandbox.assert_refused("draft eval -m model.gguf -md drafter.gguf --limit 1 -n 2", &["no draft of 3"]);
}
