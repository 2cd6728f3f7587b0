//! How an embedding model turns its tokens' states into one vector, from sentence-transformers' files.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::folder::{inside, read_json, require_json};
use crate::{Error, Metadata, Result};

const MODULES: &str = "modules.json";
/// GGUF's number for each way of pooling, with its older and its newer name in sentence-transformers.
const MODES: [(usize, &str, &str); 3] = [
    (1, "pooling_mode_mean_tokens", "mean"),
    (2, "pooling_mode_cls_token", "cls"),
    (3, "pooling_mode_lasttoken", "lasttoken"),
];

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

/// Adds the pooling, and the length that the model was trained for, if the folder has a sentence-transformers model.
pub fn add_keys(folder: &Path, metadata: &mut Metadata) -> Result<()> {
    let architecture = metadata.require::<&str>("general.architecture")?.to_owned();
    for Module { path, r#type } in read_json::<Vec<Module>>(folder, MODULES)?.unwrap_or_default() {
        match r#type.rsplit('.').next() {
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") => {
                let name = format!("{path}/config.json");
                inside(folder, &name, MODULES)?;
                metadata.insert(format!("{architecture}.pooling_type"), mode(&require_json(folder, &name)?)?);
            }
            _ => {
                return Err(Error::Unsupported(format!(
                    "{MODULES} has the module {type:.80?}, which is not supported"
                )));
            }
        }
    }
    let settings: Json = read_json(folder, "sentence_bert_config.json")?.unwrap_or_default();
    if let Some(length) = settings["max_seq_length"].as_u64() {
        metadata.insert(format!("{architecture}.max_seq_length"), length as usize);
    }
    Ok(())
}

fn mode(settings: &Map<String, Json>) -> Result<usize> {
    let flagged = settings.iter().filter(|(key, value)| key.starts_with("pooling_mode_") && **value == true);
    let named = settings.get("pooling_mode").and_then(Json::as_str);
    let chosen = Vec::from_iter(flagged.map(|(key, _)| key.as_str()).chain(named));
    let found = MODES.into_iter().find(|&(_, older, newer)| chosen == [older] || chosen == [newer]);
    let fault = || {
        format!(
            "the pooling {chosen:.40?} is not supported; use a model with mean, cls or last-token pooling"
        )
    };
    found.map(|(number, ..)| number).ok_or_else(|| Error::Unsupported(fault()))
}
