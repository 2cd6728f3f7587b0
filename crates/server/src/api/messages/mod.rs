//! `POST /v1/messages`, Anthropic's route.

mod request;

use axum::Json;
use serde_json::{Value, json};
use shohin_engine::Finish;
use shohin_text::Part;

use self::request::conversation;
use super::report;
use crate::blocks::Change;
use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::generation::{Choice, Job, Update};
use crate::respond::{Framing, Wording};
use crate::state::{Served, fresh_id};

const DEFAULT_MAX_TOKENS: usize = 4096;
/// Clients insist on one. Nothing checks it when it comes back.
const SIGNATURE: &str = "unsigned";

pub fn prepare(served: &Served, body: &Field<'_>) -> Result<(Job, Messages)> {
    let mut job = conversation(served, body)?.into_job(served, body, 1, None)?;
    job.limit_by_default(DEFAULT_MAX_TOKENS);
    Ok((job, Messages { id: fresh_id(), model: served.model.name.clone() }))
}

pub async fn count_tokens(served: Served, body: Body) -> Result<Json<Value>> {
    body.read(move |body| {
        Ok(Json(json!({"input_tokens": conversation(&served, body)?.tokens(&served, body)?.0.len()})))
    })
    .await
}

pub struct Messages {
    id: String,
    model: String,
}

impl Messages {
    fn block(&self, index: usize, part: &Part) -> Value {
        match part {
            Part::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": SIGNATURE}),
            Part::Content(text) => json!({"type": "text", "text": text}),
            Part::Call(call) => {
                json!({"type": "tool_use", "id": format!("toolu_{}{index}", self.id), "name": call.name, "input": call.arguments})
            }
        }
    }

    /// As it is before any of the answer.
    fn message(&self, choice: &Choice) -> Value {
        json!({
            "id": format!("msg_{}", self.id),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage(choice),
        })
    }

    fn events(&self, change: Change) -> Vec<Value> {
        let delta = |index: usize, delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
        match change {
            Change::Opened(index, part) => {
                let mut block = self.block(index, &part);
                match part {
                    Part::Reasoning(_) => (block["thinking"], block["signature"]) = (json!(""), json!("")),
                    Part::Content(_) => block["text"] = json!(""),
                    Part::Call(_) => block["input"] = json!({}),
                }
                vec![json!({"type": "content_block_start", "index": index, "content_block": block})]
            }
            Change::Grew(index, part) => vec![delta(
                index,
                match part {
                    Part::Reasoning(text) => json!({"type": "thinking_delta", "thinking": text}),
                    Part::Content(text) => json!({"type": "text_delta", "text": text}),
                    Part::Call(call) => {
                        json!({"type": "input_json_delta", "partial_json": json!(call.arguments).to_string()})
                    }
                },
            )],
            Change::Closed(index, part) => {
                let signature = matches!(part, Part::Reasoning(_))
                    .then(|| delta(index, json!({"type": "signature_delta", "signature": SIGNATURE})));
                signature.into_iter().chain([json!({"type": "content_block_stop", "index": index})]).collect()
            }
        }
    }
}

/// Here the input leaves out what was reused, which is known only once the request has started.
fn usage(choice: &Choice) -> Value {
    let reused = choice.summary.as_ref().map_or(0, |summary| summary.reused_tokens);
    json!({
        "input_tokens": choice.prompt_tokens - reused,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": reused,
        "output_tokens": choice.tokens.len(),
    })
}

/// The reason, and the stop sequence.
fn ending(choice: &Choice) -> (&'static str, Option<&str>) {
    match &choice.summary().finish {
        _ if choice.was_cut() => ("max_tokens", None),
        _ if choice.calls().next().is_some() => ("tool_use", None),
        Finish::Stop(sequence) => ("stop_sequence", Some(sequence)),
        _ => ("end_turn", None),
    }
}

impl Wording for Messages {
    const FRAMING: Framing = Framing::Named;

    fn whole(&mut self, choices: &[Choice]) -> Value {
        let (choice, mut message) = (&choices[0], self.message(&choices[0]));
        message["content"] =
            choice.blocks.all.iter().enumerate().map(|(index, part)| self.block(index, part)).collect();
        (message["stop_reason"], message["stop_sequence"]) =
            (ending(choice).0.into(), ending(choice).1.into());
        message["timings"] = report::timings(choice.summary());
        message
    }

    fn opening(&mut self, choices: &[Choice]) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message(&choices[0])})]
    }

    fn update(&mut self, _: &Choice, update: Update) -> Vec<Value> {
        let (Update::Token(changes) | Update::Done(changes)) = update else { return Vec::new() };
        changes.into_iter().flat_map(|change| self.events(change)).collect()
    }

    fn closing(&mut self, choices: &[Choice]) -> Vec<Value> {
        let (reason, sequence) = ending(&choices[0]);
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        vec![
            json!({"type": "message_delta", "delta": delta, "usage": usage(&choices[0])}),
            json!({"type": "message_stop"}),
        ]
    }

    fn failure(&mut self, error: &ApiError) -> Value {
        error.anthropic_body()
    }

    fn ping(&mut self) -> Option<Value> {
        Some(json!({"type": "ping"}))
    }
}
