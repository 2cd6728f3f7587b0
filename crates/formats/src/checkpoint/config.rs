//! Translates `config.json` into GGUF keys.

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::dflash;
use super::hybrid::HybridConfig;
use super::keys::{Keys, parse, parse_key, unsupported};
use crate::{Error, Metadata, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    Llama,
    Qwen3,
    Qwen35,
    Dflash,
}

pub struct Config {
    pub architecture: Architecture,
    /// Whether the output head is tied to the embedding, if the file says.
    pub is_tied: Option<bool>,
    pub vocabulary: Option<usize>,
    pub hybrid: Option<HybridConfig>,
    /// The whole file, with the text model's settings moved to the top level.
    pub json: Json,
    common: CommonConfig,
}

#[derive(Deserialize)]
struct CommonConfig {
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
    /// Where transformers 5 keeps `rope_theta`, `partial_rotary_factor` and `rope_scaling`.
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

impl Config {
    /// `fields` are those of `config.json`.
    pub fn new(mut fields: Map<String, Json>) -> Result<Self> {
        for nested in ["text_config", "transformer_layer_config"] {
            let inner = fields.get(nested).and_then(Json::as_object).cloned().unwrap_or_default();
            // The outer `tie_word_embeddings` overrides the nested one.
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
                    "the architecture {name} is not supported; use a qwen3_5, qwen3, llama, idefics3 or bert model"
                )));
            }
        };
        Ok(Self {
            architecture,
            is_tied: parse_key("tie_word_embeddings", &json["tie_word_embeddings"])?,
            vocabulary: parse_key("vocab_size", &json["vocab_size"])?,
            hybrid: (architecture == Architecture::Qwen35).then(|| HybridConfig::read(&json)).transpose()?,
            common: parse(&json)?,
            json,
        })
    }

    /// The number of blocks, not counting an MTP block.
    pub fn blocks(&self) -> usize {
        self.common.num_hidden_layers
    }

    pub fn head_size(&self) -> usize {
        self.common.head_dim.unwrap_or(self.common.hidden_size / self.common.num_attention_heads.max(1))
    }

    pub fn metadata(&self, has_mtp_block: bool) -> Result<Metadata> {
        let common = &self.common;
        let mut metadata = Metadata::default();
        if let Some(activation) = common.hidden_act.as_ref().filter(|&activation| activation != "silu") {
            return Err(unsupported(&format!("the activation {activation:?}")));
        }
        let mut keys: Keys = vec![
            ("block_count", Some(self.blocks().saturating_add(has_mtp_block.into()).into())),
            ("nextn_predict_layers", has_mtp_block.then(|| 1.into())),
            ("context_length", Some(common.max_position_embeddings.into())),
            ("embedding_length", Some(common.hidden_size.into())),
            ("feed_forward_length", Some(common.intermediate_size.into())),
            ("vocab_size", self.vocabulary.map(Into::into)),
            ("attention.head_count", Some(common.num_attention_heads.into())),
            ("attention.head_count_kv", common.num_key_value_heads.map(Into::into)),
            ("attention.key_length", Some(self.head_size().into())),
            ("attention.value_length", Some(self.head_size().into())),
            ("attention.layer_norm_rms_epsilon", Some(common.rms_norm_eps.into())),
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
                keys.extend(dflash::keys(&self.json, self.blocks(), &mut metadata)?)
            }
            None if common.use_sliding_window == Some(true) => return Err(unsupported("a sliding window")),
            None => {}
        }
        metadata.insert("general.architecture", name);
        for (key, value) in keys.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            metadata.insert(format!("{name}.{key}"), value);
        }
        Ok(metadata)
    }

    fn rope_keys(&self) -> Result<Keys> {
        let common = &self.common;
        let plain = Rope::default();
        let is_hybrid = self.hybrid.is_some();
        let rope = common.rope_scaling.as_ref().or(common.rope_parameters.as_ref()).unwrap_or(&plain);
        let scaling = rope.rope_type.as_deref().or(rope.r#type.as_deref()).filter(|&kind| kind != "default");
        if let Some(kind) = scaling.filter(|kind| !["linear", "yarn"].contains(kind)) {
            return Err(unsupported(&format!("the rope type {kind:?}")));
        }
        if let Some(kind) = scaling.filter(|_| rope.factor.is_none()) {
            return Err(Error::Malformed(format!("config.json has the rope type {kind:?} and no factor")));
        }
        let is_neutral = |key: &str, value: &Json| match key {
            "beta_fast" => value.as_f64() == Some(32.0),
            "beta_slow" => value.as_f64() == Some(1.0),
            // transformers interleaves a hybrid's M-RoPE sections whatever this says.
            "mrope_interleaved" => true,
            _ => value.is_null(),
        };
        if let Some((key, _)) = rope.others.iter().find(|(key, value)| !is_neutral(key, value)) {
            return Err(unsupported(&format!("the rope parameter {key:?}")));
        }
        let rotary_fraction = rope
            .partial_rotary_factor
            .or(common.partial_rotary_factor)
            .unwrap_or(if is_hybrid { 0.25 } else { 1.0 });
        if rotary_fraction != 1.0 && self.architecture == Architecture::Llama {
            return Err(unsupported("a partial_rotary_factor"));
        }
        let mut sections = rope.mrope_section.clone().unwrap_or(vec![11, 11, 10]);
        sections.resize(4, 0);
        let base = [Some(rope), common.rope_parameters.as_ref()]
            .into_iter()
            .find_map(|rope| rope?.rope_theta)
            .or(common.rope_theta);
        Ok(vec![
            ("rope.dimension_count", Some(((self.head_size() as f64 * rotary_fraction) as usize).into())),
            ("rope.dimension_sections", is_hybrid.then(|| sections.into())),
            ("rope.freq_base", base.map(Into::into)),
            ("rope.scaling.type", Some(scaling.unwrap_or("none").into())),
            ("rope.scaling.factor", rope.factor.map(Into::into)),
            ("rope.scaling.original_context_length", rope.original_max_position_embeddings.map(Into::into)),
        ])
    }
}
