//! Choosing a device. The tests that need a GPU take the one that `SHOHIN_TEST_DEVICE` names.

use serde_json::json;
use shohin_testkit::{TinyModel, tiny_bert};

use crate::embeddings::embed;
use crate::images::{answer, data_url, png};
use crate::support::Sandbox;

const RUN: &str = "run -m model.gguf --raw -p hello -n 12 -s 1 --ignore-eos";

#[test]
#[cfg_attr(target_os = "macos", ignore = "Metal cannot be hidden")]
fn with_no_driver_auto_is_the_cpu_and_a_named_device_is_an_error() {
    let mut sandbox = Sandbox::new();
    sandbox.variables.extend(
        ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "CUDA_VISIBLE_DEVICES"].map(|name| (name, "none".into())),
    );
    let auto = sandbox.succeed(&format!("{RUN} --device auto"));
    assert!(
        auto.stdout == sandbox.succeed(RUN).stdout && !auto.stderr.contains("warning"),
        "{}",
        auto.stderr
    );
    assert!(sandbox.succeed(&format!("{RUN} --device auto -ngl 99")).stderr.contains("no GPU is in use"));
    for name in ["cuda", "vulkan", "Vulkan1", "metal", "geforce"] {
        sandbox.assert_refused(&format!("{RUN} -dev {name}"), &["there is no device", "auto, cpu"]);
    }
    sandbox.assert_refused(&format!("{RUN} -dev cuda"), &["NVIDIA"]);
    sandbox.assert_refused(&format!("{RUN} -dev vulkan"), &["install"]);
    assert_eq!(sandbox.succeed("--list-devices").stdout.lines().count(), 1);
    let report = sandbox.succeed("doctor").stdout;
    assert!(
        report.contains(" GB/s") && report.ends_with("auto takes the CPU, since there is no GPU\n"),
        "{report}"
    );
}

#[test]
fn the_full_doctor_checks_the_promise_times_the_kernels_and_keeps_an_earlier_report() {
    let mut sandbox = Sandbox::new();
    sandbox.variables.extend(["VK_DRIVER_FILES", "CUDA_VISIBLE_DEVICES"].map(|name| (name, "none".into())));
    let printed = sandbox.succeed("doctor --full").stdout;
    for part in [
        "hybrid ternary, with drafts that are rejected: equal bits",
        "with one thread: equal bits",
        "DeltaNet",
        "% of the bandwidth",
    ] {
        assert!(printed.contains(part), "{printed} lacks {part}");
    }
    sandbox.assert_refused("doctor --full", &["shohin-report.txt exists", "--overwrite"]);
    assert_eq!(std::fs::read_to_string(sandbox.path("shohin-report.txt")).unwrap(), printed);
}

#[test]
fn bench_times_a_shape_with_no_file() {
    let sandbox = Sandbox::new();
    let report = sandbox.succeed("bench --shape 2b --type q1_0 --mtp -p 0 -n 2 --rows 3 -r 1 -o json");
    let rows: serde_json::Value = serde_json::from_str(&report.stdout).unwrap();
    assert_eq!(rows[0]["model_type"], "qwen35 1.88B Q1_0");
    assert!(!report.stderr.contains("warning"), "{}", report.stderr);
    sandbox.assert_refused("bench --shape 8b --mtp", &["only the hybrids"]);
}

#[test]
fn inspect_says_whether_a_model_fits_a_card() {
    let sandbox = Sandbox::new();
    for (flags, verdict) in
        [("1000 -c 300", "it fits, with a context of 300 tokens"), ("200", "it does not fit")]
    {
        let report = sandbox.succeed(&format!("inspect model.gguf --gpu-memory {flags}")).stdout;
        assert!(report.contains("of buffers, a margin of") && report.contains(verdict), "{report}");
    }
}

