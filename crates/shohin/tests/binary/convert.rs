//! `convert` and `quantize`, and the old and split files that they take.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use shohin_formats::BlockType::{self, *};
use shohin_formats::{Metadata, ModelFile};
use shohin_testkit::{Family, GgufFile, RawTensor, TinyModel, checkpoint};

use crate::mock_hub::MockHub;
use crate::safetensors;
use crate::support::Sandbox;

type Tensors = BTreeMap<String, (BlockType, Vec<u8>)>;

fn tensors_of(file: &ModelFile) -> Tensors {
    let read = |(name, tensor): (&String, &shohin_formats::Tensor)| {
        let mut bytes = Vec::new();
        tensor.read_rows(0..tensor.rows(), &mut bytes).unwrap();
        (name.clone(), (tensor.block_type, bytes))
    };
    file.tensors.iter().map(read).collect()
}

fn tensors(sandbox: &Sandbox, name: &str) -> Tensors {
    tensors_of(&ModelFile::open(&sandbox.path(name)).unwrap())
}

fn probabilities(sandbox: &Sandbox, flags: &str) -> Value {
    let body = json!({"prompt": "hello the world", "n_predict": 4, "seed": 1, "n_probs": 9});
    sandbox.serve(flags).post("/completion", &body)["completion_probabilities"].take()
}

