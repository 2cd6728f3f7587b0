//! Each kind of bad model gets one line that names the cause and the fix.

use shohin_formats::{BlockType, Value};
use shohin_testkit::{GgufFile, TinyModel};

use crate::support::Sandbox;

const RUN: &str = "run -m model.gguf -p hi -n 1";

#[track_caller]
fn assert_refused(damage: impl FnOnce(&mut GgufFile), words: &[&str]) {
    let mut file = TinyModel::new(BlockType::PQ2_0).gguf();
    damage(&mut file);
    Sandbox::with_model(&file).assert_refused(RUN, words);
}

fn set(key: &str, value: impl Into<Value>) -> impl FnOnce(&mut GgufFile) {
    move |file| _ = file.metadata.insert(key, value)
}

#[test]
fn failed_downloads_are_recognised() {
    let sandbox = Sandbox::new();
    let whole = std::fs::read(sandbox.path("model.gguf")).unwrap();
    let cases: [(&[u8], &[&str]); 6] = [
        (&whole[..whole.len() / 2], &["model.gguf", "cut short", "download it again"]),
        (&whole[..300], &["cut short", "header"]),
        (b"", &["empty"]),
        (b"\n<!DOCTYPE html><html><body>Sign in</body></html>", &["HTML page", "/resolve/"]),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
            &["LFS pointer", "git lfs pull"],
        ),
        (b"PK\x03\x04 and so on", &["not a GGUF"]),
    ];
    for (bytes, words) in cases {
        sandbox.write("model.gguf", bytes);
        sandbox.assert_refused(RUN, words);
        sandbox.assert_refused("inspect model.gguf", words);
    }
    sandbox.assert_refused("run -m elsewhere.gguf -p hi", &["elsewhere.gguf", "check the path", "-hf"]);
}

#[test]
fn bad_tensors_are_refused() {
    let name = "blk.1.ffn_up.weight";
    assert_refused(|file| file.tensor(name).type_id = 199, &[name, "type 199", "PQ2_0 (142)"]);
    assert_refused(|file| file.tensor(name).type_id = 16, &[name, "IQ2_XXS"]);
    assert_refused(|file| file.tensors.retain(|tensor| tensor.name != name), &[name, "missing"]);
    assert_refused(|file| file.tensor(name).dims.reverse(), &[name, "[512, 256]", "[256, 512]"]);
    assert_refused(|file| file.tensor(name).dims[0] = 200, &[name, "blocks of 128"]);
    assert_refused(|file| file.tensor(name).data[35] = 0x7e, &[name, "NaN", "scale"]);
    assert_refused(
        |file| file.tensor("output_norm.weight").data[..4].fill(0xff),
        &["output_norm.weight", "NaN"],
    );
    assert_refused(
        |file| file.add("blk.0.attn_q.bias", &[256], BlockType::F32, vec![0; 1024]),
        &["attn_q.bias", "no place"],
    );
}

#[test]
fn weights_that_overflow_give_an_error_and_not_noise() {
    let huge = 3e38f32.to_le_bytes().repeat(256);
    assert_refused(|file| file.tensor("blk.0.ffn_norm.weight").data = huge, &["not finite"]);
    // Here every value is finite, and only the sum of their squares is not.
    let large = 1e12f32.to_le_bytes().repeat(256);
    assert_refused(|file| file.tensor("blk.1.ffn_norm.weight").data = large, &["not finite"]);
}

#[test]
fn bad_metadata_is_refused() {
    assert_refused(set("qwen3.block_count", 2_000_000_000), &["blk.2.attn_norm.weight", "missing"]);
    assert_refused(set("qwen3.embedding_length", 2_000_000_000), &["token_embd.weight", "shape"]);
    assert_refused(set("qwen3.attention.head_count", 0), &["head_count", "above zero"]);
    assert_refused(set("qwen3.attention.head_count_kv", 3), &["cannot share"]);
    assert_refused(set("qwen3.context_length", "long"), &["context_length", "not a count"]);
    assert_refused(|file| _ = file.metadata.remove("qwen3.block_count"), &["qwen3.block_count", "missing"]);
}

#[test]
fn unsupported_features_are_refused() {
    assert_refused(set("general.architecture", "mamba"), &["mamba", "qwen3, llama or bert"]);
    assert_refused(set("qwen3.rope.scaling.type", "longrope"), &["longrope"]);
    assert_refused(set("qwen3.attention.sliding_window", 64), &["sliding_window is 64"]);
    assert_refused(set("tokenizer.ggml.pre", "falcon"), &["falcon"]);
    assert_refused(set("tokenizer.ggml.model", "rwkv"), &["rwkv"]);
}

#[test]
fn projectors_and_drafters_are_refused_as_models() {
    assert_refused(set("general.architecture", "clip"), &["vision projector", "model's own file"]);
    assert_refused(set("general.architecture", "dflash"), &["drafter", "model's own file"]);
    let only_an_mtp_block = |file: &mut GgufFile| {
        file.tensors.retain(|tensor| !tensor.name.starts_with("blk.0."));
        file.add("blk.1.nextn.enorm.weight", &[256], BlockType::F32, vec![0; 1024]);
    };
    assert_refused(only_an_mtp_block, &["drafter"]);
}

