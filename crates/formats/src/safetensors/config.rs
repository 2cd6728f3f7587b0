//! `config.json` as GGUF keys.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::require_json;
use crate::{Error, Metadata, Result, Value};

#[derive(Deserialize)]
pub struct Config {
    pub model_type: String,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f64,
    hidden_act: Option<String>,
    use_sliding_window: Option<bool>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    /// Where transformers 5 keeps the two above.
    rope_parameters: Option<Rope>,
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    #[serde(flatten)]
    others: Map<String, Json>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let json: Json = require_json(folder, "config.json")?;
        if !matches!(json["model_type"].as_str(), Some("llama" | "qwen3")) {
            return Err(Error::Unsupported(format!(
                "the architecture {} is not supported; use a qwen3 or llama model",
                json["model_type"]
            )));
        }
        Self::deserialize(json).map_err(|error| Error::Malformed(format!("config.json: {error}")))
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    pub fn metadata(&self) -> Result<Metadata> {
        let plain = Rope::default();
        let rope = self.rope_scaling.as_ref().or(self.rope_parameters.as_ref()).unwrap_or(&plain);
        let scaling = rope.rope_type.as_deref().or(rope.r#type.as_deref()).filter(|&kind| kind != "default");
        if let Some(setting) = self.unsupported_setting(rope, scaling) {
            return Err(Error::Unsupported(format!(
                "config.json sets {setting}, which is not supported for safetensors; use a GGUF file of the model"
            )));
        }
        let keys: [(&str, Option<Value>); 13] = [
            ("block_count", Some(self.num_hidden_layers.into())),
            ("context_length", Some(self.max_position_embeddings.into())),
            ("embedding_length", Some(self.hidden_size.into())),
            ("feed_forward_length", Some(self.intermediate_size.into())),
            ("attention.head_count", Some(self.num_attention_heads.into())),
            ("attention.head_count_kv", self.num_key_value_heads.map(Into::into)),
            ("attention.key_length", Some(self.head_size().into())),
            ("attention.value_length", Some(self.head_size().into())),
            ("attention.layer_norm_rms_epsilon", Some(self.rms_norm_eps.into())),
            ("rope.freq_base", rope.rope_theta.or(self.rope_theta).map(Into::into)),
            ("rope.scaling.type", Some(scaling.unwrap_or("none").into())),
            ("rope.scaling.factor", rope.factor.map(Into::into)),
            ("rope.scaling.original_context_length", rope.original_max_position_embeddings.map(Into::into)),
        ];
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", self.model_type.as_str());
        for (key, value) in keys {
            if let Some(value) = value {
                metadata.insert(format!("{}.{key}", self.model_type), value);
            }
        }
        Ok(metadata)
    }

    /// A setting that would change the model's output, and that we would otherwise ignore.
    fn unsupported_setting(&self, rope: &Rope, scaling: Option<&str>) -> Option<String> {
        let is_default = |key: &str, value: &Json| match key {
            "beta_fast" => value.as_f64() == Some(32.0),
            "beta_slow" | "partial_rotary_factor" => value.as_f64() == Some(1.0),
            _ => value.is_null(),
        };
        if let Some(kind) = scaling.filter(|kind| !["linear", "yarn"].contains(kind)) {
            Some(format!("the rope type {kind:?}"))
        } else if let Some((key, _)) = rope.others.iter().find(|(key, value)| !is_default(key, value)) {
            Some(format!("the rope parameter {key:?}"))
        } else if let Some(activation) = self.hidden_act.as_ref().filter(|&activation| activation != "silu") {
            Some(format!("the activation {activation:?}"))
        } else {
            (self.use_sliding_window == Some(true)).then(|| "a sliding window".to_owned())
        }
    }
}
