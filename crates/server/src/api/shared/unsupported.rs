//! The fields of other servers that change an answer, and that this one does not have.
//!
//! Ignoring one would give an answer that looks right and is not what was asked for. Many clients send every field that
//! they know, so each is refused only if it is on.

use serde_json::Value;

use crate::error::{ApiError, Result};
use crate::parse::parse_field;

/// Numeric fields, each with the value that turns it off.
const NUMBERS: [(&str, f64); 7] = [
    ("mirostat", 0.0),
    ("dynatemp_range", 0.0),
    ("top_a", 0.0),
    ("tfs_z", 1.0),
    ("min_tokens", 0.0),
    ("min_new_tokens", 0.0),
    ("no_repeat_ngram_size", 0.0),
];
/// These are off if they are false or empty.
const OTHERS: [&str; 19] = [
    "post_sampling_probs",
    "grammar_lazy",
    "lora",
    "use_beam_search",
    "include_stop_str_in_output",
    "bad_words",
    "allowed_token_ids",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "regex",
    "ebnf",
    "image_data",
    "prompt_logprobs",
    "chat_template",
    "documents",
    "audio",
];

pub fn refuse(body: &Value) -> Result<()> {
    let refuse = |key: &str, is_on: bool| if is_on { Err(ApiError::unsupported(key)) } else { Ok(()) };
    let number = |key: &str| parse_field::<Option<f64>>(key, &body[key]);
    for (key, off) in NUMBERS {
        refuse(key, number(key)?.is_some_and(|value| value != off))?;
    }
    refuse("truncate_prompt_tokens", number("truncate_prompt_tokens")?.is_some_and(|value| value > 0.0))?;
    refuse("skip_special_tokens", body["skip_special_tokens"] == false)?;
    refuse(
        "modalities",
        body["modalities"].as_array().is_some_and(|kinds| kinds.iter().any(|kind| kind != "text")),
    )?;
    OTHERS.into_iter().try_for_each(|key| refuse(key, is_on(&body[key])))
}

fn is_on(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(_) => true,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_on),
    }
}
