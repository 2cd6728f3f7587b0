//! Helpers for translating `config.json` into GGUF keys, shared by all architectures.

use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::{Error, Result, Value};

/// GGUF keys without their architecture's prefix. A key whose value is `None` is not written.
pub type Keys = Vec<(&'static str, Option<Value>)>;

pub fn parse<T: DeserializeOwned>(json: &Json) -> Result<T> {
    crate::json::from_value("config.json", json)
}

/// Like [`parse`], for the value of one `key`.
pub fn parse_key<T: DeserializeOwned>(key: &str, value: &Json) -> Result<T> {
    crate::json::from_value(&format!("config.json: {key}"), value)
}

pub fn unsupported(setting: &str) -> Error {
    Error::Unsupported(format!("config.json sets {setting}, which is not supported; use a model without it"))
}
