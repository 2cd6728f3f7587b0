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
fn what_failed_downloads_leave() {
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
    sandbox.assert_refused("run -m elsewhere.gguf -p hi", &["elsewhere.gguf", "check the path"]);
}

#[test]
fn tensors_that_are_wrong() {
    let name = "blk.1.ffn_up.weight";
    assert_refused(|file| file.tensor(name).type_id = 199, &[name, "type 199", "PQ2_0 (142)"]);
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
fn metadata_that_is_wrong() {
    assert_refused(set("qwen3.block_count", 2_000_000_000), &["blk.2.attn_norm.weight", "missing"]);
    assert_refused(set("qwen3.embedding_length", 2_000_000_000), &["token_embd.weight", "shape"]);
    assert_refused(set("qwen3.attention.head_count", 0), &["head_count", "above zero"]);
    assert_refused(set("qwen3.attention.head_count_kv", 3), &["cannot share"]);
    assert_refused(set("qwen3.context_length", "long"), &["context_length", "not a count"]);
    assert_refused(|file| _ = file.metadata.remove("qwen3.block_count"), &["qwen3.block_count", "missing"]);
}

#[test]
fn what_is_not_implemented() {
    assert_refused(set("general.architecture", "mamba"), &["mamba", "qwen3 or llama"]);
    assert_refused(set("prism.hadamard.block_size", 512), &["prism.hadamard.block_size", "rotated"]);
    assert_refused(set("qwen3.rope.scaling.type", "longrope"), &["longrope"]);
    assert_refused(set("qwen3.attention.sliding_window", 64), &["sliding_window is 64"]);
    assert_refused(set("tokenizer.ggml.pre", "falcon"), &["falcon"]);
    assert_refused(set("tokenizer.ggml.model", "bert"), &["bert"]);
}

#[test]
fn files_that_lie_beside_models() {
    assert_refused(set("general.architecture", "clip"), &["vision projector", "model's own file"]);
    assert_refused(set("general.architecture", "dflash"), &["drafter", "model's own file"]);
    let only_an_mtp_block = |file: &mut GgufFile| {
        file.tensors.retain(|tensor| !tensor.name.starts_with("blk.0."));
        file.add("blk.1.nextn.enorm.weight", &[256], BlockType::F32, vec![0; 1024]);
    };
    assert_refused(only_an_mtp_block, &["drafter"]);
}
