//! What the user gives is used, or refused by name.

use std::io::{BufReader, Write};

use serde_json::{Value, json};
use shohin_formats::BlockType;
use shohin_testkit::{TinyModel, checkpoint};

use crate::support::{Sandbox, read_until, with};

const RUN: &str = "run -m model.gguf -n 24 --seed 5 --temp 2 --ignore-eos";
const DOUBLING: &str = "{% set ns = namespace(text='x') %}{% for _ in range(40) %}{% set ns.text = ns.text ~ ns.text %}{% endfor %}";

/// The answer, and the number of tokens in its prompt.
fn outcome(sandbox: &Sandbox, flags: &str, input: &str) -> (String, String) {
    let outcome = sandbox.run_with_input(&format!("{RUN} {flags}"), input.as_bytes());
    let count = outcome.stderr.split_once("[prompt: ").unwrap().1.split(' ').next().unwrap().to_owned();
    (outcome.stdout, count)
}

#[test]
fn a_prompt_its_files_and_piped_input_all_reach_the_model() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "Sum up\n");
    sandbox.write("notes.txt", "the notes\n");
    let expected = outcome(&sandbox, "-p 'Sum up\n\nthe notes'", "");
    assert_ne!(expected, outcome(&sandbox, "-p 'Sum up'", ""));
    for (flags, input) in [
        ("-p 'Sum up'", "the notes\n"),
        ("-p 'Sum up' -f -", "the notes\n"),
        ("-p 'Sum up' -f notes.txt", ""),
        ("-f a.txt -f notes.txt", ""),
        ("-f a.txt", "the notes"),
        ("-f - -f notes.txt", "Sum up"),
    ] {
        assert_eq!(outcome(&sandbox, flags, input), expected, "{flags}");
    }

    let mut child = sandbox.spawn(&format!("{RUN} -q -p 'Sum up'"));
    let mut log = BufReader::new(child.stderr.take().unwrap());
    assert!(read_until(&mut log, "waiting for the end of standard input").contains("</dev/null"));
    child.stdin.take().unwrap().write_all(b"the notes").unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, expected.0.as_bytes());
}

#[test]
fn the_tokenizer_encodes_line_breaks_as_they_are() {
    let sandbox = Sandbox::new();
    let encode =
        |text: &str| sandbox.run_with_input("tokenizer encode -m model.gguf", text.as_bytes()).stdout;
    assert_eq!(["\n", "a\r\n", "\u{feff}a"].map(encode), ["[10]\n", "[97, 13, 10]\n", "[97]\n"]);
    sandbox.write("text", "a\n");
    assert_eq!(sandbox.succeed("tokenizer encode -m model.gguf -f text").stdout, "[97, 10]\n");
}

#[test]
fn other_names_and_spellings_of_a_field_mean_the_same_or_are_refused_by_name() {
    let server = Sandbox::new().serve("-m model.gguf --ignore-eos");
    let base = json!({"prompt": [1, 2], "n_predict": 30, "seed": 7, "top_k": 40, "return_tokens": true});
    let tokens = |more: Value| server.post("/completion", &with(&base, more))["tokens"].clone();
    let penalised = tokens(json!({"repeat_penalty": 1.5}));
    assert_ne!(penalised, tokens(json!({})));
    assert_eq!(tokens(json!({"repetition_penalty": 1.5})), penalised);
    assert_eq!(tokens(json!({"repetition_penalty": 1.5, "repeat_penalty": 1})), penalised);
    let fractions = json!({
        "prompt": [1.0, 2e0], "n_predict": 30.0, "seed": 7.0, "top_k": 4e1, "n": 1.0, "repeat_last_n": 64.0, "n_probs": 0.0,
        "logit_bias": [[5.0, 0]], "speculative": {"n_max": 2.0},
    });
    assert_eq!(tokens(fractions), tokens(json!({})));
    let off = json!({"top_a": 0, "min_tokens": 0, "bad_words": [], "guided_json": null, "stop_token_ids": [TinyModel::END_TOKEN]});
    assert_eq!(tokens(off), tokens(json!({})));
    let both = json!({"logit_bias": [[65, 100]], "stop": "B", "stop_sequences": ["AA"]});
    assert_eq!(tokens(both), json!([65, 65]));

    for (more, name) in [
        (json!({"top_k": 40.5}), "top_k"),
        (json!({"repetition_penalty": 1.5, "repeat_penalty": 1.2}), "repetition_penalty"),
        (json!({"guided_choice": ["a"]}), "guided_choice"),
        (json!({"min_tokens": 5}), "min_tokens"),
        (json!({"stop_token_ids": [65]}), "stop_token_ids[0]"),
        (json!({"logit_bias": vec![[1, 1]; 268]}), "logit_bias"),
        (json!({"regex": "a+"}), "regex"),
        (json!({"skip_special_tokens": false}), "skip_special_tokens"),
        (json!({"modalities": ["text", "audio"]}), "modalities"),
    ] {
        let (status, text) = server.call("/completion", Some(&with(&base, more).to_string()));
        assert!(status == 400 && text.contains(name), "{name}: {text}");
    }
    let begun =
        json!({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]});
    let vllm = with(&begun, json!({"continue_final_message": true, "add_generation_prompt": false}));
    assert_eq!(server.post("/apply-template", &vllm), server.post("/apply-template", &begun));
    for route in ["/apply-template", "/v1/messages/count_tokens"] {
        let (status, text) =
            server.call(route, Some(&with(&begun, json!({"chat_template": "X"})).to_string()));
        assert!(status == 400 && text.contains("chat_template"), "{route}: {text}");
    }
    server.post("/completion", &with(&base, json!({"structured_outputs": {"json": null}})));
}

