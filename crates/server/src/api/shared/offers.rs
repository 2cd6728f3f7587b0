//! What the routes that manage models have in common.

use serde::Deserialize;
use serde_json::Value;
use shohin_catalog::Offer;

use crate::caller::Caller;
use crate::error::{ApiError, Result};
use crate::parse::parse;

#[derive(Deserialize)]
struct Named {
    model: Option<String>,
    /// Ollama's older key.
    name: Option<String>,
}

/// The name in a body that must have one.
pub fn model_name(_: &Caller, body: Value) -> Result<String> {
    let Named { model, name } = parse(body)?;
    model
        .into_iter()
        .chain(name)
        .find(|name| !name.trim().is_empty())
        .ok_or_else(|| ApiError::required("model"))
}

pub fn capability_names(offer: &Offer) -> Vec<&'static str> {
    offer.facts().iter().flat_map(|facts| &facts.capabilities).map(|capability| capability.name()).collect()
}
