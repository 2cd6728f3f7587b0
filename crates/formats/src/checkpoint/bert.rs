//! Presents a BERT checkpoint as a `bert` GGUF file.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::keys::{parse, unsupported};
use super::names::rename;
use super::safetensors;
use crate::{Container, Metadata, ModelFile, Result, Tensor};

const NAMES: [(&str, &str); 12] = [
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("encoder.layer.N.attention.self.query", "blk.N.attn_q"),
    ("encoder.layer.N.attention.self.key", "blk.N.attn_k"),
    ("encoder.layer.N.attention.self.value", "blk.N.attn_v"),
    ("encoder.layer.N.attention.output.dense", "blk.N.attn_output"),
    ("encoder.layer.N.attention.output.LayerNorm", "blk.N.attn_output_norm"),
    ("encoder.layer.N.intermediate.dense", "blk.N.ffn_up"),
    ("encoder.layer.N.output.dense", "blk.N.ffn_down"),
    ("encoder.layer.N.output.LayerNorm", "blk.N.layer_output_norm"),
];
/// What only training uses.
const LEFT_OUT: [&str; 3] = ["pooler.", "cls.", "embeddings.position_ids"];

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f64,
    hidden_act: String,
    position_embedding_type: Option<String>,
}

/// `json` is the folder's `config.json`, and `named` is the folder or one of its weight files.
pub fn open(folder: &Path, named: &Path, json: &Json) -> Result<ModelFile> {
    let mut tensors = Vec::new();
    for raw in safetensors::read_folder(folder, named)? {
        // The first checkpoints have TensorFlow's names for a norm's parts.
        let name =
            raw.name.trim_start_matches("bert.").replace(".gamma", ".weight").replace(".beta", ".bias");
        if !LEFT_OUT.iter().any(|start| name.starts_with(start)) {
            // Unknown names are kept, for the model loader to refuse.
            let mut tensor: Tensor = raw.into_floats()?;
            tensor.name = rename(&name, &NAMES).unwrap_or(name);
            tensors.push(tensor);
        }
    }
    ModelFile::new(Container::Checkpoint, metadata(parse(json)?)?, tensors)
}

fn metadata(config: Config) -> Result<Metadata> {
    if config.hidden_act != "gelu" {
        return Err(unsupported(&format!("the activation {:.40?}", config.hidden_act)));
    }
    if let Some(kind) = config.position_embedding_type.filter(|kind| kind != "absolute") {
        return Err(unsupported(&format!("the position embedding {kind:.40?}")));
    }
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", "bert");
    metadata.insert("bert.block_count", config.num_hidden_layers);
    metadata.insert("bert.context_length", config.max_position_embeddings);
    metadata.insert("bert.embedding_length", config.hidden_size);
    metadata.insert("bert.feed_forward_length", config.intermediate_size);
    metadata.insert("bert.attention.head_count", config.num_attention_heads);
    metadata.insert("bert.attention.layer_norm_epsilon", config.layer_norm_eps);
    metadata.insert("bert.attention.causal", false);
    metadata.insert("tokenizer.ggml.token_type_count", config.type_vocab_size);
    Ok(metadata)
}
