//! The fields that `/api/chat` and `/api/generate` share.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use shohin_chat::{Chat, Effort};

use crate::api::shared::CommonFields;
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::parse::{Int, parse_field};

/// The options that are llama-server's fields of the same names. Others are about loading, such as `num_ctx` and
/// `num_gpu`, and are ignored: the server's flags decide those, and a prompt is never cut to fit.
const SAMPLING_OPTIONS: [&str; 13] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    "mirostat",
    "tfs_z",
];

/// Reads `stream`, `options` and `format`.
pub fn common_fields(body: &Value) -> Result<CommonFields> {
    let options: Option<Map<String, Value>> = parse_field("options", &body["options"])?;
    let mut options = options.unwrap_or_default();
    let limit: Option<Int<{ i64::MIN }>> =
        parse_field("options.num_predict", options.get("num_predict").unwrap_or(&Value::Null))?;
    options.retain(|name, value| SAMPLING_OPTIONS.contains(&name.as_str()) && !value.is_null());
    // In Ollama, a number below 1 sets no limit.
    options.extend(limit.filter(|limit| limit.0 > 0).map(|limit| ("max_tokens".to_owned(), limit.0.into())));
    let mut common = CommonFields::parse(&options.into()).map_err(|error| error.within("options"))?;

    common.stream = parse_field::<Option<bool>>("stream", &body["stream"])?.unwrap_or(true);
    common.format = match &body["format"] {
        Value::Null => None,
        Value::String(name) if name.is_empty() => None,
        Value::String(name) if name == "json" => Some(json!({"type": "object"})),
        schema @ Value::Object(_) => Some(schema.clone()),
        _ => return Err(ApiError::field("format", "expected \"json\" or a JSON schema")),
    };
    Ok(common)
}

/// `think`: a flag, or a level of effort.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected true, false, \"low\", \"medium\", \"high\" or \"max\"")]
pub enum Think {
    Flag(bool),
    Level(Effort),
}

impl Think {
    pub fn apply(self, context: &Context, chat: &mut Chat) -> Result<()> {
        let is_on = !matches!(self, Self::Flag(false) | Self::Level(Effort::None));
        if is_on && !context.model.processor.template()?.features.thinks {
            return Err(ApiError::invalid(format!("{:?} does not support thinking", context.model.name)));
        }
        chat.reasoning.enabled = Some(is_on);
        if let Self::Level(effort) = self {
            chat.reasoning.effort = Some(effort);
        }
        Ok(())
    }
}

/// `keep_alive`: seconds, or a duration as Go writes it. A negative one means for ever.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct KeepAlive(pub Duration);

impl TryFrom<Value> for KeepAlive {
    type Error = &'static str;

    fn try_from(value: Value) -> std::result::Result<Self, Self::Error> {
        let from_text = |text: &str| {
            let (sign, length) = text.strip_prefix('-').map_or((1.0, text), |length| (-1.0, length));
            length
                .parse()
                .ok()
                .or_else(|| Some(humantime::parse_duration(length).ok()?.as_secs_f64()))
                .map(|seconds: f64| sign * seconds)
        };
        let seconds = value
            .as_f64()
            .or_else(|| from_text(value.as_str()?.trim()))
            .filter(|seconds| seconds.is_finite());
        let seconds = seconds.ok_or("expected seconds, or a duration such as \"10m\" or \"1h30m\"")?;
        Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keep_alive_is_seconds_or_a_duration_and_negative_is_for_ever() {
        let read = |value: Value| KeepAlive::try_from(value).ok().map(|time| time.0);
        for (value, seconds) in [
            (json!(0), 0.0),
            (json!("0s"), 0.0),
            (json!("0"), 0.0),
            (json!(1.5), 1.5),
            (json!("1h30m"), 5400.0),
            (json!("1.5h"), 5400.0),
            (json!("500ms"), 0.5),
        ] {
            assert_eq!(read(value), Some(Duration::from_secs_f64(seconds)));
        }
        assert_eq!([json!(-1), json!("-1s"), json!("-1"), json!(1e30)].map(read), [Some(Duration::MAX); 4]);
        assert_eq!([json!("soon"), json!(true), json!("NaN")].map(read), [None; 3]);
    }
}
