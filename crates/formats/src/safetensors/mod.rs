//! Presents a Hugging Face folder as the GGUF file that converting it would give.

mod config;
mod shard;
mod tokenizer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::config::Config;
use crate::{BlockType, Container, Error, ModelFile, Result, Tensor};

pub fn open(folder: &Path, import_as: BlockType) -> Result<ModelFile> {
    if !folder.join("config.json").exists() {
        return Err(Error::NotAModel(
            "the folder has no config.json; name a .gguf file, or a folder with config.json and safetensors"
                .to_owned(),
        ));
    }
    if folder.join("hadamard_packing.json").exists() {
        return Err(Error::Unsupported(
            "the weights are stored rotated (hadamard_packing.json), which is not supported; \
             use a first-generation Bonsai model"
                .to_owned(),
        ));
    }
    let config = Config::read(folder)?;
    let mut metadata = config.metadata()?;
    tokenizer::describe(folder, &mut metadata)?;

    let mut tensors = Vec::new();
    for name in shard_names(folder)? {
        for tensor in shard::read(&folder.join(name))? {
            tensors.extend(import(tensor, &config, import_as)?);
        }
    }
    ModelFile::new(Container::Safetensors, metadata, tensors)
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Some(Index { weight_map }) = read_json(folder, "model.safetensors.index.json")? else {
        return Ok(BTreeSet::from(["model.safetensors".to_owned()]));
    };
    let inside =
        |name: &&String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    match weight_map.values().find(|name| !inside(name)) {
        Some(name) => Err(Error::Malformed(format!("the index names {name:?}, which is outside the folder"))),
        None => Ok(weight_map.into_values().collect()),
    }
}

/// Gives a tensor its GGUF name, row order and type. `None` for one that GGUF leaves out.
fn import(mut tensor: Tensor, config: &Config, import_as: BlockType) -> Result<Option<Tensor>> {
    if tensor.name.ends_with("rotary_emb.inv_freq")
        || (tensor.name == "lm_head.weight" && config.tie_word_embeddings)
    {
        return Ok(None);
    }
    // Unknown names are kept, for the model loader to refuse.
    tensor.name = gguf_name(&tensor.name).unwrap_or(tensor.name);
    if tensor.dims.len() == 2 {
        if !tensor.columns().is_multiple_of(import_as.block_weights()) {
            return Err(Error::Unsupported(format!(
                "tensor {} has rows of {} weights, which do not divide into {import_as} blocks; use --weight-type f16",
                tensor.name,
                tensor.columns()
            )));
        }
        // The output head suffers most from four bits.
        let is_head = ["token_embd.weight", "output.weight"].contains(&tensor.name.as_str());
        tensor.block_type = if is_head && import_as == BlockType::Q4_0 { BlockType::Q8_0 } else { import_as };
        let is_rotated = tensor.name.ends_with("attn_q.weight") || tensor.name.ends_with("attn_k.weight");
        if is_rotated && config.model_type == "llama" {
            tensor.storage.interleave_heads = Some(config.head_size());
        }
    }
    Ok(Some(tensor))
}

fn gguf_name(name: &str) -> Option<String> {
    let (module, suffix) = name.rsplit_once('.')?;
    let renamed = match module {
        "model.embed_tokens" => "token_embd".to_owned(),
        "model.norm" => "output_norm".to_owned(),
        "lm_head" => "output".to_owned(),
        _ => {
            let (layer, part) = module.strip_prefix("model.layers.")?.split_once('.')?;
            let part = match part {
                "input_layernorm" => "attn_norm",
                "post_attention_layernorm" => "ffn_norm",
                "self_attn.q_proj" => "attn_q",
                "self_attn.k_proj" => "attn_k",
                "self_attn.v_proj" => "attn_v",
                "self_attn.o_proj" => "attn_output",
                "self_attn.q_norm" => "attn_q_norm",
                "self_attn.k_norm" => "attn_k_norm",
                "mlp.gate_proj" => "ffn_gate",
                "mlp.up_proj" => "ffn_up",
                "mlp.down_proj" => "ffn_down",
                _ => return None,
            };
            format!("blk.{layer}.{part}")
        }
    };
    Some(format!("{renamed}.{suffix}"))
}

/// A text file of the folder, without its byte-order mark; `None` if there is no such file.
fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    match std::fs::read_to_string(folder.join(name)) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::Io(name.to_owned(), error)),
    }
}

fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        serde_json::from_str(&text).map_err(|error| Error::Malformed(format!("{name}: {error}")))
    };
    read_text(folder, name)?.map(parse).transpose()
}

fn require_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    read_json(folder, name)?.ok_or_else(|| {
        Error::NotAModel(format!("the folder has no {name}; download it from the model's repository"))
    })
}
