//! The parts of an answer that the routes word alike.

use std::time::Duration;

use serde_json::{Value, json};
use shohin_engine::{GeneratedToken, Language, Summary, Token};

use crate::error::Result;
use crate::field::Field;
use crate::generation::Choice;
use crate::state::{Served, fresh_id, unix_time};

pub const BUILD: &str = concat!("shohin-", env!("CARGO_PKG_VERSION"));

/// Devices differ in their bits.
fn fingerprint(device: &str) -> String {
    let words = device.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
    Vec::from_iter([BUILD].into_iter().chain(words)).join("-")
}

/// What OpenAI's two completion routes put around their choices.
pub struct Envelope {
    pub served: Served,
    pub id: String,
    id_prefix: &'static str,
    created: u64,
    streams_usage: bool,
}

impl Envelope {
    pub fn new(served: &Served, body: &Field<'_>, id_prefix: &'static str) -> Result<Self> {
        let streams_usage = body.get("stream_options").object()?.get("include_usage").flag()?;
        Ok(Self { served: served.clone(), id: fresh_id(), id_prefix, created: unix_time(), streams_usage })
    }

    pub fn around(&self, object: &str, choices: impl IntoIterator<Item = Value>) -> Value {
        json!({
            "id": format!("{}-{}", self.id_prefix, self.id),
            "object": object,
            "created": self.created,
            "model": self.served.model.name,
            "system_fingerprint": fingerprint(&self.served.engine().info().device_name),
            "choices": Vec::from_iter(choices),
        })
    }

    pub fn with_figures(mut answer: Value, choices: &[Choice]) -> Value {
        answer["usage"] = usage(choices);
        answer["timings"] = timings(choices[0].summary());
        answer
    }

    pub fn usage_chunk(&self, object: &str, choices: &[Choice]) -> Vec<Value> {
        Vec::from_iter(self.streams_usage.then(|| Self::with_figures(self.around(object, []), choices)))
    }
}

pub fn text(tokens: &[GeneratedToken]) -> String {
    tokens.iter().map(|token| token.text.as_str()).collect()
}

/// OpenAI's lists of tokens leave out one that ended the answer.
pub fn without_end<'a>(language: &Language, tokens: &'a [GeneratedToken]) -> &'a [GeneratedToken] {
    tokens
        .split_last()
        .filter(|(last, _)| language.end_tokens().contains(&last.id))
        .map_or(tokens, |(_, rest)| rest)
}

pub fn finish_reason(choice: &Choice) -> &'static str {
    match choice.calls().next() {
        _ if choice.was_cut() => "length",
        Some(_) => "tool_calls",
        None => "stop",
    }
}

/// Of all the choices. A prompt counts once, however many answers it has.
pub fn usage(choices: &[Choice]) -> Value {
    let of_prompts = |count: fn(&Choice) -> usize| {
        choices.iter().filter(|choice| choice.is_first).map(count).sum::<usize>()
    };
    let (prompt, completion) = (
        of_prompts(|choice| choice.prompt_tokens),
        choices.iter().map(|choice| choice.tokens.len()).sum::<usize>(),
    );
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": of_prompts(|choice| choice.summary().reused_tokens)},
        "completion_tokens_details": {"reasoning_tokens": choices.iter().map(|choice| choice.reasoning_tokens).sum::<usize>()},
    })
}

/// For `return_progress`, while the prompt is being read.
pub fn progress(choice: &Choice) -> Option<Value> {
    let summary = choice.summary();
    choice.tokens.is_empty().then(|| {
        json!({
            "total": choice.prompt_tokens,
            "cache": summary.reused_tokens,
            "processed": summary.prompt_tokens(),
            "time_ms": summary.prompt_time.as_millis() as u64,
        })
    })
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
        "cache_diverged_at": summary.diverged_at,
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
