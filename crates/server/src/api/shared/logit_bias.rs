//! `logit_bias`, in OpenAI's form or in llama-server's, on token ids or on text.

use serde::Deserialize;
use serde_json::Value;
use shohin_engine::Token;
use shohin_text::{Specials, whole_number};

use super::tokenizing::{check_length, encode};
use crate::caller::Context;
use crate::error::{ApiError, Result};

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct LogitBias(Vec<(Target, f32)>);

enum Target {
    Id(Token),
    /// Every token of the text gets the bias.
    Text(String),
}

impl LogitBias {
    pub fn into_tokens(self, context: &Context) -> Result<Vec<(Token, f32)>> {
        let most = context.engine().info().config.vocabulary;
        let mut biases = Vec::new();
        for (target, bias) in self.0 {
            let mut tokens = Vec::new();
            match target {
                Target::Id(id) => tokens.push(id),
                Target::Text(text) => {
                    check_length(context, &text).map_err(|_| ApiError::invalid("a text is far too long"))?;
                    encode(context, &text, Specials::Literal, &mut tokens)?;
                }
            }
            if biases.len() + tokens.len() > most {
                return Err(ApiError::invalid(format!(
                    "it has more entries than the {most} tokens that there are"
                )));
            }
            biases.extend(tokens.into_iter().map(|token| (token, bias)));
        }
        Ok(biases)
    }
}

impl TryFrom<Value> for LogitBias {
    type Error = &'static str;

    fn try_from(value: Value) -> std::result::Result<Self, Self::Error> {
        let bias = |bias: &Value| {
            if bias == false { Some(f32::NEG_INFINITY) } else { bias.as_f64().map(|bias| bias as f32) }
        };
        let id = |id: i64| id.try_into().ok().map(Target::Id);
        // An object's keys are all strings, so there a number is an id.
        let from_key = |key: String| key.parse().map_or(Some(Target::Text(key)), id);
        let from_item = |item: &Value| match item {
            Value::String(text) => Some(Target::Text(text.clone())),
            number => id(whole_number(number)?),
        };
        let biases = match value {
            Value::Object(map) => {
                map.into_iter().map(|(key, value)| Some((from_key(key)?, bias(&value)?))).collect()
            }
            Value::Array(pairs) => {
                pairs.iter().map(|pair| Some((from_item(&pair[0])?, bias(&pair[1])?))).collect()
            }
            _ => None,
        };
        biases
            .map(Self)
            .ok_or(r#"expected {"ID": BIAS} or [[ID, BIAS]], with an id or a text, and false for a ban"#)
    }
}