#[track_caller]
fn assert_hybrid_refused(damage: impl FnOnce(&mut GgufFile), words: &[&str]) {
    let mut file = TinyModel { rotation: Some(64), ..TinyModel::narrow().hybrid() }.gguf();
    damage(&mut file);
    Sandbox::with_model(&file).assert_refused(RUN, words);
}

#[test]
fn bad_hybrid_metadata_is_refused() {
    assert_hybrid_refused(set("qwen35.ssm.group_count", 3), &["4 DeltaNet value heads", "3 key heads"]);
    assert_hybrid_refused(set("qwen35.ssm.inner_size", 256), &["keys of 32", "not supported"]);
    assert_hybrid_refused(set("qwen35.ssm.conv_kernel", 2_000_000_000), &["ssm_conv1d", "shape"]);
    assert_hybrid_refused(
        set("qwen35.attention.recurrent_layers", vec![true]),
        &["recurrent_layers", "every block"],
    );
    assert_hybrid_refused(set("qwen35.full_attention_interval", 3), &["no attention block"]);
    assert_hybrid_refused(set("qwen35.nextn_predict_layers", 2), &["nextn_predict_layers is 2"]);
}

#[test]
fn bad_rotation_metadata_is_refused() {
    const UP: &str = "blk.0.ffn_up.weight";
    let signs = |count| Value::from(vec![1; count]);
    type Keys = Vec<(&'static str, Value)>;
    let cases: Vec<(Keys, &[&str])> = vec![
        (vec![("version", 3.into())], &["version", "3"]),
        (vec![("block_size", "64".into())], &["block_size", "not a count"]),
        (vec![("transform", "fourier".into())], &["transform", "fourier"]),
        (vec![("axis", "output".into())], &["axis", "output"]),
        (vec![("sign_mode", "seeded".into())], &["sign_mode", "seeded"]),
        (vec![("block_size", 0.into())], &["power of two"]),
        (vec![("block_size", 48.into())], &["power of two"]),
        (
            vec![("block_size", 256.into()), ("sign_mode", "identity".into())],
            &["does not divide the 128 columns"],
        ),
        (vec![("sign_widths", Value::Array(vec![]))], &["sign_widths is empty"]),
        (vec![("sign_widths", vec![128, 0].into())], &["sign_widths has 0"]),
        (vec![("sign_widths", vec![96, 32].into())], &["96", "blocks of 64"]),
        (vec![("sign_widths", vec![64, 64].into())], &["64 twice"]),
        (vec![("sign_widths", vec![64].into()), ("sign_values", signs(64))], &["lacks 128"]),
        (vec![("sign_values", vec![2; 128].into())], &["2", "not a sign"]),
        (vec![("sign_values", signs(127))], &["127 signs", "128"]),
        (vec![("weight_names", Value::Array(vec![]))], &["weight_names is empty"]),
        (vec![("weight_names", vec![UP, UP].into())], &[UP, "twice"]),
        (vec![("weight_names", vec!["token_embd.weight"].into())], &["token_embd.weight", "twice"]),
        (vec![("weight_names", vec!["blk.9.ffn_up.weight"].into())], &["blk.9", "no such tensor"]),
        (vec![("weight_names", vec!["blk.0.ssm_alpha.weight"].into())], &["ssm_alpha", "cannot be rotated"]),
        (
            vec![("weight_names", vec![UP].into()), ("inverse_weight_names", vec!["output.weight"].into())],
            &["may have only"],
        ),
        (vec![("version", 2.into())], &["tied_output", "version 2"]),
        (vec![("tied_output", true.into())], &["tied_output", "version 2"]),
        (vec![("version", 2.into()), ("tied_output", true.into())], &["there is an output.weight"]),
    ];
    for (keys, words) in cases {
        let set_all = |file: &mut GgufFile| {
            keys.into_iter().for_each(|(key, value)| set(&format!("prism.hadamard.{key}"), value)(file))
        };
        assert_hybrid_refused(set_all, words);
    }
    for key in ["version", "block_size", "transform", "axis", "sign_mode", "sign_values", "weight_names"] {
        assert_hybrid_refused(
            |file| _ = file.metadata.remove(&format!("prism.hadamard.{key}")),
            &[key, "missing"],
        );
    }

    let tied = TinyModel { rotation: Some(64), tied_head: true, ..TinyModel::narrow() }.gguf();
    let mut unlisted = tied.clone();
    let mut undeclared = tied;
    unlisted.metadata.remove("prism.hadamard.inverse_weight_names");
    Sandbox::with_model(&unlisted).assert_refused(RUN, &["tied_output", "not listed"]);
    undeclared.metadata.remove("prism.hadamard.tied_output");
    undeclared.metadata.insert("prism.hadamard.version", 1);
    Sandbox::with_model(&undeclared).assert_refused(RUN, &["tied_output", "only head"]);
}
