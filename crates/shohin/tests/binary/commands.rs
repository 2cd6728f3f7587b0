//! `run`, `inspect`, `bench` and `perplexity`.

use serde_json::{Value, json};
use shohin_formats::BlockType;
use shohin_testkit::TinyModel;

use crate::support::Sandbox;

const RUN: &str = "run -m model.gguf -n 24 --seed 5 --temp 2 --ignore-eos";

fn number_after(text: &str, label: &str) -> f64 {
    text.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_prompt_reads_the_same_from_anywhere() {
    let sandbox = Sandbox::new();
    let direct = sandbox.succeed(&format!("{RUN} -p 'héllo\nthere'"));
    assert!(direct.stderr.contains("answer: 24 tokens at"), "{}", direct.stderr);

    sandbox.write(
        "windows.txt",
        "\u{feff}héllo\r\nthere\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    assert_eq!(sandbox.succeed(&format!("{RUN} -f windows.txt")).stdout, direct.stdout);
    assert_eq!(sandbox.run_with_input(RUN, "héllo\nthere\n".as_bytes()).stdout, direct.stdout);
    let templated = "'<|im_start|>user\nhéllo\nthere<|im_end|>\n<|im_start|>assistant\n'";
    assert_eq!(sandbox.succeed(&format!("{RUN} -no-cnv -p {templated}")).stdout, direct.stdout);
    assert_ne!(sandbox.succeed(&format!("{RUN} -p 'héllo\nthere' --seed 6")).stdout, direct.stdout);
}

#[test]
fn speed_settings_change_the_log_and_not_the_text() {
    let sandbox = Sandbox::new();
    let expected = sandbox.succeed(&format!("{RUN} -p hello")).stdout;
    for isa in shohin::Isa::available() {
        let outcome =
            sandbox.succeed(&format!("{RUN} -p hello --isa {isa} -t 3 -ub 5 -fa on -ngl 99 -c 100 --jinja"));
        assert_eq!(outcome.stdout, expected, "{isa}");
        assert!(
            outcome.stderr.contains("kernels, 3 threads") && outcome.stderr.contains("no GPU"),
            "{}",
            outcome.stderr
        );
    }
    assert!(sandbox.succeed(&format!("{RUN} -p hello --isa portable")).stderr.contains("portable kernels"));
}

#[test]
fn flags_override_the_sampling_defaults_in_the_file() {
    let mut file = TinyModel::new(BlockType::Q2_0).gguf();
    file.metadata.insert("general.sampling.top_k", 1);
    let sandbox = Sandbox::with_model(&file);
    let text = |flags: &str| sandbox.succeed(&format!("{RUN} -p hello {flags}")).stdout;
    assert_eq!(text(""), text("--temp 0"));
    assert_ne!(text("--top-k 40"), text("--temp 0"));
    assert_eq!(text("-l 65+100 -n 3"), "AAA\n");
}

#[test]
fn bad_settings_are_named() {
    let sandbox = Sandbox::new();
    sandbox.assert_refused(&format!("{RUN} -p hello -c 8"), &["context of 8", "-c"]);
    sandbox.assert_refused(&format!("{RUN} -p hello --top-p 7"), &["top_p is 7"]);
    sandbox.assert_refused(&format!("{RUN} -p hello -t 100000"), &["100000 threads"]);
    sandbox.assert_refused(&format!("{RUN} -f missing.txt"), &["missing.txt"]);
    sandbox.assert_refused(RUN, &["prompt is empty"]);
}

#[test]
fn a_chat_remembers_until_cleared_and_outlives_a_turn_that_is_too_long() {
    let input = format!("one\n{}\ntwo\n/clear\n/claer\none\n/exit\nnever read\n", "x".repeat(600));
    let outcome = Sandbox::new().run_with_input(&format!("{RUN} -cnv -n 3 -l 65+100"), input.as_bytes());
    assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(0), "AAA\nAAA\nAAA\n"));
    let turns: Vec<_> = outcome.stderr.lines().filter(|line| line.starts_with(['[', 'e'])).collect();
    assert!(turns[0].contains("prompt: 22 tokens") && turns[1].contains("send a shorter one"), "{turns:?}");
    assert!(turns[2].contains("(24 more reused)") && turns[4].contains("(21 more reused)"), "{turns:?}");
    assert!(turns[3].contains("no command /claer"), "{turns:?}");
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    use std::io::{Read, Write};

    // Left alone, the answer would take hours.
    let sandbox = Sandbox::new();
    let mut child = sandbox.spawn("run -m model.gguf -cnv -c 10000000 -l 65+100");
    let pid = child.id();
    let mut input = child.stdin.take().unwrap();
    let mut output = std::io::BufReader::new(child.stdout.take().unwrap()).bytes().map(Result::unwrap);
    for _ in 0..2 {
        input.write_all(b"hello\n").unwrap();
        assert_eq!(output.next(), Some(b'A'));
        assert!(
            std::process::Command::new("sh")
                .args(["-c", &format!("kill -INT {pid}")])
                .status()
                .unwrap()
                .success()
        );
        assert!(output.any(|byte| byte == b'\n'));
    }
    drop(input);
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches("; stopped]").count(), 2);
}

