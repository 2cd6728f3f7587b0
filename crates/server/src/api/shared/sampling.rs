//! The fields of a request that say how tokens are chosen.

use serde::Deserialize;
use serde_json::Value;
use shohin_engine::{Overrides, SamplerKind};

use super::logit_bias::LogitBias;
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::parse::{Int, parse_field, within};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SamplingFields {
    temperature: Option<f32>,
    top_k: Option<Int<-1>>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    typical_p: Option<f32>,
    typ_p: Option<f32>,
    top_n_sigma: Option<f32>,
    xtc_probability: Option<f32>,
    xtc_threshold: Option<f32>,
    min_keep: Option<Int<0>>,
    repeat_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repeat_last_n: Option<Int<-1>>,
    dry_multiplier: Option<f32>,
    dry_base: Option<f32>,
    dry_allowed_length: Option<Int<0>>,
    dry_penalty_last_n: Option<Int<-1>>,
    dry_sequence_breakers: Option<Vec<String>>,
    seed: Option<Int<{ i64::MIN }>>,
    samplers: Value,
    logit_bias: Option<LogitBias>,
}

impl SamplingFields {
    pub fn into_overrides(self, context: &Context) -> Result<Overrides> {
        let repetition_penalty = within("repetition_penalty", self.repetition_penalty, 1e-3, 1e3)?;
        let typ_p = within("typ_p", self.typ_p, 0.0, 1.0)?;
        let logit_bias = self.logit_bias.map(|biases| biases.into_tokens(context)).transpose();
        Ok(Overrides {
            temperature: within("temperature", self.temperature, 0.0, 1e30)?,
            top_k: self.top_k.map(|count| count.0),
            top_p: self.top_p,
            min_p: self.min_p,
            typical_p: either("typical_p", self.typical_p, "typ_p", typ_p)?,
            top_n_sigma: self.top_n_sigma,
            xtc_probability: self.xtc_probability,
            xtc_threshold: self.xtc_threshold,
            min_keep: self.min_keep.and_then(Int::count),
            repeat_penalty: either(
                "repeat_penalty",
                self.repeat_penalty,
                "repetition_penalty",
                repetition_penalty,
            )?,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repeat_last_n: self.repeat_last_n.map(|count| count.0),
            dry_multiplier: self.dry_multiplier,
            dry_base: self.dry_base,
            dry_allowed_length: self.dry_allowed_length.and_then(Int::count),
            dry_penalty_last_n: self.dry_penalty_last_n.map(|count| count.0),
            dry_sequence_breakers: self.dry_sequence_breakers,
            seed: self.seed.map(|seed| seed.0),
            samplers: samplers(self.samplers)?,
            logit_bias: logit_bias.map_err(|error| error.within("logit_bias"))?,
        })
    }
}

/// Reads a setting that has two names. A client that sends both may have left one at 1, which is off.
fn either(name: &str, value: Option<f32>, alias: &str, alias_value: Option<f32>) -> Result<Option<f32>> {
    match (value, alias_value) {
        (None, given) | (given, None) | (Some(1.0), given) | (given, Some(1.0)) => Ok(given),
        (one, other) if one == other => Ok(one),
        _ => Err(ApiError::field(alias, format!("it is another name for {name}, and the two differ"))),
    }
}

/// Reads a list of names, or a string of letters. Unknown ones are skipped, since clients list every sampler that they
/// know, even if it is off.
fn samplers(field: Value) -> Result<Option<Vec<SamplerKind>>> {
    Ok(match field {
        Value::Null => None,
        Value::String(letters) => Some(letters.chars().filter_map(SamplerKind::from_letter).collect()),
        list => {
            let names: Vec<&str> = parse_field("samplers", &list)?;
            Some(names.into_iter().filter_map(SamplerKind::from_name).collect())
        }
    })
}