fn names_in(sandbox: &Sandbox) -> Vec<String> {
    let mut names = Vec::from_iter(
        fs::read_dir(sandbox.path(""))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    names.sort();
    names
}

/// Converts every tensor to F32.
fn unpacked(mut file: GgufFile) -> GgufFile {
    let stored = tensors_of(&file.open().unwrap());
    for tensor in &mut file.tensors {
        let (kind, bytes) = &stored[&tensor.name];
        tensor.type_id = F32.id();
        tensor.data = kind.decode(bytes).into_iter().flat_map(f32::to_le_bytes).collect();
    }
    file
}

/// A sandbox with the tiny model as `model.gguf`, and a checkpoint of `weights` in `folder`.
fn with_checkpoint(tiny: &TinyModel, weights: &[RawTensor]) -> Sandbox {
    let sandbox = safetensors::sandbox_with_folder(&TinyModel { types: vec![F32], ..tiny.clone() });
    sandbox.write("model.gguf", tiny.gguf().to_bytes());
    sandbox.write("folder/model-1.safetensors", checkpoint::shard(tiny, &weights[..9]));
    sandbox.write("folder/model-2.safetensors", checkpoint::shard(tiny, &weights[9..]));
    sandbox
}

#[test]
fn ternary_packings_convert_to_each_other_byte_for_byte() {
    let sandbox = Sandbox::new();
    for from in [Q2_0, Q2_0_G128, TQ2_0_G128, PQ2_0, PTQ1_0] {
        sandbox.write("in.gguf", TinyModel::new(from).gguf().to_bytes());
        for to in [Q2_0, PQ2_0, PTQ1_0] {
            sandbox.succeed(&format!("quantize in.gguf out.gguf {to} --overwrite"));
            assert!(
                tensors(&sandbox, "out.gguf") == tensors_of(&TinyModel::new(to).gguf().open().unwrap()),
                "{from} to {to}"
            );
        }
        sandbox.succeed("convert in.gguf -o out.gguf --overwrite");
        assert!(tensors(&sandbox, "out.gguf") == tensors(&sandbox, "model.gguf"), "{from}");
    }
    assert_eq!(probabilities(&sandbox, "-m out.gguf"), probabilities(&sandbox, "-m model.gguf"));
}

#[test]
fn unpacked_weights_are_recognised_by_convert_and_by_loading() {
    for kind in [Q2_0, Q1_0] {
        let tiny = TinyModel { tied_head: false, ..TinyModel::new(kind) };
        let sandbox = with_checkpoint(&tiny, &unpacked(tiny.gguf()).tensors);
        assert!(sandbox.succeed("convert folder -o out.gguf").stderr.contains(&format!("{kind}, verified")));
        assert!(tensors(&sandbox, "out.gguf") == tensors(&sandbox, "model.gguf"));
        let [folder, converted, original] =
            ["-m folder", "-m out.gguf", "-m model.gguf"].map(|flags| probabilities(&sandbox, flags));
        assert!(folder == original && converted == original);
    }
}

#[test]
fn lossy_conversion_is_refused_and_leaves_no_file_unless_forced() {
    let tiny = TinyModel::new(Q2_0);
    let before = ["folder", "model.gguf"];
    let mut nearly = unpacked(tiny.gguf());
    // The odd weight is in a row that `convert` does not sample.
    nearly.tensor("blk.1.ffn_up.weight").data[4 * 3 * tiny.width..][..4]
        .copy_from_slice(&1e-4f32.to_le_bytes());
    for (weights, words) in
        [(nearly, "blk.1.ffn_up.weight is not ternary"), (TinyModel::new(F32).gguf(), "is not ternary")]
    {
        let sandbox = with_checkpoint(&tiny, &weights.tensors);
        sandbox.assert_refused("convert folder -o out.gguf --type pq2_0", &[words, "--force"]);
        sandbox.assert_refused("quantize model.gguf out.gguf q1_0", &["is not binary"]);
        assert_eq!(names_in(&sandbox), before);
        sandbox.succeed("convert folder -o out.gguf --type pq2_0 --force");
        assert!(sandbox.succeed("run -m out.gguf -p x -n 1").stderr.contains("PQ2_0"));
    }

    let sandbox = Sandbox::new();
    let mut file = tiny.gguf();
    file.tensor("blk.0.attn_q.weight").data[18] ^= 1;
    sandbox.write("unpaired.gguf", file.to_bytes());
    sandbox.assert_refused("quantize unpaired.gguf out.gguf pq2_0", &["attn_q", "every 128 weights"]);
    let mut file = tiny.gguf();
    file.tensor("blk.0.attn_q.weight").data[2] = 0xff;
    sandbox.write("twos.gguf", file.to_bytes());
    sandbox.succeed("quantize twos.gguf out.gguf pq2_0");
    sandbox.assert_refused("quantize twos.gguf other.gguf ptq1_0", &["attn_q", "not ternary"]);
}

#[test]
fn existing_outputs_and_inconsistent_checkpoints_are_refused() {
    let sandbox = safetensors::sandbox_with_folder(&TinyModel::new(F32));
    sandbox.assert_refused("convert folder -o model.gguf", &["exists", "--overwrite"]);
    sandbox.assert_refused("convert folder -o nowhere/out.gguf", &["cannot write"]);
    sandbox.succeed("quantize model.gguf model.gguf q8_0 --overwrite");
    sandbox.succeed("run -m model.gguf -p x -n 1");

    let config = fs::read_to_string(sandbox.path("folder/config.json")).unwrap();
    for (from, to, words) in [
        ("layers\":2", "layers\":3", "blk.2.attn_norm.weight"),
        ("layers\":2", "layers\":1", "blk.1."),
        ("size\":512", "size\":256", "shape"),
        ("embeddings\":true", "embeddings\":false", "lm_head"),
    ] {
        sandbox.write("folder/config.json", config.replace(from, to));
        sandbox.assert_refused("convert folder -o out.gguf", &[words]);
    }
    let utf16 = |text: String| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let config = config.trim_start_matches('\u{feff}');
    sandbox.write("folder/config.json", utf16(config.to_owned()));
    sandbox.assert_refused("convert folder -o out.gguf", &["config.json", "byte-order mark", "as UTF-8"]);
    sandbox.write("folder/config.json", utf16(format!("\u{feff}{}", config.replace(',', ",\r\n"))));
    sandbox.succeed("convert folder -o out.gguf");
    fs::remove_file(sandbox.path("folder/model-2.safetensors")).unwrap();
    sandbox.assert_refused("convert folder -o other.gguf", &["model-2.safetensors", "missing"]);
    assert_eq!(names_in(&sandbox), ["folder", "model.gguf", "out.gguf"]);
}

#[test]
fn a_hybrid_keeps_its_gates_and_its_mtp_block_when_it_is_repacked() {
    let tiny = TinyModel { mtp: true, rotation: Some(128), ..TinyModel::narrow().hybrid() };
    let mut file = tiny.gguf();
    let mut floats = TinyModel { types: vec![BF16], ..tiny.clone() }.gguf();
    for name in ["blk.0.ssm_alpha.weight", "blk.2.ffn_up.weight"] {
        *file.tensor(name) = floats.tensor(name).clone();
    }
    let sandbox = Sandbox::with_model(&file);
    assert!(
        sandbox.succeed("quantize model.gguf out.gguf ptq1_0").stderr.contains("blk.2.ffn_up.weight cannot")
    );
    let types = ["blk.0.ssm_alpha.weight", "blk.0.ssm_beta.weight", "blk.2.ffn_up.weight"]
        .map(|name| tensors(&sandbox, "out.gguf")[name].0);
    assert_eq!(types, [BF16, PTQ1_0, BF16]);
    assert_eq!(probabilities(&sandbox, "-m out.gguf"), probabilities(&sandbox, "-m model.gguf"));
}

#[test]
fn an_old_drafter_becomes_the_current_one() {
    let tiny = TinyModel { types: vec![F32], ..TinyModel::narrow() };
    let sandbox = Sandbox::with_model(&TinyModel::narrow().gguf());
    for family in [Family::Dflash, Family::Dspark] {
        sandbox.write("old.gguf", tiny.old_dflash(family).to_bytes());
        let report = sandbox.succeed("inspect old.gguf --tensors").stdout;
        assert!(
            report.contains("hidden_norm.weight") && !report.contains("architecture = \"dflash\""),
            "{report}"
        );
        sandbox.succeed("convert old.gguf -o new.gguf --overwrite --match-vocab model.gguf");
        let new = ModelFile::open(&sandbox.path("new.gguf")).unwrap();
        let current = tiny.dflash(family).open().unwrap();
        assert!(tensors_of(&new) == tensors_of(&current));
        let keys: BTreeMap<_, _> = new.metadata.iter().collect();
        assert!(current.metadata.iter().all(|(key, value)| keys.get(key) == Some(&value)), "{keys:?}");
        assert_eq!(keys.contains_key("dflash.attention.causal"), family == Family::Dspark);
        sandbox.succeed("quantize new.gguf small.gguf q4_1 --overwrite");
        sandbox.succeed("run -m model.gguf -md small.gguf -p x -n 9 --spec-draft-n-min 2");
    }
}

#[test]
fn match_vocab_truncates_or_pads_the_drafter() {
    let tiny = TinyModel { types: vec![F32], ..TinyModel::narrow() };
    let sandbox = Sandbox::with_model(&tiny.gguf());
    let exact = tensors_of(&tiny.gguf().open().unwrap());
    for rows in [TinyModel::VOCABULARY + 30, TinyModel::VOCABULARY - 1] {
        let mut file = tiny.gguf();
        for name in ["token_embd.weight", "output.weight"] {
            file.tensor(name).dims[1] = rows;
            file.tensor(name).data.resize(4 * rows * tiny.width, 0x3c);
        }
        sandbox.write("drafter.gguf", file.to_bytes());
        sandbox.succeed("convert drafter.gguf -o out.gguf --overwrite --match-vocab model.gguf");
        let mut expected = exact.clone();
        for name in ["token_embd.weight", "output.weight"] {
            expected
                .get_mut(name)
                .unwrap()
                .1
                .iter_mut()
                .skip(4 * rows * tiny.width)
                .for_each(|byte| *byte = 0);
        }
        assert!(tensors(&sandbox, "out.gguf") == expected);
    }
    let mut other = tiny.gguf();
    let mut tokens: Vec<&str> = other.metadata.require("tokenizer.ggml.tokens").unwrap();
    tokens[264] = "<other>";
    let tokens: shohin_formats::Value = tokens.into();
    other.metadata.insert("tokenizer.ggml.tokens", tokens);
    sandbox.write("other.gguf", other.to_bytes());
    sandbox.assert_refused("convert other.gguf -o new.gguf --match-vocab model.gguf", &["token 264"]);
}

/// The model as OxiBonsai's converter writes it: with `llm.` keys, a second copy of the embedding, and no tokenizer,
/// template, YaRN keys or padding.
fn as_oxibonsai_writes_it(tiny: &TinyModel) -> GgufFile {
    let mut file = TinyModel { types: vec![TQ2_0_G128], ..tiny.clone() }.gguf();
    let mut metadata = Metadata::default();
    let is_kept = |key: &&str| !key.starts_with("rope.scaling") && !key.ends_with("key_length");
    for (key, value) in file
        .metadata
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix("qwen3.").filter(is_kept)?, value)))
    {
        metadata.insert(format!("llm.{key}"), value.clone());
    }
    metadata.insert("general.architecture", "qwen3");
    metadata.insert("general.quantization_version", "TQ2_0_G128");
    let head = RawTensor { name: "output.weight".to_owned(), ..file.tensor("token_embd.weight").clone() };
    file.tensors.push(head);
    GgufFile { metadata, unpadded: true, ..file }
}

