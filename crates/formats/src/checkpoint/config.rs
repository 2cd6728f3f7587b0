//! `config.json` as GGUF keys.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::dflash;
use super::hybrid::Hybrid;
use crate::folder::require_json;
use crate::{Error, Metadata, Result, Value};

/// Keys without their architecture's prefix. Those with no value are left out.
pub type Keys = Vec<(&'static str, Option<Value>)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    Llama,
    Qwen3,
    Qwen35,
    Dflash,
}

pub struct Config {
    pub architecture: Architecture,
    /// If it says.
    pub is_tied: Option<bool>,
    pub vocabulary: Option<usize>,
    pub hybrid: Option<Hybrid>,
    /// All of it, with the text model's settings at the top.
    pub json: Json,
    shape: Shape,
}

#[derive(Deserialize)]
struct Shape {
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
    partial_rotary_factor: Option<f64>,
    rope_scaling: Option<Rope>,
    /// Where transformers 5 keeps the three above.
    rope_parameters: Option<Rope>,
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    mrope_section: Option<Vec<usize>>,
    #[serde(flatten)]
    others: Map<String, Json>,
}

pub fn parse<T: DeserializeOwned>(json: &Json) -> Result<T> {
    T::deserialize(json).map_err(|error| Error::Malformed(format!("config.json: {error}")))
}

pub fn unsupported(setting: &str) -> Error {
    Error::Unsupported(format!("config.json sets {setting}, which is not supported; use a model without it"))
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut fields: Map<String, Json> = require_json(folder, "config.json")?;
        for nested in ["text_config", "transformer_layer_config"] {
            let inner = fields.get(nested).and_then(Json::as_object).cloned().unwrap_or_default();
            // Whether the head is tied is the whole model's to say.
            let outer_tie =
                fields.get("tie_word_embeddings").cloned().map(|tie| ("tie_word_embeddings".to_owned(), tie));
            fields.extend(inner.into_iter().chain(outer_tie));
        }
        let json = Json::Object(fields);
        let architecture = match json["model_type"].as_str() {
            _ if dflash::is_drafter(&json) => Architecture::Dflash,
            Some("llama") => Architecture::Llama,
            Some("qwen3") => Architecture::Qwen3,
            Some("qwen3_5" | "qwen3_5_text" | "prism_hadamard_qwen35") => Architecture::Qwen35,
            _ => {
                let name = &json["model_type"];
                return Err(Error::Unsupported(format!(
                    "the architecture {name} is not supported; use a qwen3_5, qwen3 or llama model"
                )));
            }
        };
        Ok(Self {
            architecture,
            is_tied: parse(&json["tie_word_embeddings"])?,
            vocabulary: parse(&json["vocab_size"])?,
            hybrid: (architecture == Architecture::Qwen35).then(|| Hybrid::read(&json)).transpose()?,
            shape: parse(&json)?,
            json,
        })
    }

    /// Without any MTP block.
    pub fn blocks(&self) -> usize {
        self.shape.num_hidden_layers
    }

    pub fn head_size(&self) -> usize {
        self.shape.head_dim.unwrap_or(self.shape.hidden_size / self.shape.num_attention_heads.max(1))
    }

    pub fn metadata(&self, has_mtp_block: bool) -> Result<Metadata> {
        let (shape, mut metadata) = (&self.shape, Metadata::default());
        if let Some(activation) = shape.hidden_act.as_ref().filter(|&activation| activation != "silu") {
            return Err(unsupported(&format!("the activation {activation:?}")));
        }
        let mut keys: Keys = vec![
            ("block_count", Some(self.blocks().saturating_add(has_mtp_block.into()).into())),
            ("nextn_predict_layers", has_mtp_block.then(|| 1.into())),
            ("context_length", Some(shape.max_position_embeddings.into())),
            ("embedding_length", Some(shape.hidden_size.into())),
            ("feed_forward_length", Some(shape.intermediate_size.into())),
            ("vocab_size", self.vocabulary.map(Into::into)),
            ("attention.head_count", Some(shape.num_attention_heads.into())),
            ("attention.head_count_kv", shape.num_key_value_heads.map(Into::into)),
            ("attention.key_length", Some(self.head_size().into())),
            ("attention.value_length", Some(self.head_size().into())),
            ("attention.layer_norm_rms_epsilon", Some(shape.rms_norm_eps.into())),
        ];
        keys.extend(self.rope_keys()?);
        let name = match self.architecture {
            Architecture::Llama => "llama",
            Architecture::Qwen3 => "qwen3",
            Architecture::Qwen35 => "qwen35",
            Architecture::Dflash => "dflash",
        };
        match &self.hybrid {
            Some(hybrid) => keys.extend(hybrid.keys(self.blocks(), has_mtp_block)?),
            None if self.architecture == Architecture::Dflash => {
                keys.extend(dflash::keys(self, &mut metadata)?)
            }
            None if shape.use_sliding_window == Some(true) => return Err(unsupported("a sliding window")),
            None => {}
        }
        metadata.insert("general.architecture", name);
        for (key, value) in keys.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            metadata.insert(format!("{name}.{key}"), value);
        }
        Ok(metadata)
    }

    fn rope_keys(&self) -> Result<Keys> {
        let (shape, plain, is_hybrid) = (&self.shape, Rope::default(), self.hybrid.is_some());
        let rope = shape.rope_scaling.as_ref().or(shape.rope_parameters.as_ref()).unwrap_or(&plain);
        let scaling = rope.rope_type.as_deref().or(rope.r#type.as_deref()).filter(|&kind| kind != "default");
        if let Some(kind) = scaling.filter(|kind| !["linear", "yarn"].contains(kind)) {
            return Err(unsupported(&format!("the rope type {kind:?}")));
        }
        if let Some(kind) = scaling.filter(|_| rope.factor.is_none()) {
            return Err(Error::Malformed(format!("config.json has the rope type {kind:?} and no factor")));
        }
        let changes_nothing = |key: &str, value: &Json| match key {
            "beta_fast" => value.as_f64() == Some(32.0),
            "beta_slow" => value.as_f64() == Some(1.0),
            // Text has one position in all the sections.
            "mrope_interleaved" => true,
            _ => value.is_null(),
        };
        if let Some((key, _)) = rope.others.iter().find(|(key, value)| !changes_nothing(key, value)) {
            return Err(unsupported(&format!("the rope parameter {key:?}")));
        }
        let share = rope.partial_rotary_factor.or(shape.partial_rotary_factor).unwrap_or(if is_hybrid {
            0.25
        } else {
            1.0
        });
        if share != 1.0 && self.architecture == Architecture::Llama {
            return Err(unsupported("a partial_rotary_factor"));
        }
        let mut sections = rope.mrope_section.clone().unwrap_or(vec![11, 11, 10]);
        sections.resize(4, 0);
        let base = [Some(rope), shape.rope_parameters.as_ref()]
            .into_iter()
            .find_map(|rope| rope?.rope_theta)
            .or(shape.rope_theta);
        Ok(vec![
            ("rope.dimension_count", Some(((self.head_size() as f64 * share) as usize).into())),
            ("rope.dimension_sections", is_hybrid.then(|| sections.into())),
            ("rope.freq_base", base.map(Into::into)),
            ("rope.scaling.type", Some(scaling.unwrap_or("none").into())),
            ("rope.scaling.factor", rope.factor.map(Into::into)),
            ("rope.scaling.original_context_length", rope.original_max_position_embeddings.map(Into::into)),
        ])
    }
}
