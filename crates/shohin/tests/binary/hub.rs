//! `-hf`, `pull` and the default model.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use sha2::Digest;
use shohin_formats::BlockType;
use shohin_testkit::{TinyModel, checkpoint};

use crate::mock_hub::{COMMIT, MockHub, hex};
use crate::support::Sandbox;

const BONSAI: &str = "prism-ml/Ternary-Bonsai-1.7B-gguf";
const SMOLLM: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
const FILE: &str = "Ternary-Bonsai-1.7B-PQ2_0.gguf";

fn model() -> Vec<u8> {
    TinyModel::new(BlockType::PQ2_0).gguf().to_bytes()
}

fn connect(hub: MockHub) -> (MockHub, Sandbox) {
    let mut sandbox = Sandbox::new();
    sandbox.use_hub(hub.url());
    (hub, sandbox)
}

fn bonsai_hub() -> (MockHub, Sandbox) {
    let others = [
        "README.md",
        "Ternary-Bonsai-1.7B-F16.gguf",
        "Ternary-Bonsai-1.7B-Q2_0.gguf",
        "Ternary-Bonsai-1.7B-Q2_0_g64.gguf",
    ];
    let files =
        others.map(|name| (name.to_owned(), name.into())).into_iter().chain([(FILE.to_owned(), model())]);
    connect(MockHub::start(BONSAI, files.collect()))
}

fn cached(sandbox: &Sandbox, path: &str) -> PathBuf {
    sandbox.path("hf/hub/models--prism-ml--Ternary-Bonsai-1.7B-gguf").join(path)
}

fn blob(sandbox: &Sandbox) -> PathBuf {
    cached(sandbox, "blobs").join(hex(&sha2::Sha256::digest(model())))
}

fn offsets(hub: &MockHub) -> Vec<usize> {
    hub.state().downloads.drain(..).map(|(_, from, _)| from).collect()
}

#[test]
fn bare_serve_fetches_bonsai_once_into_the_standard_cache() {
    let (hub, sandbox) = bonsai_hub();
    for _ in 0..2 {
        let body = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1});
        assert_eq!(
            sandbox.serve("").post("/v1/chat/completions", &body)["model"],
            FILE.trim_end_matches(".gguf")
        );
    }
    assert_eq!(hub.state().downloads, [(FILE.to_owned(), 0, false)]);
    assert_eq!(fs::read_to_string(cached(&sandbox, "refs/main")).unwrap(), COMMIT);
    let entry = cached(&sandbox, &format!("snapshots/{COMMIT}/{FILE}"));
    // Most users of Windows may not make links.
    #[cfg(unix)]
    assert_eq!(entry.canonicalize().unwrap(), blob(&sandbox).canonicalize().unwrap());
    assert_eq!(PathBuf::from(sandbox.succeed("pull").stdout.trim()), entry);
}

#[cfg(unix)]
#[test]
fn path_variables_are_expanded_and_the_token_file_is_read() {
    let (hub, mut sandbox) = bonsai_hub();
    hub.state().required_token = Some("secret".to_owned());
    sandbox.write("home/keys/hub", "\u{feff}secret\r\n");
    let home = sandbox.path("home").display().to_string();
    sandbox.variables.extend([
        ("HOME", home),
        ("HF_HOME", "~/hf".into()),
        ("HF_TOKEN_PATH", "${HOME}/keys/hub".into()),
    ]);
    let path = PathBuf::from(sandbox.succeed(&format!("pull {BONSAI}")).stdout.trim());
    assert!(path.starts_with(sandbox.path("home/hf/hub")) && !sandbox.path("~").exists(), "{path:?}");
}