#[test]
fn oxibonsai_files_run_with_a_warning_and_convert_to_standard_ones() {
    let tiny = TinyModel { head_size: 128, ..TinyModel::new(Q2_0) };
    let sandbox = Sandbox::with_model(&tiny.gguf());
    sandbox.write("oxi/model.gguf", as_oxibonsai_writes_it(&tiny).to_bytes());
    let log = sandbox.run_with_input("run -m oxi/model.gguf -p x", b"").stderr;
    assert!(
        ["heads of 128", "YaRN by 4 from 128", "ChatML", "--tokenizer"].iter().all(|word| log.contains(word)),
        "{log}"
    );

    sandbox.write("elsewhere/vocabulary", checkpoint::tokenizer(&tiny.gguf()).to_string());
    let expected = probabilities(&sandbox, "-m model.gguf");
    assert_eq!(probabilities(&sandbox, "-m oxi/model.gguf --tokenizer elsewhere/vocabulary"), expected);
    fs::rename(sandbox.path("elsewhere/vocabulary"), sandbox.path("oxi/tokenizer.json")).unwrap();
    assert_eq!(probabilities(&sandbox, "--model oxi/model.gguf"), expected);

    sandbox.succeed("convert oxi/model.gguf -o out.gguf");
    assert!(tensors(&sandbox, "out.gguf") == tensors(&sandbox, "model.gguf"));
    assert!(!sandbox.succeed("inspect out.gguf").stdout.contains("llm."));
    assert_eq!(probabilities(&sandbox, "-m out.gguf"), expected);
}