/// The sandbox's default device is then that GPU.
fn with_gpu() -> Sandbox {
    let (target, drafter) = TinyModel::narrow().gguf_and_drafter();
    let mut sandbox = Sandbox::with_model(&target);
    sandbox.write("drafter.gguf", drafter.to_bytes());
    let inherited =
        ["VK_DRIVER_FILES", "LD_LIBRARY_PATH", "LP_NUM_THREADS", "MESA_SHADER_CACHE_DIR", "XDG_RUNTIME_DIR"];
    sandbox
        .variables
        .extend(inherited.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))));
    sandbox.variables.push(("SHOHIN_DEVICE", std::env::var("SHOHIN_TEST_DEVICE").unwrap()));
    sandbox
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_is_checked_once_is_named_and_gives_one_answer_whatever_the_flags() {
    let (sandbox, api) = (with_gpu(), std::env::var("SHOHIN_TEST_DEVICE").unwrap());
    let first = sandbox.succeed(&format!("{RUN} --spec-type none"));
    assert!(
        first.stderr.contains("against the CPU") && !first.stderr.contains("warning"),
        "{}",
        first.stderr
    );
    for (flags, notice) in [
        ("-ngl 1 -ub 3", "all its 2 layers are on the GPU"),
        ("-md drafter.gguf --draft-min 2", "drafts accepted"),
        ("-md drafter.gguf --draft-min 2 -ngld 0", "KV a token; CPU"),
    ] {
        let again = sandbox.succeed(&format!("{RUN} {flags}"));
        assert!(again.stdout == first.stdout && again.stderr.contains(notice), "{flags}: {}", again.stderr);
        assert!(!again.stderr.contains("against the CPU"));
    }
    for (flags, device) in [("", api.as_str()), ("-ngl 0", "cpu")] {
        let server = sandbox.serve(&format!("-m model.gguf {flags}"));
        let answer = server.post("/v1/completions", &json!({"prompt": "hello", "max_tokens": 1}));
        assert!(answer["system_fingerprint"].as_str().unwrap().to_lowercase().contains(device), "{answer}");
    }
    assert!(sandbox.succeed("inspect model.gguf").stdout.contains("it fits"));
    let report = sandbox.succeed("doctor --full").stdout;
    for part in ["self-check, steps of any length: equal bits", "weights at 1.75 bits: equal bits"] {
        assert!(report.contains(part), "{report}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn embeddings_and_images_on_a_gpu_are_close_to_the_cpus_and_equal_in_any_batch() {
    let (sandbox, tiny) = (with_gpu(), TinyModel::narrow().hybrid());
    sandbox.write("bert.gguf", tiny_bert().to_bytes());
    let texts = vec!["a small tree".to_owned(), "tree ab ".repeat(40)];
    let [on_gpu, on_cpu] = ["", "-ngl 0"].map(|flags| sandbox.serve(&format!("-m bert.gguf {flags}")));
    let vectors = embed(&on_gpu, texts.clone());
    assert_eq!(vectors[1..], embed(&on_gpu, texts[1].as_str()));
    for (found, expected) in vectors.iter().zip(embed(&on_cpu, texts)) {
        let cosine: f32 = found.iter().zip(expected).map(|(a, b)| a * b).sum();
        assert!(cosine > 0.999, "{cosine}");
    }

    sandbox.write("seer.gguf", tiny.gguf_for_images().to_bytes());
    sandbox.write("mmproj-seer.gguf", tiny.projector().to_bytes());
    let see =
        |flags: &str, seed| answer(&sandbox.serve(&format!("-m seer.gguf {flags}")), &data_url(&png(seed)));
    let on_gpu = see("", 1);
    assert_eq!(see("-ub 7", 1), on_gpu);
    let logprob = |answer: &serde_json::Value| answer["logprobs"]["content"][0]["logprob"].as_f64().unwrap();
    let [other_device, other_image] =
        [1, 2].map(|seed| (logprob(&see("--no-mmproj-offload", seed)) - logprob(&on_gpu)).abs());
    assert!(other_device < 0.02 && other_device < other_image / 3.0, "{other_device}, {other_image}");
}
