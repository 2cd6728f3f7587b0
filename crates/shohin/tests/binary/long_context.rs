//! The types of KV, and the cache on disk.

use std::fs;

use serde_json::{Value, json};
use shohin_testkit::{Random, TinyModel};

use crate::support::{Client, Sandbox};

const ON_DISK: &str = "-m model.gguf -ctk kvarn4 -ctv q8_0 --cache-dir cache";

/// The tokens reused, and the answer's probabilities.
fn ask(server: &Client, seed: u64) -> (u64, Value) {
    let prompt = [vec![seed as u32], Random::new(seed).tokens(299, 256)].concat();
    let body = json!({"prompt": prompt, "seed": 1, "n_predict": 8, "ignore_eos": true, "n_probs": 20});
    let mut answer = server.post("/completion", &body);
    (answer["timings"]["cache_n"].as_u64().unwrap(), answer["completion_probabilities"].take())
}

fn cold_answers(sandbox: &Sandbox, count: u64) -> Vec<Value> {
    let server = sandbox.serve("-m model.gguf -ctk kvarn4 -ctv q8_0 --no-cache-prompt --spec-type none");
    (0..count).map(|seed| ask(&server, seed).1).collect()
}

fn file_names(sandbox: &Sandbox) -> Vec<String> {
    fs::read_dir(sandbox.path("cache"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[test]
fn types_are_named_mapped_with_a_notice_or_refused() {
    let (sandbox, run) = (Sandbox::new(), "run -m model.gguf -p x -n 1");
    let log = sandbox.succeed(&format!("{run} -ctk q5_1 -ctv Q4_0")).stderr;
    assert!(
        log.contains("keys are stored as kvarn5") && log.contains("320 B of kvarn5/q4_0 KV a token"),
        "{log}"
    );
    assert!(sandbox.run_with_input(&format!("{run} -ctk kvarn7"), b"").stderr.contains("kvarn6, kvarn8"));
    assert!(
        sandbox.succeed("inspect model.gguf -ctk q8_0 -ctv q8_0").stdout.contains("544 B a token as q8_0")
    );
    let rows = sandbox.succeed("bench -m model.gguf -ctv kvarn2 -p 0 -n 2 -d 400 -r 1 -o json").stdout;
    assert_eq!(serde_json::from_str::<Value>(&rows).unwrap()[0]["type_v"], "kvarn2");

    sandbox.write("odd.gguf", TinyModel { head_size: 96, ..TinyModel::narrow() }.gguf().to_bytes());
    sandbox.assert_refused("run -m odd.gguf -p x -ctk q8_0", &["64, 128 or 256", "96", "use f16"]);
}

#[test]
fn the_cache_command_lists_and_clears_what_run_has_left() {
    let sandbox = Sandbox::new();
    let run = format!("run {ON_DISK} --raw -p {} -n 1", "x".repeat(200));
    sandbox.succeed(&run);
    assert!(sandbox.succeed(&run).stderr.contains("199 more reused"));
    let list = sandbox.succeed("cache --cache-dir cache").stdout;
    assert!(list.contains("model.gguf, kvarn4/q8_0 KV") && list.contains("200 tokens in 2 pages"), "{list}");
    #[cfg(unix)]
    for name in file_names(&sandbox).into_iter().chain([String::new()]) {
        let metadata = fs::metadata(sandbox.path("cache").join(name)).unwrap();
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&metadata) & 0o077, 0);
    }
    sandbox.write("cache/mine.page", "");
    sandbox.succeed("cache clear --cache-dir cache");
    assert_eq!(file_names(&sandbox), ["mine.page"]);
    sandbox.assert_refused("cache --cache-dir nowhere", &["nowhere"]);
    sandbox.assert_refused("run -m model.gguf -p x --cache-dir model.gguf", &["model.gguf", "--cache-dir"]);
}

#[cfg(unix)]
#[test]
fn a_restart_finds_the_same_bits_and_a_cut_file_is_a_miss_with_its_reason() {
    let sandbox = Sandbox::new();
    let mut server = sandbox.serve(ON_DISK);
    let (_, cold) = ask(&server, 0);
    std::process::Command::new("kill").arg(server.child.id().to_string()).status().unwrap();
    assert!(server.child.wait().unwrap().success());
    fs::rename(sandbox.path("model.gguf"), sandbox.path("moved.gguf")).unwrap();
    let moved = ON_DISK.replace("model.gguf", "moved.gguf -t 1 -ub 7 --isa portable");
    assert_eq!(ask(&sandbox.serve(&moved), 0), (299, cold.clone()));

    let second = file_names(&sandbox).into_iter().find(|name| name.starts_with("1-")).unwrap();
    fs::File::options().write(true).open(sandbox.path("cache").join(second)).unwrap().set_len(9000).unwrap();
    let server = sandbox.serve(&moved);
    assert_eq!(ask(&server, 0), (128, cold));
    assert!(server.stop().iter().any(|line| line.contains("it is cut short")));
}

#[cfg(unix)]
#[test]
fn being_killed_in_a_write_or_running_out_of_disk_loses_only_the_cache() {
    let mut sandbox = Sandbox::new();
    let cold = cold_answers(&sandbox, 3);

    sandbox.limit_files("");
    assert_eq!(sandbox.run_with_input(&format!("run {ON_DISK} -p x -n 1"), b"").code, None);
    assert!(matches!(&file_names(&sandbox)[..], [name] if name.contains("unfinished")));

    sandbox.limit_files("trap '' XFSZ;");
    let mut server = sandbox.serve(ON_DISK);
    assert!((0..3).all(|seed| ask(&server, seed) == (0, cold[seed as usize].clone())));
    std::process::Command::new("kill").arg(server.child.id().to_string()).status().unwrap();
    assert!(server.child.wait().unwrap().success());
    assert_eq!(server.stop().iter().filter(|line| line.contains("could be saved")).count(), 1);
    assert_eq!(file_names(&sandbox), [""; 0]);
}

#[test]
fn servers_that_share_a_small_folder_and_are_killed_never_answer_otherwise() {
    let sandbox = Sandbox::new();
    let (cold, flags) =
        (cold_answers(&sandbox, 8), format!("{ON_DISK} --cache-disk 1 --cache-ram 1 -ub 64 -t 1"));
    let session = |first: u64| {
        let mut hits = 0;
        for restart in 0..6 {
            let server = sandbox.serve(&flags);
            for seed in (first..first + 4).map(|turn| (turn + 3 * restart) % 8) {
                let (reused, answer) = ask(&server, seed);
                assert_eq!(answer, cold[seed as usize]);
                hits += u64::from(reused > 0);
            }
        }
        hits
    };
    let hits = std::thread::scope(|scope| {
        [0, 1].map(|first| scope.spawn(move || session(first))).map(|thread| thread.join().unwrap())
    });
    // No server was asked the same thing twice.
    assert!(hits[0] + hits[1] > 0);
}