#[test]
fn inspect_tells_the_true_packing_and_the_memory() {
    let report = Sandbox::with_model(&TinyModel::new(BlockType::Q2_0_G128).gguf())
        .succeed("inspect model.gguf --tensors")
        .stdout;
    for part in [
        "qwen3.block_count = 2",
        "Q2_0_G128 (type 42",
        "15 tensors, 2.125 bits",
        "1.00 KiB a token",
        "blk.1.ffn_up.weight",
    ] {
        assert!(report.contains(part), "{report} lacks {part}");
    }
}

#[test]
fn bench_reports_llama_bench_fields_and_the_limits() {
    let sandbox = Sandbox::new();
    let json = sandbox.succeed("bench -m model.gguf -p 16 -n 4 -d 0,130 --rows 1,4 -t 2 -r 2 -o json").stdout;
    let rows: Vec<Value> = serde_json::from_str(&json).unwrap();
    let tests: Vec<_> = rows
        .iter()
        .map(|row| ["n_prompt", "n_gen", "n_rows", "n_depth"].map(|key| row[key].clone()))
        .collect();
    let expected =
        json!([[16, 0, 1, 0], [0, 4, 1, 0], [0, 4, 4, 0], [16, 0, 1, 130], [0, 4, 1, 130], [0, 4, 4, 130]]);
    assert_eq!(json!(tests), expected);
    for row in &rows {
        let [rate, limit, share, spread] =
            ["avg_ts", "limit_ts", "limit_share", "stddev_ts"].map(|key| row[key].as_f64().unwrap());
        assert!(rate > 0.0 && spread >= 0.0 && (share - rate / limit).abs() < 1e-9, "{row}");
    }
    assert!(sandbox.succeed("bench -m model.gguf -p 0 -n 4 -r 1").stdout.contains("| tg4 "));
}

#[test]
fn bench_profiles_each_operation_and_projects_more_threads() {
    let sandbox = Sandbox::new();
    let command = "bench -m model.gguf --device cpu -p 40 -n 4 -t 2 -r 1 --profile --bandwidth 1";
    let rows: Vec<Value> =
        serde_json::from_str(&sandbox.succeed(&format!("{command} -o json")).stdout).unwrap();
    for (row, samples) in rows.iter().zip([false, true]) {
        let profile = &row["profile"];
        let column = |list: &str, key: &str| {
            Vec::from_iter(profile[list].as_array().unwrap().iter().map(|item| item[key].clone()))
        };
        let names = column("operations", "name");
        assert!(
            names.contains(&json!("attention"))
                && names.iter().any(|name| name.as_str().unwrap().starts_with("product, "))
        );
        assert_eq!(names.contains(&json!("sampling")), samples);
        assert!(profile["barriers"].as_u64() > Some(0), "{profile}");
        assert!((0.0..1.0).contains(&profile["serial_share"].as_f64().unwrap()), "{profile}");
        assert_eq!(column("projections", "n_threads"), [2, 8, 16, 64]);
    }
    // At 1 GB/s, memory limits the decoding of 16 threads and of 64 alike.
    let limit = |index: usize| rows[1]["profile"]["projections"][index]["limit_ts"].as_f64().unwrap();
    assert_eq!(limit(2), limit(3));
    let tables = sandbox.succeed(command).stdout;
    assert!(tables.contains("| attention ") && tables.contains("| projected t/s "), "{tables}");
}