fn parts(file: &GgufFile, count: usize) -> Vec<(String, Vec<u8>)> {
    let part = |(index, tensors): (usize, &[RawTensor])| {
        let mut metadata = if index == 0 { file.metadata.clone() } else { Metadata::default() };
        for (key, value) in [("no", index), ("count", count), ("tensors.count", file.tensors.len())] {
            metadata.insert(format!("split.{key}"), value);
        }
        let bytes = GgufFile { metadata, tensors: tensors.to_vec(), unpadded: false }.to_bytes();
        (format!("M-Q2_0-{:05}-of-{count:05}.gguf", index + 1), bytes)
    };
    file.tensors.chunks(file.tensors.len().div_ceil(count)).enumerate().map(part).collect()
}

#[test]
fn a_split_model_loads_by_any_part_and_its_parts_are_fetched_at_once() {
    let mut sandbox = Sandbox::new();
    let parts = parts(&TinyModel::new(Q2_0).gguf(), 3);
    let expected = probabilities(&sandbox, "-m model.gguf");
    parts.iter().for_each(|(name, bytes)| sandbox.write(name, bytes));
    assert_eq!(probabilities(&sandbox, &format!("-m {}", parts[1].0)), expected);
    sandbox.succeed(&format!("convert {} -o whole.gguf", parts[0].0));
    assert_eq!(probabilities(&sandbox, "-m whole.gguf"), expected);
    sandbox.write(&parts[2].0, &parts[1].1);
    sandbox.assert_refused(&format!("run -m {} -p x", parts[0].0), &["is not part 3"]);
    fs::remove_file(sandbox.path(&parts[2].0)).unwrap();
    sandbox.assert_refused(&format!("run -m {} -p x", parts[0].0), &[&parts[2].0, "missing"]);

    let hub = MockHub::start("o/split", parts);
    hub.state().awaited_downloads = 3;
    sandbox.use_hub(hub.url());
    assert!(!sandbox.succeed("pull o/split:Q2_0").stderr.contains("warning"));
    assert_eq!(probabilities(&sandbox, "-hf o/split --offline"), expected);
}

