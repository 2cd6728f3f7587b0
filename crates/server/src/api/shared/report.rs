//! The parts of an answer that several APIs write alike.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use shohin_engine::{GeneratedToken, Generation, SamplerKind, Summary, Token, Vocabulary};

use crate::generation::Choice;
use crate::output::List;

pub const BUILD: &str = concat!("shohin-", env!("CARGO_PKG_VERSION"));

pub fn text(tokens: &[GeneratedToken]) -> String {
    tokens.iter().map(|token| token.text.as_str()).collect()
}

/// The bytes of a token, with a control token spelled out.
pub fn spelling(vocabulary: &Vocabulary, token: Token) -> &[u8] {
    vocabulary.tokenizer().map_or(&[], |tokenizer| tokenizer.spelling(token))
}

/// The text of some tokens, with control tokens spelled out.
pub fn spell(vocabulary: &Vocabulary, tokens: &[Token]) -> String {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&token| spelling(vocabulary, token)).copied().collect();
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

/// OpenAI's lists of tokens leave out one that ended the answer.
pub fn without_end<'a>(vocabulary: &Vocabulary, tokens: &'a [GeneratedToken]) -> &'a [GeneratedToken] {
    tokens
        .split_last()
        .filter(|(last, _)| vocabulary.end_tokens().contains(&last.id))
        .map_or(tokens, |(_, rest)| rest)
}

/// `prompt_progress`, while the prompt is being read.
pub fn progress(choice: &Choice) -> Option<Value> {
    let summary = choice.answer.summary();
    choice.answer.tokens.is_empty().then(|| {
        json!({
            "total": choice.prompt_tokens,
            "cache": summary.reused_tokens,
            "processed": summary.prompt_tokens(),
            "time_ms": summary.prompt_time.as_millis() as u64,
        })
    })
}

/// The list for `completion_probabilities` or `logprobs.content`. It is empty if it was not asked for.
#[derive(Clone, Copy)]
pub struct Probabilities<'a> {
    pub vocabulary: &'a Vocabulary,
    pub tokens: &'a [GeneratedToken],
}

#[derive(Serialize)]
struct Probability<'a> {
    id: Token,
    token: Cow<'a, str>,
    bytes: &'a [u8],
    /// With all the digits of an `f64`, so that it reads back as the very same `f32` in any language.
    logprob: f64,
}

#[derive(Serialize)]
struct ChosenToken<'a, Alternatives> {
    #[serde(flatten)]
    chosen: Probability<'a>,
    top_logprobs: Alternatives,
}

impl<'a> Probabilities<'a> {
    /// The list as OpenAI gives it.
    pub fn without_end(vocabulary: &'a Vocabulary, tokens: &'a [GeneratedToken]) -> Self {
        Self { vocabulary, tokens: without_end(vocabulary, tokens) }
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.first().is_none_or(|token| token.log_probabilities.is_none())
    }
}

impl Serialize for Probabilities<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |(id, logprob): (Token, f32)| {
            let bytes = self.vocabulary.bytes(id);
            Probability { id, token: String::from_utf8_lossy(bytes), bytes, logprob: logprob.into() }
        };
        serializer.collect_seq(self.tokens.iter().filter_map(|token| {
            let scores = token.log_probabilities.as_ref()?;
            let top_logprobs = List(scores.top.iter().copied().map(entry));
            Some(ChosenToken { chosen: entry((token.id, scores.chosen)), top_logprobs })
        }))
    }
}

/// llama-server's `timings`.
pub fn timings(summary: &Summary) -> Value {
    let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
    let per_token = |rate: f64| if rate > 0.0 { 1e3 / rate } else { 0.0 };
    json!({
        "cache_n": summary.reused_tokens,
        "cache_diverged_at": summary.diverged_at,
        "cache_miss_n": summary.cache_miss.map_or(0, |miss| miss.tokens),
        "cache_miss_reason": summary.cache_miss.map(|miss| miss.reason.name()),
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

/// A request's settings, under the names of its fields.
pub fn describe_settings(generation: &Generation) -> Value {
    let sampling = &generation.sampling;
    let count = |count: Option<usize>| count.and_then(|count| i64::try_from(count).ok()).unwrap_or(-1);
    // By way of its shortest spelling, or 0.8 would show as 0.800000011920929.
    let number = |number: f32| number.to_string().parse::<f64>().ok();
    // A sampler that is not listed shows the value that turns it off.
    let is_listed = |kind| sampling.samplers.contains(&kind);
    let setting = |kind, value: f32, off: f32| number(if is_listed(kind) { value } else { off });
    json!({
        "seed": sampling.seed.map_or(-1, u64::cast_signed),
        "samplers": Vec::from_iter(sampling.samplers.iter().map(|kind| kind.name())),
        "temperature": setting(SamplerKind::Temperature, sampling.temperature, 1.0),
        "top_k": if is_listed(SamplerKind::TopK) { sampling.top_k } else { 0 },
        "top_p": setting(SamplerKind::TopP, sampling.top_p, 1.0),
        "min_p": setting(SamplerKind::MinP, sampling.min_p, 0.0),
        "typical_p": setting(SamplerKind::TypicalP, sampling.typical_p, 1.0),
        "top_n_sigma": setting(SamplerKind::TopNSigma, sampling.top_n_sigma, -1.0),
        "xtc_probability": setting(SamplerKind::Xtc, sampling.xtc_probability, 0.0),
        "xtc_threshold": number(sampling.xtc_threshold),
        "min_keep": sampling.min_keep,
        "repeat_last_n": count(Some(sampling.penalty_window)),
        "repeat_penalty": setting(SamplerKind::Penalties, sampling.repeat_penalty, 1.0),
        "presence_penalty": setting(SamplerKind::Penalties, sampling.presence_penalty, 0.0),
        "frequency_penalty": setting(SamplerKind::Penalties, sampling.frequency_penalty, 0.0),
        "dry_multiplier": setting(SamplerKind::Dry, sampling.dry_multiplier, 0.0),
        "dry_base": number(sampling.dry_base),
        "dry_allowed_length": sampling.dry_allowed_length,
        "dry_penalty_last_n": count(Some(sampling.dry_window)),
        "dry_sequence_breakers": sampling.dry_sequence_breakers,
        "max_tokens": count(generation.max_tokens),
        "n_predict": count(generation.max_tokens),
        "ignore_eos": generation.ignore_end,
        "speculative.n_max": generation.drafts.max_tokens,
        "speculative.n_min": generation.drafts.min_tokens,
        "speculative.p_min": number(generation.drafts.min_confidence),
    })
}
