//! JSON schemas, in the wrappings that the APIs give them.

use serde::Deserialize;
use serde_json::{Value, json};
use shohin_chat::Format;

use crate::error::{ApiError, Result};
use crate::parse::parse;

/// The chat API has the schema one level deeper than the others.
#[derive(Deserialize)]
struct ResponseFormat {
    #[serde(rename = "type")]
    kind: Option<String>,
    schema: Option<Schema>,
    json_schema: Option<NamedSchema>,
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Option<Schema>,
}

/// Reads `response_format` or one of its kin; `None` for plain text.
pub fn response_format(value: Value) -> Result<Option<Format>> {
    if value.is_null() || value == json!({}) {
        return Ok(None);
    }
    let ResponseFormat { kind, schema, json_schema } = parse(value)?;
    let path = if json_schema.is_some() { "json_schema.schema" } else { "schema" };
    let schema = json_schema.map_or(schema, |named| named.schema).map(|schema| schema.0);
    match kind.as_deref() {
        Some("text") => Ok(None),
        Some("json_object") => Ok(schema.or(Some(Format::Json(json!({"type": "object"}))))),
        Some("json_schema") => schema.map(Some).ok_or_else(|| ApiError::required(path)),
        _ => Err(ApiError::field("type", "expected text, json_object or json_schema")),
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Schema(pub Format);

impl TryFrom<Value> for Schema {
    type Error = &'static str;

    fn try_from(value: Value) -> std::result::Result<Self, Self::Error> {
        (value.is_object() || value.is_boolean())
            .then_some(Self(Format::Json(value)))
            .ok_or("expected a JSON schema")
    }
}
