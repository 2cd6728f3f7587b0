//! `POST /v1/chat/completions`, OpenAI's chat route.

mod request;

use serde_json::{Value, json};
use shohin_engine::GeneratedToken;
use shohin_text::{Call, Part};

pub use self::request::{conversation, tool_choice};
use super::report::{self, Envelope};
use crate::blocks::Change;
use crate::error::Result;
use crate::field::Field;
use crate::generation::{Choice, Job, Update};
use crate::options::{self, MAX_TOP_TOKENS};
use crate::respond::{Framing, Wording};
use crate::state::Served;

pub fn prepare(served: &Served, body: &Field<'_>) -> Result<(Job, Chat)> {
    let (wants_scores, top_tokens) =
        (body.get("logprobs").flag()?, body.get("top_logprobs").within(0..=MAX_TOP_TOKENS)?.unwrap_or(0));
    if top_tokens > 0 && !wants_scores {
        return Err(body.get("top_logprobs").fault("it needs logprobs to be true"));
    }
    let chat = Chat {
        envelope: Envelope::new(served, body, "chatcmpl")?,
        wants_scores,
        tells_progress: body.get("return_progress").flag()?,
        tells_timings: body.get("timings_per_token").flag()?,
        tells_drafted: body.get("return_drafted").flag()?,
    };
    Ok((
        conversation(served, body)?.into_job(
            served,
            body,
            options::choices(body)?,
            wants_scores.then_some(top_tokens),
        )?,
        chat,
    ))
}

pub struct Chat {
    envelope: Envelope,
    wants_scores: bool,
    tells_progress: bool,
    tells_timings: bool,
    tells_drafted: bool,
}

const CHUNK: &str = "chat.completion.chunk";

impl Chat {
    fn chunk(&self, choice: &Choice, delta: Value) -> Value {
        self.envelope.around(
            CHUNK,
            [json!({"index": choice.index, "delta": delta, "logprobs": null, "finish_reason": null})],
        )
    }

    fn logprobs(&self, tokens: &[GeneratedToken]) -> Option<Value> {
        let language = self.envelope.served.language();
        let content =
            || report::probabilities(language, report::without_end(language, tokens)).unwrap_or_default();
        self.wants_scores.then(|| json!({"content": content(), "refusal": null}))
    }

    /// The call that is block number `block`.
    fn call(&self, choice: &Choice, block: usize, call: &Call) -> Value {
        let id = format!("call_{}{:x}_{block}", self.envelope.id, choice.index);
        json!({"id": id, "type": "function", "function": {"name": call.name, "arguments": json!(call.arguments).to_string()}})
    }

    fn deltas(&self, choice: &Choice, changes: Vec<Change>) -> Vec<Value> {
        let delta = |change| match change {
            Change::Grew(_, Part::Reasoning(text)) => Some(json!({"reasoning_content": text})),
            Change::Grew(_, Part::Content(text)) => Some(json!({"content": text})),
            Change::Grew(block, Part::Call(call)) => {
                let mut call = self.call(choice, block, &call);
                call["index"] = choice.blocks.all[..block]
                    .iter()
                    .filter(|part| matches!(part, Part::Call(_)))
                    .count()
                    .into();
                Some(json!({"tool_calls": [call]}))
            }
            Change::Opened(..) | Change::Closed(..) => None,
        };
        changes.into_iter().filter_map(delta).map(|delta| self.chunk(choice, delta)).collect()
    }

    fn message(&self, choice: &Choice) -> Value {
        let (mut message, mut calls) =
            (json!({"role": "assistant", "content": choice.content()}), Vec::new());
        for (block, part) in choice.blocks.all.iter().enumerate() {
            match part {
                Part::Reasoning(text) => message["reasoning_content"] = text.as_str().into(),
                Part::Call(call) => calls.push(self.call(choice, block, call)),
                Part::Content(_) => {}
            }
        }
        if !calls.is_empty() {
            message["content"] = Some(choice.content()).filter(|content| !content.is_empty()).into();
            message["tool_calls"] = calls.into();
        }
        message
    }
}

impl Wording for Chat {
    const FRAMING: Framing = Framing::Terminated;

    fn whole(&mut self, choices: &[Choice]) -> Value {
        let word = |choice: &Choice| {
            json!({
                "index": choice.index,
                "message": self.message(choice),
                "logprobs": self.logprobs(&choice.tokens),
                "finish_reason": report::finish_reason(choice),
            })
        };
        Envelope::with_figures(self.envelope.around("chat.completion", choices.iter().map(word)), choices)
    }

    fn opening(&mut self, choices: &[Choice]) -> Vec<Value> {
        choices.iter().map(|choice| self.chunk(choice, json!({"role": "assistant", "content": ""}))).collect()
    }

    fn update(&mut self, choice: &Choice, update: Update) -> Vec<Value> {
        let mut chunks = Vec::new();
        match update {
            Update::Progress => {
                if let Some(progress) = report::progress(choice).filter(|_| self.tells_progress) {
                    chunks.push(self.chunk(choice, json!({})));
                    chunks[0]["prompt_progress"] = progress;
                }
            }
            Update::Token(changes) => {
                chunks = self.deltas(choice, changes);
                if chunks.is_empty() && self.wants_scores {
                    chunks.push(self.chunk(choice, json!({})));
                }
                if let Some(first) = chunks.first_mut() {
                    first["choices"][0]["logprobs"] = self.logprobs(choice.last_token()).into();
                }
                for chunk in &mut chunks {
                    if self.tells_timings {
                        chunk["timings"] = report::timings(choice.summary());
                    }
                    if self.tells_drafted {
                        chunk["drafted"] = choice.last_token()[0].drafted.into();
                    }
                }
            }
            Update::Done(changes) => {
                let mut last = self.chunk(choice, json!({}));
                last["choices"][0]["finish_reason"] = report::finish_reason(choice).into();
                last["timings"] = report::timings(choice.summary());
                chunks = self.deltas(choice, changes);
                chunks.push(last);
            }
        }
        chunks
    }

    fn closing(&mut self, choices: &[Choice]) -> Vec<Value> {
        self.envelope.usage_chunk(CHUNK, choices)
    }
}
