//! A model's shape, from its metadata. `llama` and `qwen3` are two settings of one design.

use shohin_backend::{AttentionShape, RotaryPairs};
use shohin_formats::{Error, FromValue, Metadata, ModelFile, Result};

use super::rope::Rope;

/// Keys that would change the output, each with the value at which it does not.
const UNIMPLEMENTED_SETTINGS: [(&str, f32); 5] = [
    ("attention.sliding_window", 0.0),
    ("rope.scaling.yarn_attn_factor", 1.0),
    ("rope.scaling.yarn_beta_fast", 32.0),
    ("rope.scaling.yarn_beta_slow", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];

/// A model's shape.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its `general.architecture`.
    pub architecture: String,
    /// The width of the residual stream.
    pub width: usize,
    /// The inner width of the feed-forward networks.
    pub ffn_width: usize,
    /// The rows of the embedding, which may include padding that no token has.
    pub vocabulary: usize,
    /// Its layers and heads.
    pub attention: AttentionShape,
    /// The longest context it was made for.
    pub trained_context: usize,
    /// Whether the embedding is also the output head.
    pub tied_head: bool,
    pub(super) norm_epsilon: f32,
    pub(super) norms_heads: bool,
    pub(super) rope: Rope,
}

/// The keys under one architecture's prefix.
pub(super) struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&format!("{}.{key}", self.architecture))
    }

    /// A number above zero, which must be there unless it has a default.
    pub fn positive<T: FromValue<'a> + Default + PartialOrd>(
        &self,
        key: &str,
        default: Option<T>,
    ) -> Result<T> {
        match self.get(key)?.or(default) {
            Some(value) if value > T::default() => Ok(value),
            Some(_) => {
                Err(Error::Malformed(format!("the key {}.{key} is not above zero", self.architecture)))
            }
            None => Err(Error::Malformed(format!("the key {}.{key} is missing", self.architecture))),
        }
    }
}

impl Config {
    pub(super) fn read(file: &ModelFile) -> Result<Self> {
        let architecture = supported_architecture(file)?;
        let keys = Keys { metadata: &file.metadata, architecture };
        if keys.get::<usize>("expert_count")?.is_some_and(|experts| experts > 0) {
            return Err(Error::Unsupported(
                "mixture-of-experts models are not supported; use a dense one".to_owned(),
            ));
        }
        for (key, neutral) in UNIMPLEMENTED_SETTINGS {
            if let Some(value) = keys.get::<f32>(key)?.filter(|&value| value != neutral) {
                return Err(Error::Unsupported(format!(
                    "{architecture}.{key} is {value}, which is not supported; use a model without it"
                )));
            }
        }
        let width = keys.positive("embedding_length", None)?;
        let attention = attention_shape(&keys, width)?;
        let trained_context = keys.positive("context_length", None)?;
        let pairs = if architecture == "llama" { RotaryPairs::Adjacent } else { RotaryPairs::Halves };
        Ok(Self {
            architecture: architecture.to_owned(),
            width,
            ffn_width: keys.positive("feed_forward_length", None)?,
            // If there is no embedding, checking the tensors will say so.
            vocabulary: file.tensors.get("token_embd.weight").map_or(0, |table| table.rows()),
            attention,
            trained_context,
            tied_head: !file.tensors.contains_key("output.weight"),
            norm_epsilon: keys.positive("attention.layer_norm_rms_epsilon", None)?,
            norms_heads: architecture == "qwen3",
            rope: Rope::read(&keys, pairs, attention.head_size, trained_context)?,
        })
    }

    /// The multiply-adds of one token in the blocks' matrices.
    pub fn block_weights(&self) -> usize {
        let AttentionShape { layers, heads, kv_heads, head_size } = self.attention;
        layers * self.width * (2 * (heads + kv_heads) * head_size + 3 * self.ffn_width)
    }
}

fn attention_shape(keys: &Keys<'_>, width: usize) -> Result<AttentionShape> {
    let heads: usize = keys.positive("attention.head_count", None)?;
    let kv_heads = keys.positive("attention.head_count_kv", Some(heads))?;
    let head_size = keys.positive("attention.key_length", Some(width / heads))?;
    let value_size = keys.positive("attention.value_length", Some(head_size))?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(Error::Malformed(format!("{heads} attention heads cannot share {kv_heads} KV heads")));
    }
    if value_size != head_size || !head_size.is_multiple_of(16) {
        return Err(Error::Unsupported(format!(
            "keys of {head_size} and values of {value_size} are not supported; \
             use a model where both are the same multiple of 16"
        )));
    }
    Ok(AttentionShape { layers: keys.positive("block_count", None)?, heads, kv_heads, head_size })
}

/// Whether this is a drafter that reads its target's hidden states, and so cannot run alone.
pub(super) fn is_attached_drafter(file: &ModelFile) -> bool {
    let has_mtp_block = file.tensors.keys().any(|name| name.contains(".nextn."));
    matches!(
        file.metadata.get("general.architecture"),
        Ok(Some("dflash" | "dflash-draft" | "dspark" | "eagle3"))
    ) || (has_mtp_block && !file.tensors.contains_key("blk.0.ffn_down.weight"))
}

/// Refuses, saying what they are, the files that lie beside models and those we would run wrongly.
fn supported_architecture(file: &ModelFile) -> Result<&str> {
    let architecture: &str = file.metadata.require("general.architecture")?;
    let companion = |what| {
        Error::NotAModel(format!("this file is {what}, not a model; name the model's own file instead"))
    };

    if architecture == "clip" {
        Err(companion("a vision projector (mmproj)"))
    } else if is_attached_drafter(file) {
        Err(companion("a drafter for speculative decoding"))
    } else if let Some((key, _)) = file.metadata.iter().find(|(key, _)| key.starts_with("prism.hadamard.")) {
        Err(Error::Unsupported(format!(
            "the weights are stored rotated ({key}), which is not supported; use a first-generation Bonsai 1.7B, 4B or 8B"
        )))
    } else if file.metadata.get::<usize>("split.count")?.is_some_and(|parts| parts > 1) {
        Err(Error::Unsupported(
            "this is one part of a split GGUF; join the parts with `llama-gguf-split --merge`".to_owned(),
        ))
    } else if file.metadata.get::<usize>("llm.block_count")?.is_some() {
        Err(Error::Unsupported(
            "the file has OxiBonsai's `llm.*` keys, which leave out its rope scaling; use PrismML's GGUF of the model".to_owned(),
        ))
    } else if !["llama", "qwen3"].contains(&architecture) {
        Err(Error::Unsupported(format!(
            "the architecture {architecture:.60?} is not supported; use a qwen3 or llama model"
        )))
    } else {
        Ok(architecture)
    }
}
