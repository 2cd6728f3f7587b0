//! `POST /v1/responses`, OpenAI's newer route, without its stored state.

mod request;

use serde_json::{Value, json};
use shohin_text::{Call, Part};

use self::request::Aliases;
use super::report;
use crate::blocks::Change;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::generation::{Choice, Job, Update};
use crate::options::MAX_TOP_TOKENS;
use crate::respond::{Framing, Wording};
use crate::state::{Served, fresh_id, unix_time};

/// The request's fields that a response repeats.
const REPEATED: [&str; 11] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "top_logprobs",
];

pub fn prepare(served: &Served, body: &Field<'_>) -> Result<(Job, Responses)> {
    let ((conversation, aliases), id) = (request::conversation(body)?, fresh_id());
    let included: Vec<&str> = body.get("include").optional()?.unwrap_or_default();
    let top_tokens = body.get("top_logprobs").within(0..=MAX_TOP_TOKENS)?.filter(|&count| count > 0);
    let top_tokens = top_tokens.or(included.contains(&"message.output_text.logprobs").then_some(0));
    let mut opened = json!({
        "id": format!("resp_{id}"),
        "object": "response",
        "created_at": unix_time(),
        "model": served.model.name,
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "usage": null,
        "store": false,
        "parallel_tool_calls": true,
        "tool_choice": "auto",
        "tools": [],
    });
    REPEATED
        .into_iter()
        .filter(|&key| !body.value[key].is_null())
        .for_each(|key| opened[key] = body.value[key].clone());
    Ok((
        conversation.into_job(served, body, 1, top_tokens)?,
        Responses { served: served.clone(), id, opened, aliases, events: 0 },
    ))
}

pub struct Responses {
    served: Served,
    id: String,
    /// The response as it is before any of the answer.
    opened: Value,
    aliases: Aliases,
    events: usize,
}

impl Responses {
    fn event(&mut self, kind: &str, mut fields: Value) -> Value {
        fields["type"] = format!("response.{kind}").into();
        fields["sequence_number"] = self.events.into();
        self.events += 1;
        fields
    }

    /// For the block of that number, or for its last piece.
    fn logprobs(&self, choice: &Choice, block: usize, only_last: bool) -> Vec<Value> {
        let (language, tokens) = (self.served.language(), choice.tokens_of(block, only_last));
        report::probabilities(language, report::without_end(language, tokens)).unwrap_or_default()
    }

    /// The name of a call's payload, and the payload.
    fn payload(&self, call: &Call) -> (&'static str, String) {
        match call
            .arguments
            .get("input")
            .and_then(Value::as_str)
            .filter(|_| self.aliases[&call.name].is_custom)
        {
            Some(input) => ("input", input.to_owned()),
            None => ("arguments", json!(call.arguments).to_string()),
        }
    }