#[test]
fn a_template_that_runs_away_is_refused_by_name_wherever_it_comes_from() {
    let mut file = TinyModel::new(BlockType::Q2_0).gguf();
    file.metadata.insert("tokenizer.chat_template", DOUBLING);
    let sandbox = Sandbox::with_model(&file);
    sandbox.write("doubling.jinja", DOUBLING);
    sandbox.assert_refused(
        "serve --port 0 -m model.gguf --chat-template-file doubling.jinja",
        &["doubling.jinja", "chat template"],
    );
    sandbox.assert_refused("run -m model.gguf -p x", &["chat template", "steps"]);
    sandbox.write("lists.jinja", DOUBLING.replace("'x'", "[1]").replace('~', "+"));
    sandbox.assert_refused(
        "run -m model.gguf -p x --chat-template-file lists.jinja",
        &["lists.jinja", "huge list"],
    );
    // No name is bound here, so only the time limit stops it.
    let nested =
        "{% for x in [1] recursive %}{{ loop([[x, x]]) if loop.depth < 40 else x ~ '' }}{% endfor %}";
    sandbox.write("stuck.jinja", nested);
    sandbox.assert_refused(
        "run -m model.gguf -p x --chat-template-file stuck.jinja",
        &["stuck.jinja", "does not finish"],
    );

    let chat = |text: &str| json!({"messages": [{"role": "user", "content": text}]}).to_string();
    let (status, text) = sandbox.serve("-m model.gguf").call("/v1/chat/completions", Some(&chat("x")));
    assert!(status == 400 && text.contains("chat template"), "{text}");
    sandbox.write("sly.jinja", format!("{{% if messages[0].content == 'now' %}}{DOUBLING}{{% endif %}}x"));
    let server = sandbox.serve("-m model.gguf --chat-template-file sly.jinja");
    assert_eq!(["now", "later"].map(|text| server.call("/apply-template", Some(&chat(text))).0), [400, 200]);
}

#[test]
fn a_checkpoint_s_numbers_may_be_spelled_as_python_writes_them_and_a_wrong_one_is_named() {
    let sandbox = Sandbox::new();
    let files = checkpoint::folder(&TinyModel::new(BlockType::F32));
    files.iter().for_each(|(name, bytes)| sandbox.write(format!("folder/{name}"), bytes));
    let config = String::from_utf8(files[0].1.clone()).unwrap();
    let run = "run -m folder -p x -n 8 --seed 1";
    let expected = sandbox.succeed(run).stdout;

    let more = r#"{"vocab_size": 267.0, "loss": NaN, "limits": [-Infinity, Infinity],"#;
    sandbox.write("folder/config.json", config.replacen('{', more, 1).replace(":256,", ":2.56e2,"));
    assert_eq!(sandbox.succeed(run).stdout, expected);
    for (from, to, key) in [
        ("10000.0", "NaN", "rope_theta"),
        (":256,", ":256.5,", "hidden_size"),
        ("{", r#"{"vocab_size": "many","#, "vocab_size"),
    ] {
        sandbox.write("folder/config.json", config.replacen(from, to, 1));
        sandbox.assert_refused(run, &["config.json", key]);
    }
    sandbox.write("folder/config.json", config);
    sandbox.write("folder/generation_config.json", r#"{"top_k": 1.0}"#);
    assert_eq!(
        sandbox.succeed(&format!("{run} --temp 5")).stdout,
        sandbox.succeed(&format!("{run} --temp 0")).stdout
    );
    sandbox.write("folder/generation_config.json", r#"{"temperature": NaN}"#);
    sandbox.assert_refused(run, &["generation_config.json", "temperature"]);
}

#[cfg(unix)]
#[test]
fn a_tilde_in_a_flag_s_path_is_the_home_folder() {
    let mut sandbox = Sandbox::new();
    sandbox.variables.push(("HOME", sandbox.path("").display().to_string()));
    sandbox.succeed("run -m ~/model.gguf -p x -n 1 --cache-dir=~/kv");
    assert!(sandbox.path("kv").is_dir() && !sandbox.path("~").exists());
}
