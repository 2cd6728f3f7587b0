//! Translates `generation_config.json` into GGUF's `general.sampling` keys.

use std::path::Path;

use serde_json::Value as Json;

use crate::folder::read_json;
use crate::json::from_value;
use crate::{Metadata, Result};

pub fn add_keys(folder: &Path, metadata: &mut Metadata) -> Result<()> {
    let generation: Json = read_json(folder, "generation_config.json")?.unwrap_or_default();
    let place = |key: &str| format!("generation_config.json: {key}");
    if let Some(top_k) = from_value::<Option<i64>>(&place("top_k"), &generation["top_k"])? {
        // Some files write -1 to keep all tokens.
        metadata.insert("general.sampling.top_k", usize::try_from(top_k).unwrap_or(0));
    }
    for (from, to) in [
        ("temperature", "temp"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ] {
        if let Some(value) = from_value::<Option<f64>>(&place(from), &generation[from])? {
            metadata.insert(format!("general.sampling.{to}"), value);
        }
    }
    Ok(())
}
