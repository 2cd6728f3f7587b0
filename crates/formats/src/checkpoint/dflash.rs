//! The settings of a DFlash, DFlash 2 or DSpark checkpoint, which are under `dflash_config` or at the top level.

use serde_json::Value as Json;

use super::keys::{Keys, parse_key, unsupported};
use crate::{Error, Metadata, Result};

/// Settings that would change the drafts, each with its neutral value. Any other value is refused.
const UNIMPLEMENTED: [(&str, f64); 4] = [
    ("output_multiplier", 1.0),
    ("final_logit_softcapping", 0.0),
    ("input_embedding_scale", 1.0),
    ("attention_value_scale", 1.0),
];

pub fn is_drafter(json: &Json) -> bool {
    let class = json["architectures"][0].as_str().unwrap_or_default();
    json["dflash_config"].is_object() || class.contains("DFlash") || class.contains("DSpark")
}

/// The GGUF keys of a drafter with `blocks` blocks. The mask token is a tokenizer key, so it goes straight into
/// `metadata`.
pub fn keys(json: &Json, blocks: usize, metadata: &mut Metadata) -> Result<Keys> {
    let get =
        |key: &str| json["dflash_config"].get(key).filter(|value| !value.is_null()).unwrap_or(&json[key]);
    let number = |key: &str| parse_key::<Option<usize>>(key, get(key));
    let missing = |key: &str| Error::Malformed(format!("config.json has no {key}"));
    let is_set = |&&(key, neutral): &&(&str, f64)| {
        get(key).as_f64().map_or(get(key).is_string(), |value| value != neutral)
    };
    if let Some((key, _)) = UNIMPLEMENTED.iter().find(is_set) {
        return Err(unsupported(key));
    }
    if get("rope_is_neox_style") == false
        || get("markov_head_type").as_str().is_some_and(|kind| kind != "vanilla")
    {
        return Err(unsupported("rope_is_neox_style or markov_head_type"));
    }
    metadata.insert(
        "tokenizer.ggml.mask_token_id",
        number("mask_token_id")?.ok_or_else(|| missing("mask_token_id"))?,
    );

    // GGUF lists the blocks whose inputs are read, as vLLM's speculators format does. Other checkpoints list the
    // blocks whose outputs are read.
    let list = |key: &str| parse_key::<Option<Vec<usize>>>(key, get(key));
    let inputs = list("aux_hidden_state_layer_ids")?;
    let outputs = list("target_layer_ids")?;
    let is_speculators = inputs.is_some() || !json["transformer_layer_config"].is_null();
    let taps =
        inputs.or(outputs.map(|blocks| blocks.into_iter().map(|block| block.saturating_add(1)).collect()));
    let is_dspark = json["architectures"][0].as_str().is_some_and(|class| class.contains("DSpark"));

    let all_slide = get("use_swa") == true;
    let window = number("swa_window_size")?
        .or(number("sliding_window")?)
        .filter(|_| all_slide || get("use_sliding_window") == true);
    let kinds = json["layer_types"].as_array().into_iter().flatten();
    let pattern = if all_slide {
        vec![true; blocks.min(1024)]
    } else {
        kinds.map(|kind| kind == "sliding_attention").collect()
    };
    let mut keys: Keys = vec![
        ("block_size", Some(number("block_size")?.unwrap_or(16).into())),
        ("target_layers", Some(taps.ok_or_else(|| missing("target_layer_ids"))?.into())),
        (
            "sample_from_anchor",
            is_dspark.then(|| get("sample_from_anchor").as_bool().unwrap_or(!is_speculators).into()),
        ),
        ("attention.sliding_window", window.map(Into::into)),
        ("attention.sliding_window_pattern", window.map(|_| pattern.into())),
        ("attention.causal", get("is_causal").as_bool().or(get("causal").as_bool()).map(Into::into)),
    ];
    for key in ["conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"] {
        keys.push((key, number(key)?.map(Into::into)));
    }
    Ok(keys)
}
