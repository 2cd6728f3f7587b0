//! The parts of an answer that the routes word alike.

use std::time::Duration;

use serde_json::{Value, json};
use shohin_engine::{GeneratedToken, Language, Summary, Token};

pub fn text(tokens: &[GeneratedToken]) -> String {
    tokens.iter().map(|token| token.text.as_str()).collect()
}

/// The list for `completion_probabilities` or `logprobs.content`, if it was asked for. The numbers
/// read back as the very same `f32`s.
pub fn probabilities(language: &Language, tokens: &[GeneratedToken]) -> Option<Vec<Value>> {
    let entry = |id: Token, log_probability: f32| {
        let bytes = language.bytes(id);
        json!({"id": id, "token": String::from_utf8_lossy(bytes), "bytes": bytes, "logprob": log_probability})
    };
    let with_alternatives = |token: &GeneratedToken| {
        let probabilities = token.log_probabilities.as_ref()?;
        let mut chosen = entry(token.id, probabilities.chosen);
        chosen["top_logprobs"] = probabilities.top.iter().map(|&(id, value)| entry(id, value)).collect();
        Some(chosen)
    };
    tokens.iter().map(with_alternatives).collect::<Option<Vec<_>>>().filter(|entries| !entries.is_empty())
}

pub fn timings(summary: &Summary) -> Value {
    let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
    let per_token = |rate: f64| if rate > 0.0 { 1e3 / rate } else { 0.0 };
    json!({
        "cache_n": summary.reused_tokens,
        "prompt_n": summary.read_tokens,
        "prompt_ms": milliseconds(summary.prompt_time),
        "prompt_per_token_ms": per_token(summary.prompt_rate()),
        "prompt_per_second": summary.prompt_rate(),
        "predicted_n": summary.generated_tokens,
        "predicted_ms": milliseconds(summary.generation_time),
        "predicted_per_token_ms": per_token(summary.generation_rate()),
        "predicted_per_second": summary.generation_rate(),
        "draft_n": summary.drafted_tokens,
        "draft_n_accepted": summary.accepted_tokens,
    })
}