#[test]
fn the_proxy_is_the_one_that_curl_would_take_and_is_never_passed_over() {
    use std::io::Read;

    let (_hub, mut sandbox) = bonsai_hub();
    let [plain, socks] = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    // Returns the first byte that the client sends to `proxy`, which then hangs up.
    let greeting = |sandbox: &Sandbox, proxy: &std::net::TcpListener| {
        let child = sandbox.spawn(&format!("pull {BONSAI}"));
        let mut first = [0];
        proxy.accept().unwrap().0.read_exact(&mut first).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(
            !output.status.success()
                && String::from_utf8_lossy(&output.stderr).contains("by way of the proxy")
        );
        first[0]
    };
    sandbox.variables.push(("all_proxy", format!("socks5://{}", socks.local_addr().unwrap())));
    assert_eq!(greeting(&sandbox, &socks), 5);
    sandbox.variables.push(("http_proxy", plain.local_addr().unwrap().to_string()));
    assert_eq!(greeting(&sandbox, &plain), b'C');
    sandbox.variables.push(("http_proxy", "ftp://127.0.0.1:1".to_owned()));
    sandbox.assert_refused("pull", &["http_proxy"]);
    sandbox.variables.push(("no_proxy", "127.0.0.0/8".to_owned()));
    sandbox.succeed(&format!("pull {BONSAI}"));
}

#[test]
fn the_cache_works_without_links() {
    let (hub, mut sandbox) = bonsai_hub();
    sandbox.variables.push(("HF_HUB_DISABLE_SYMLINKS", "1".to_owned()));
    let entry = cached(&sandbox, &format!("snapshots/{COMMIT}/{FILE}"));
    for _ in 0..2 {
        assert_eq!(PathBuf::from(sandbox.succeed("pull").stdout.trim()), entry);
    }
    assert!(!entry.is_symlink() && !blob(&sandbox).exists() && fs::read(&entry).unwrap() == model());
    assert_eq!(offsets(&hub), [0]);
}

#[test]
fn only_the_default_model_is_ever_swapped() {
    let (_hub, sandbox) =
        connect(MockHub::start(SMOLLM, checkpoint::folder(&TinyModel::new(BlockType::F32))));
    let server = sandbox.serve("");
    let notices: Vec<_> = server.log.lines().filter(|line| line.contains(BONSAI)).collect();
    assert!(matches!(notices[..], [line] if line.contains("403") && line.contains(SMOLLM)), "{}", server.log);
    assert!(server.call("/v1/models", None).1.contains(SMOLLM));
    sandbox.assert_refused(&format!("serve --port 0 -hf {BONSAI}"), &[BONSAI, "403", "HF_TOKEN"]);
}

#[test]
fn tags_and_exact_names_choose_the_file() {
    let (_hub, sandbox) = bonsai_hub();
    assert!(sandbox.succeed(&format!("pull {BONSAI}:q2_0")).stdout.ends_with("-Q2_0.gguf\n"));
    assert!(
        sandbox
            .succeed(&format!("pull -hf {BONSAI} -hff Ternary-Bonsai-1.7B-F16.gguf"))
            .stdout
            .ends_with("-F16.gguf\n")
    );
    sandbox.assert_refused(&format!("pull {BONSAI}:Q4_K_M"), &["Q4_K_M", "choose one of", FILE]);
    assert!(sandbox.succeed(&format!("pull {BONSAI}:1.7B")).stderr.contains("no file's name ends in"));
    sandbox.assert_refused("pull ../outside", &["OWNER/REPO"]);
}

#[test]
fn a_cut_download_resumes_at_once_and_in_a_later_run() {
    let (hub, sandbox) = bonsai_hub();
    hub.state().cuts = vec![1000, 2000, 0, 0, 0];
    sandbox.assert_refused("pull", &["run again to resume"]);
    assert_eq!(offsets(&hub), [0, 1000, 3000, 3000, 3000]);
    sandbox.assert_refused(&format!("pull {BONSAI} --offline"), &["not in the cache"]);

    assert!(sandbox.succeed(&format!("pull {BONSAI}")).stderr.contains("resuming"));
    assert_eq!(offsets(&hub), [3000]);
    assert!(fs::read(blob(&sandbox)).unwrap() == model());
}

#[test]
fn an_update_that_breaks_off_leaves_the_cached_copy_in_use() {
    let (hub, sandbox) = bonsai_hub();
    let old = cached(&sandbox, &format!("snapshots/{}/{FILE}", "a".repeat(40)));
    sandbox.write(&old, "an earlier version");
    hub.state().cuts = vec![0, 0, 0];
    let outcome = sandbox.succeed("pull");
    assert!(Path::new(outcome.stdout.trim()) == old && outcome.stderr.contains("the cached copy"));
}

