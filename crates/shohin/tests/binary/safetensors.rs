//! A folder of safetensors runs as its GGUF would.

use serde_json::json;
use shohin_formats::BlockType;
use shohin_testkit::{TinyModel, checkpoint};

use crate::support::Sandbox;

pub fn sandbox_with_folder(tiny: &TinyModel) -> Sandbox {
    let sandbox = Sandbox::with_model(&tiny.gguf());
    checkpoint::folder(tiny)
        .into_iter()
        .for_each(|(name, bytes)| sandbox.write(format!("folder/{name}"), bytes));
    sandbox
}

#[test]
fn a_folder_gives_the_bits_of_its_gguf() {
    let qwen3 = TinyModel::new(BlockType::F32);
    for tiny in [TinyModel { architecture: "llama", tied_head: false, ..qwen3.clone() }, qwen3] {
        let sandbox = sandbox_with_folder(&tiny);
        let body = json!({"messages": [{"role": "user", "content": "hello the<think>"}], "max_tokens": 4, "seed": 1, "logprobs": true});
        let choices = |flags| sandbox.serve(flags).post("/v1/chat/completions", &body)["choices"].clone();
        assert_eq!(choices("-m folder --weight-type f32"), choices("-m model.gguf"));
        assert_ne!(choices("-m folder"), choices("-m model.gguf"));
        assert!(
            sandbox
                .succeed("run -m folder/model-1.safetensors -p hi -n 1")
                .stderr
                .contains("checkpoint as Q8_0")
        );
    }
}

#[test]
fn a_folder_that_is_not_whole_is_refused() {
    let sandbox = sandbox_with_folder(&TinyModel::new(BlockType::F32));
    let shard = std::fs::read(sandbox.path("folder/model-2.safetensors")).unwrap();
    let damages: [(&str, &[u8], &[&str]); 5] = [
        ("model-2.safetensors", &shard[..shard.len() - 1], &["model-2.safetensors", "cut short"]),
        ("model-1.safetensors", b"version https://git-lfs.github.com/spec/v1", &["LFS pointer"]),
        (
            "model.safetensors.index.json",
            br#"{"weight_map": {"a": "../model.gguf"}}"#,
            &["outside the folder"],
        ),
        ("tokenizer.json", b"{", &["tokenizer.json"]),
        ("config.json", br#"{"model_type": "gpt2"}"#, &["gpt2", "qwen3, llama, idefics3 or bert"]),
    ];
    for (name, bytes, words) in damages {
        let sandbox = sandbox_with_folder(&TinyModel::new(BlockType::F32));
        sandbox.write(format!("folder/{name}"), bytes);
        sandbox.assert_refused("run -m folder -p hi", words);
    }
}
