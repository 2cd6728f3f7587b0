//! What the two completion routes put around their choices.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::shared::report::{self, BUILD};
use crate::caller::Context;
use crate::generation::Choice;
use crate::output::Output;
use crate::state::{fresh_id, unix_time};

#[derive(Clone, Copy, Default, Deserialize)]
pub struct StreamOptions {
    include_usage: Option<bool>,
}

/// The fields that every chunk of one response has alike.
#[derive(Serialize)]
pub struct Envelope {
    pub id: String,
    created: u64,
    model: String,
    system_fingerprint: String,
    #[serde(skip)]
    stream_options: StreamOptions,
}

/// A whole response, or one chunk of a stream.
#[derive(Serialize)]
pub struct Completion<'a, C> {
    #[serde(flatten)]
    pub envelope: &'a Envelope,
    pub object: &'static str,
    pub choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timings: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_progress: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drafted: Option<bool>,
}

impl Envelope {
    pub fn new(context: &Context, id_prefix: &str, stream_options: StreamOptions) -> Self {
        // Devices differ in their bits, so the fingerprint names the device.
        let device = context.engine().info().device_name.split(|letter: char| !letter.is_alphanumeric());
        let words = [BUILD].into_iter().chain(device.filter(|word| !word.is_empty()));
        Self {
            id: format!("{id_prefix}-{}", fresh_id()),
            created: unix_time(),
            model: context.model.name.clone(),
            system_fingerprint: Vec::from_iter(words).join("-"),
            stream_options,
        }
    }

    pub fn chunk<C>(&self, object: &'static str, choices: Vec<C>) -> Completion<'_, C> {
        Completion {
            envelope: self,
            object,
            choices,
            usage: None,
            timings: None,
            prompt_progress: None,
            drafted: None,
        }
    }

    /// As [`chunk`](Self::chunk), with the usage and timings of the `finished` choices.
    pub fn with_usage<C>(
        &self,
        object: &'static str,
        choices: Vec<C>,
        finished: &[Choice],
    ) -> Completion<'_, C> {
        let timings = Some(report::timings(finished[0].answer.summary()));
        Completion { usage: Some(usage(finished)), timings, ..self.chunk(object, choices) }
    }

    /// Ends a stream with its usage, if that was asked for.
    pub fn send_usage(&self, object: &'static str, finished: &[Choice], out: &mut Output) {
        if self.stream_options.include_usage == Some(true) {
            out.event(&self.with_usage::<()>(object, Vec::new(), finished));
        }
    }
}

/// The usage of all the choices. A prompt counts once, however many answers it has.
fn usage(choices: &[Choice]) -> Value {
    let firsts = choices.iter().filter(|choice| choice.is_first);
    let prompt: usize = firsts.clone().map(|choice| choice.prompt_tokens).sum();
    let cached: usize = firsts.map(|choice| choice.answer.summary().reused_tokens).sum();
    let completion: usize = choices.iter().map(|choice| choice.answer.tokens.len()).sum();
    let reasoning: usize = choices.iter().map(|choice| choice.answer.reasoning_tokens).sum();
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    })
}