#[test]
fn a_server_that_cannot_resume_starts_the_file_again() {
    let (hub, sandbox) = bonsai_hub();
    hub.state().ignores_ranges = true;
    hub.state().cuts = vec![1000];
    sandbox.succeed("pull");
    assert!(fs::read(blob(&sandbox)).unwrap() == model());
}

#[test]
fn a_mirror_that_lists_only_the_branch_is_used_with_a_warning() {
    let (hub, sandbox) = bonsai_hub();
    hub.state().lists_only_the_branch = true;
    assert!(sandbox.succeed(&format!("pull {BONSAI}")).stderr.contains("so using that of main"));
    assert!(fs::read(blob(&sandbox)).unwrap() == model());
}

#[test]
fn wrong_bytes_never_reach_the_cache() {
    let (hub, sandbox) = bonsai_hub();
    hub.state().corrupts = true;
    sandbox.assert_refused("pull", &[FILE, "checksum"]);
    assert_eq!(fs::read_dir(cached(&sandbox, "blobs")).unwrap().count(), 0);

    hub.state().corrupts = false;
    sandbox.write(blob(&sandbox).with_extension("downloadInProgress"), "not the start of the file");
    sandbox.succeed("pull");
    assert_eq!(offsets(&hub), [0, 25, 0]);
    assert!(fs::read(blob(&sandbox)).unwrap() == model());
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_where_it_redirects() {
    // Another port of the hub's host, and then another host.
    for host in ["127.0.0.1", "localhost"] {
        let (hub, mut sandbox) = bonsai_hub();
        let elsewhere = hub.state().storage_url.replace("127.0.0.1", host);
        hub.state().storage_url = elsewhere;
        hub.state().required_token = Some("secret".into());
        sandbox.assert_refused(&format!("pull {BONSAI}"), &["401", "HF_TOKEN"]);
        sandbox.variables.push(("HF_TOKEN", "secret".into()));
        sandbox.succeed(&format!("pull {BONSAI}"));
        assert_eq!(hub.state().downloads, [(FILE.to_owned(), 0, false)]);
    }
}

#[test]
fn a_short_rate_limit_is_waited_out_and_a_long_one_swaps_no_model() {
    let (hub, sandbox) = bonsai_hub();
    let long =
        Some("Retry-After: Fri, 31 Dec 2027 23:59:59 GMT\r\nRateLimit: \"api\";r=0;t=280, \"pages\";r=9;t=1");
    hub.state().limits = vec![long];
    sandbox.assert_refused("pull", &["429", "in 280 s", "HF_TOKEN"]);

    // Rate-limit the second page of the listing, and the download after its two redirects.
    hub.state().limits = vec![None, None, Some("Retry-After: 1"), None, None, None, Some("Server: silent")];
    assert_eq!(sandbox.succeed("pull").stderr.matches("waiting 1 s").count(), 2);
    assert!(fs::read(blob(&sandbox)).unwrap() == model());

    hub.state().limits = vec![long];
    assert!(sandbox.succeed("pull").stderr.contains("limiting requests, so using the cached copy"));
}

#[cfg(unix)]
#[test]
fn a_download_that_is_killed_is_not_used_and_is_resumed() {
    let (hub, mut sandbox) = bonsai_hub();
    sandbox.limit_files("");
    assert_eq!(sandbox.run_with_input("pull", b"").code, None);
    sandbox.launcher.clear();
    sandbox.assert_refused(&format!("pull {BONSAI} --offline"), &["not in the cache"]);
    sandbox.succeed("pull");
    assert!(matches!(offsets(&hub)[..], [0, (1..)]) && fs::read(blob(&sandbox)).unwrap() == model());
}

#[test]
fn a_cached_model_runs_offline_or_with_the_hub_gone() {
    let (hub, sandbox) = bonsai_hub();
    let path = sandbox.succeed("pull").stdout;
    hub.state().repo = "someone/else".into();
    let offline = sandbox.succeed("pull --offline");
    assert_eq!((&offline.stdout, offline.stderr.as_str()), (&path, ""));
    let refused = sandbox.succeed(&format!("pull {BONSAI}:PQ2_0"));
    assert!(refused.stdout == path && refused.stderr.contains("using the cached copy"));
}
