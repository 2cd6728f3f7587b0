//! A tiny model as a Hugging Face folder.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::{GgufFile, RawTensor, TinyModel};

const RENAMINGS: [(&str, &str); 15] = [
    ("blk.", "model.layers."),
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("attn_q.", "self_attn.q_proj."),
    ("attn_k.", "self_attn.k_proj."),
    ("attn_v.", "self_attn.v_proj."),
    ("attn_q_", "self_attn.q_"),
    ("attn_k_", "self_attn.k_"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("output.", "lm_head."),
];

/// A safetensors file with these F32 tensors of the model, under transformers' names.
pub fn shard(tiny: &TinyModel, tensors: &[RawTensor]) -> Vec<u8> {
    let convert = |RawTensor { name, dims, data, .. }: &RawTensor| {
        let name = RENAMINGS.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
        let mut data = data.clone();
        if tiny.architecture == "llama" && (name.contains("q_proj") || name.contains("k_proj")) {
            // transformers stores a head's even GGUF rows first, and then its odd ones.
            let row_bytes = 4 * dims[0];
            let rows = data.chunks(row_bytes * tiny.head_size).flat_map(|head| {
                (0..2).flat_map(move |parity| head.chunks(row_bytes).skip(parity).step_by(2))
            });
            data = rows.flatten().copied().collect();
        }
        (name, Vec::from_iter(dims.iter().rev().copied()), data)
    };
    let tensors = Vec::from_iter(tensors.iter().map(convert));
    let views = tensors
        .iter()
        .map(|(name, shape, data)| (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

/// The `tokenizer.json` of a tiny model's file.
pub fn tokenizer(gguf: &GgufFile) -> Value {
    let list = |key: &str| gguf.metadata.require::<Vec<&str>>(&format!("tokenizer.ggml.{key}")).unwrap();
    let tokens = list("tokens");
    let vocabulary: Map<_, _> =
        tokens.iter().zip(0..261).map(|(&token, id)| (token.to_owned(), id.into())).collect();
    let added: Vec<_> =
        (261..tokens.len()).map(|id| json!({"id": id, "content": tokens[id], "special": id < 264})).collect();
    let pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    json!({
        "model": {"vocab": vocabulary, "merges": list("merges")},
        "added_tokens": added,
        "pre_tokenizer": {"pretokenizers": [{"type": "Split", "pattern": {"Regex": pattern}}, {"type": "ByteLevel"}]},
    })
}

/// The files of an F32 model as transformers saves them, in two shards.
pub fn folder(tiny: &TinyModel) -> Vec<(String, Vec<u8>)> {
    let gguf = tiny.gguf();
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128});
    let config = json!({
        "model_type": tiny.architecture, "hidden_size": tiny.width, "intermediate_size": tiny.ffn_width,
        "num_hidden_layers": tiny.layers, "num_attention_heads": tiny.heads, "num_key_value_heads": tiny.kv_heads,
        "head_dim": tiny.head_size, "max_position_embeddings": TinyModel::CONTEXT, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        "tie_word_embeddings": tiny.tied_head, "rope_scaling": (tiny.architecture == "qwen3").then_some(yarn),
    });
    let template: &str = gguf.metadata.require("tokenizer.chat_template").unwrap();
    let index = json!({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}});
    let files = [
        ("config.json", format!("\u{feff}{config}").into_bytes()),
        ("tokenizer.json", tokenizer(&gguf).to_string().into()),
        (
            "tokenizer_config.json",
            json!({"eos_token": "<|im_end|>", "chat_template": template}).to_string().into(),
        ),
        ("model.safetensors.index.json", index.to_string().into()),
        ("model-1.safetensors", shard(tiny, &gguf.tensors[..9])),
        ("model-2.safetensors", shard(tiny, &gguf.tensors[9..])),
    ];
    files.map(|(name, bytes)| (name.to_owned(), bytes)).into()
}