    fn item(&self, choice: &Choice, index: usize, part: &Part) -> Value {
        let mut item = match part {
            Part::Reasoning(text) => {
                json!({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]})
            }
            Part::Content(text) => {
                let part = json!({"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs(choice, index, false)});
                json!({"type": "message", "role": "assistant", "content": [part]})
            }
            Part::Call(call) => {
                let (alias, (key, payload)) = (&self.aliases[&call.name], self.payload(call));
                let kind = if key == "input" { "custom_tool_call" } else { "function_call" };
                let mut item = json!({"type": kind, "call_id": format!("call_{}{index}", self.id), "name": alias.name, key: payload});
                alias.namespace.iter().for_each(|namespace| item["namespace"] = namespace.as_str().into());
                item
            }
        };
        let is_cut = choice.is_done
            && choice.was_cut()
            && index + 1 == choice.blocks.all.len()
            && !matches!(part, Part::Call(_));
        item["id"] = self.item_id(index, part).into();
        item["status"] = if is_cut { "incomplete" } else { "completed" }.into();
        item
    }

    /// Each with its name and its fields.
    fn events_of(&self, choice: &Choice, change: &Change) -> Vec<(String, Value)> {
        let (Change::Opened(index, part) | Change::Grew(index, part) | Change::Closed(index, part)) = change;
        let (stream, key, text) = match part {
            Part::Reasoning(text) => ("reasoning_text", "text", text.clone()),
            Part::Content(text) => ("output_text", "text", text.clone()),
            Part::Call(call) => match self.payload(call) {
                ("input", input) => ("custom_tool_call_input", "input", input),
                (key, arguments) => ("function_call_arguments", key, arguments),
            },
        };
        let is_text = key == "text";
        let mut events = Vec::new();
        match change {
            Change::Opened(..) => {
                let mut item = self.item(choice, *index, part);
                item["status"] = "in_progress".into();
                if is_text {
                    let mut part = std::mem::replace(&mut item["content"], json!([]))[0].take();
                    part["text"] = "".into();
                    part.get_mut("logprobs").into_iter().for_each(|list| *list = json!([]));
                    events.push(("content_part.added".to_owned(), json!({"part": part})));
                } else {
                    item[key] = "".into();
                }
                events.insert(0, ("output_item.added".to_owned(), json!({"item": item})));
            }
            Change::Grew(..) => events.push((format!("{stream}.delta"), json!({"delta": text}))),
            Change::Closed(..) => {
                let item = self.item(choice, *index, part);
                events.push((
                    format!("{stream}.done"),
                    if is_text { json!({key: text}) } else { json!({key: text, "name": item["name"]}) },
                ));
                events.extend(
                    is_text.then(|| ("content_part.done".to_owned(), json!({"part": item["content"][0]}))),
                );
                events.push(("output_item.done".to_owned(), json!({"item": item})));
            }
        }
        for (name, fields) in &mut events {
            fields["output_index"] = (*index).into();
            if !name.starts_with("output_item") {
                fields["item_id"] = self.item_id(*index, part).into();
                if is_text {
                    fields["content_index"] = 0.into();
                }
            }
            if name.starts_with("output_text") {
                fields["logprobs"] = self.logprobs(choice, *index, name.ends_with("delta")).into();
            }
        }
        events
    }

    fn item_id(&self, index: usize, part: &Part) -> String {
        let prefix = match part {
            Part::Reasoning(_) => "rs",
            Part::Content(_) => "msg",
            Part::Call(_) => "fc",
        };
        format!("{prefix}_{}{index}", self.id)
    }
}

impl Wording for Responses {
    const FRAMING: Framing = Framing::Named;

    fn whole(&mut self, choices: &[Choice]) -> Value {
        let (choice, mut response) = (&choices[0], self.opened.clone());
        response["output"] = choice
            .blocks
            .all
            .iter()
            .enumerate()
            .map(|(index, part)| self.item(choice, index, part))
            .collect();
        response["status"] = if choice.was_cut() { "incomplete" } else { "completed" }.into();
        response["incomplete_details"] =
            choice.was_cut().then(|| json!({"reason": "max_output_tokens"})).into();
        response["usage"] = json!({
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.summary().reused_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.tokens.len(),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": choice.prompt_tokens + choice.tokens.len(),
        });
        response["timings"] = report::timings(choice.summary());
        response
    }

    fn opening(&mut self, _: &[Choice]) -> Vec<Value> {
        ["created", "in_progress"].map(|kind| self.event(kind, json!({"response": self.opened}))).into()
    }

    fn update(&mut self, choice: &Choice, update: Update) -> Vec<Value> {
        let (Update::Token(changes) | Update::Done(changes)) = update else { return Vec::new() };
        let events: Vec<_> = changes.iter().flat_map(|change| self.events_of(choice, change)).collect();
        events.into_iter().map(|(kind, fields)| self.event(&kind, fields)).collect()
    }

    fn closing(&mut self, choices: &[Choice]) -> Vec<Value> {
        let response = self.whole(choices);
        vec![self.event(
            if choices[0].was_cut() { "incomplete" } else { "completed" },
            json!({"response": response}),
        )]
    }

    fn failure(&mut self, error: &ApiError) -> Value {
        let mut response = self.opened.clone();
        (response["status"], response["error"]) =
            ("failed".into(), json!({"code": "server_error", "message": error.message}));
        self.event("failed", json!({"response": response}))
    }

    fn ping(&mut self) -> Option<Value> {
        Some(self.event("in_progress", json!({"response": self.opened})))
    }
}