#[test]
fn a_repository_is_converted_by_its_name() {
    let tiny = TinyModel::new(F32);
    let mut sandbox = Sandbox::with_model(&tiny.gguf());
    let hub = MockHub::start("o/r", checkpoint::folder(&tiny));
    sandbox.use_hub(hub.url());
    sandbox.succeed("convert o/r -o out.gguf");
    assert!(tensors(&sandbox, "out.gguf") == tensors(&sandbox, "model.gguf"));
    assert_eq!(hub.state().downloads.last().unwrap().0, "config.json");
}

#[cfg(unix)]
#[test]
fn a_conversion_that_is_killed_leaves_the_old_file_and_no_new_model() {
    let mut sandbox = Sandbox::new();
    sandbox.write("out.gguf", "the old one");
    sandbox.limit_files("");
    assert_eq!(sandbox.run_with_input("quantize model.gguf out.gguf pq2_0 --overwrite", b"").code, None);
    assert_eq!(std::fs::read(sandbox.path("out.gguf")).unwrap(), b"the old one");
    let unfinished = names_in(&sandbox).into_iter().find(|name| name.ends_with(".unfinished")).unwrap();
    sandbox.launcher.clear();
    sandbox.assert_refused(&format!("run -m {unfinished} -p hi"), &[]);
}

#[cfg(unix)]
#[test]
fn a_signal_to_stop_removes_the_unfinished_file_and_nohup_still_works() {
    use crate::support::{send_signal, wait_until};

    // If the tests run under `nohup`, their children would ignore SIGHUP too. A handler is not inherited.
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Default::default()).unwrap();
    for (setting, signal, status) in [("true", "HUP", 130), ("true", "TERM", 130), ("trap '' HUP", "HUP", 1)]
    {
        // The conversion blocks on a hub that never replies, and fails when the hub hangs up.
        let hub = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sandbox = Sandbox::new();
        sandbox.use_hub(format!("http://{}", hub.local_addr().unwrap()));
        sandbox.launch_after(setting);
        let mut child = sandbox.spawn("convert some/model -o out.gguf");
        let has_unfinished = || names_in(&sandbox).iter().any(|name| name.ends_with(".unfinished"));
        wait_until(has_unfinished);
        let connection = hub.accept().unwrap();
        send_signal(&child, signal);
        if status == 1 {
            std::thread::sleep(std::time::Duration::from_millis(200));
            drop((connection, hub));
        }
        assert_eq!(child.wait().unwrap().code(), Some(status), "{setting}, {signal}");
        assert!(!has_unfinished());
    }
}