#[test]
fn prompts_can_have_their_own_number_of_threads() {
    let sandbox = Sandbox::new();
    let run = |threads: &str| {
        sandbox
            .succeed(&format!("run -m model.gguf --device cpu -p 0123456789abcdef -n 8 --temp 0 {threads}"))
    };
    let (apart, alike) = (run("-t 1 -tb 3"), run("-t 2"));
    assert!(apart.stderr.contains("1 thread (3 for prompts)"), "{}", apart.stderr);
    assert_eq!(apart.stdout, alike.stdout);
    sandbox.assert_refused("run -m model.gguf -p hi -tb 5000", &["5000 threads"]);
}

#[test]
fn perplexity_is_that_of_the_second_half_of_each_chunk() {
    // No merge applies, so the tokens are the bytes.
    let text = "0123456789abcdef";
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", format!("{text}and some more"));
    let report = sandbox.succeed("perplexity -m model.gguf -f text.txt -c 8 --chunks 2 -ub 2").stdout;

    let server = sandbox.serve("-m model.gguf");
    let nll = |position: usize| {
        let prompt = &text[position / 8 * 8..position];
        let next = text.as_bytes()[position];
        let body = json!({"prompt": prompt, "n_predict": 1, "n_probs": 1, "logit_bias": [[next, 1000]]});
        -server.post("/completion", &body)["completion_probabilities"][0]["logprob"].as_f64().unwrap()
    };
    let expected = ([5, 6, 7, 13, 14, 15].map(nll).iter().sum::<f64>() / 6.0).exp();
    assert!(report.lines().last().unwrap().starts_with("Final estimate: PPL = "));
    assert!(
        (number_after(&report, "Final estimate: PPL = ") / expected - 1.0).abs() < 1e-5,
        "{report} against {expected}"
    );
    sandbox.assert_refused("perplexity -m model.gguf -f text.txt", &["29 tokens", "512"]);
}

#[test]
fn divergence_is_zero_from_a_speed_setting_and_not_from_another_model() {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", "the quick brown fox jumps over the lazy dog");
    sandbox.write("other.gguf", TinyModel { seed: 1, ..TinyModel::new(BlockType::Q2_0) }.gguf().to_bytes());
    let against = |reference: &str| {
        let report = sandbox
            .succeed(&format!("perplexity -m model.gguf -f text.txt -c 16 --kl-against {reference}"))
            .stdout;
        number_after(&report, "Mean KLD: ")
    };
    assert_eq!(against("'--isa portable -ub 3'"), 0.0);
    assert!(against("other.gguf") > 0.5);
}

#[test]
fn help_has_examples_and_shells_get_completions() {
    let sandbox = Sandbox::new();
    assert!(sandbox.succeed("--help").stdout.contains("Examples:\n  shohin run bonsai-2:9b"));
    let help = sandbox.succeed("draft eval --help").stdout;
    assert!(help.contains("The lookup is off.\n\nExamples:\n  shohin draft eval -m "), "{help}");
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = sandbox.succeed(&format!("completions {shell}")).stdout;
        assert!(script.contains("perplexity") && script.contains("cache-dir"), "{shell}");
    }
}

#[test]
fn an_empty_template_file_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("chat.jinja", "\n");
    sandbox
        .assert_refused(&format!("{RUN} -p hi --chat-template-file chat.jinja"), &["chat.jinja", "no Jinja"]);
}
