//! Request bodies, and the fields that every generating route shares.

use axum::body::Bytes;
use axum::extract::FromRequest;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use shohin_engine::{Engine, Overrides, Request, Token};

use crate::error::{ApiError, Result};

const MAX_TOP_TOKENS: usize = 1000;
const MAX_STOP_STRINGS: usize = 256;

/// A JSON object, whatever the content type says. Unknown fields are ignored, and null means absent.
pub struct Body(Value);

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: axum::extract::Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(|fault| ApiError::new(fault.status(), fault.body_text()))?;
        match serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)) {
            Ok(Value::Object(mut fields)) => {
                fields.retain(|_, value| !value.is_null());
                Ok(Self(fields.into()))
            }
            Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
            Err(error) => Err(ApiError::invalid(format!("the body is not valid JSON: {error}"))),
        }
    }
}

#[derive(Deserialize)]
struct Common {
    max_completion_tokens: Option<i64>,
    max_tokens: Option<i64>,
    n_predict: Option<i64>,
    stop: Option<Stop>,
    logit_bias: Option<Value>,
    ignore_eos: Option<bool>,
    cache_prompt: Option<bool>,
    #[serde(default)]
    speculative: Speculative,
    // llama-server's spelling has the dot in the key.
    #[serde(rename = "speculative.n_max")]
    n_max: Option<usize>,
    #[serde(rename = "speculative.n_min")]
    n_min: Option<usize>,
    #[serde(rename = "speculative.p_min")]
    p_min: Option<f32>,
}

#[derive(Default, Deserialize)]
struct Speculative {
    n_max: Option<usize>,
    n_min: Option<usize>,
    p_min: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

impl Body {
    /// Reads some of the fields. An error names the one at fault.
    pub fn fields<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.0).map_err(ApiError::invalid)
    }

    /// A request for `prompt`, with the server's defaults under this body's settings.
    pub fn request(&self, engine: &Engine, prompt: Vec<Token>, top_tokens: Option<usize>) -> Result<Request> {
        self.refuse_unsupported()?;
        let mut request = engine.request(prompt);
        self.fields::<Overrides>()?.apply(&mut request.sampling);
        let common: Common = self.fields()?;
        if let Some(limit) = common.max_completion_tokens.or(common.max_tokens).or(common.n_predict) {
            request.max_tokens = limit.try_into().ok().or(request.max_tokens);
        }
        match common.stop {
            Some(Stop::One(stop)) => request.stop = vec![stop],
            Some(Stop::Many(stops)) => request.stop = stops,
            None => {}
        }
        if let Some(biases) = &common.logit_bias {
            request.sampling.logit_bias = logit_bias(biases).ok_or_else(|| {
                ApiError::invalid(
                    r#"logit_bias: expected {"ID": BIAS} or [[ID, BIAS]], with false for a ban"#,
                )
            })?;
        }
        request.ignore_end = common.ignore_eos.unwrap_or(request.ignore_end);
        request.reuse_prefix = common.cache_prompt.unwrap_or(request.reuse_prefix);
        let (nested, drafts) = (common.speculative, &mut request.drafts);
        drafts.max_tokens = common.n_max.or(nested.n_max).unwrap_or(drafts.max_tokens);
        drafts.min_tokens = common.n_min.or(nested.n_min).unwrap_or(drafts.min_tokens);
        drafts.min_confidence = common.p_min.or(nested.p_min).unwrap_or(drafts.min_confidence);
        request.log_probabilities = top_tokens;
        if top_tokens > Some(MAX_TOP_TOKENS) {
            return Err(ApiError::invalid(format!(
                "at most {MAX_TOP_TOKENS} probabilities can be given for a token"
            )));
        }
        if request.stop.len() > MAX_STOP_STRINGS {
            return Err(ApiError::invalid(format!("stop: at most {MAX_STOP_STRINGS} strings can be given")));
        }
        Ok(request)
    }

    /// Ignoring these would give an answer that looks right and is not what was asked for.
    fn refuse_unsupported(&self) -> Result<()> {
        let body = &self.0;
        let differs = |field, neutral| body.get(field).is_some_and(|value| value.as_f64() != Some(neutral));
        let asked = [
            (
                "tools",
                body["tools"].as_array().is_some_and(|tools| !tools.is_empty())
                    && body["tool_choice"] != "none",
            ),
            ("functions", body["functions"].as_array().is_some_and(|functions| !functions.is_empty())),
            ("n", differs("n", 1.0)),
            ("n_cmpl", differs("n_cmpl", 1.0)),
            ("mirostat", differs("mirostat", 0.0)),
            ("typical_p", differs("typical_p", 1.0)),
            ("post_sampling_probs", body["post_sampling_probs"] == true),
            ("response_format", body["response_format"].get("type").is_some_and(|kind| kind != "text")),
            ("json_schema", body.get("json_schema").is_some()),
            ("grammar", body.get("grammar").is_some_and(|grammar| grammar != "")),
        ];
        match asked.into_iter().find(|&(_, asked)| asked) {
            Some((field, _)) => {
                Err(ApiError::invalid(format!("{field}: this is not supported; leave the field out")))
            }
            None => Ok(()),
        }
    }
}

/// OpenAI's form, or llama-server's.
fn logit_bias(biases: &Value) -> Option<Vec<(Token, f32)>> {
    let bias = |bias: &Value| {
        if bias == false { Some(f32::NEG_INFINITY) } else { bias.as_f64().map(|bias| bias as f32) }
    };
    match biases {
        Value::Object(map) => map.iter().map(|(id, value)| Some((id.parse().ok()?, bias(value)?))).collect(),
        Value::Array(pairs) => {
            pairs.iter().map(|pair| Some((pair[0].as_u64()?.try_into().ok()?, bias(&pair[1])?))).collect()
        }
        _ => None,
    }
}
