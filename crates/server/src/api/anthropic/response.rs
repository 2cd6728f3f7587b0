//! From an answer to Anthropic's message, or to its events.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use shohin_chat::{Answer, Block, CallBlock, Change, Update};
use shohin_engine::Finish;

use crate::api::shared::report;
use crate::error::ApiError;
use crate::generation::Choice;
use crate::output::Output;
use crate::respond::ResponseEncoder;

/// Clients insist on one. Nothing checks it when it comes back.
const SIGNATURE: &str = "unsigned";

pub struct Encoder {
    pub id: String,
    pub model: String,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "message")]
struct Message<'a> {
    id: String,
    role: &'static str,
    model: &'a str,
    content: Vec<OutputBlock<'a>>,
    #[serde(flatten)]
    ending: Ending<'a>,
    usage: Usage,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Value>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputBlock<'a> {
    Thinking { thinking: &'a str, signature: &'a str },
    Text { text: &'a str },
    ToolUse { id: String, name: &'a str, input: Box<RawValue> },
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Delta<'a> {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: &'a str },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Event<'a> {
    MessageStart { message: Message<'a> },
    ContentBlockStart { index: usize, content_block: OutputBlock<'a> },
    ContentBlockDelta { index: usize, delta: Delta<'a> },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Ending<'a>, usage: Usage },
    MessageStop,
    Ping,
}

#[derive(Serialize)]
struct Ending<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

#[derive(Serialize)]
struct Usage {
    /// Without those that were reused, which is known only once the request has started.
    input_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

impl Encoder {
    fn message<'a>(&'a self, choice: &'a Choice) -> Message<'a> {
        let answer = &choice.answer;
        Message {
            id: format!("msg_{}", self.id),
            role: "assistant",
            model: &self.model,
            content: answer.blocks.iter().enumerate().map(|(index, part)| self.block(index, part)).collect(),
            ending: ending(answer),
            usage: usage(choice),
            timings: answer.summary.as_ref().map(report::timings),
        }
    }

    fn block<'a>(&self, index: usize, part: &'a Block) -> OutputBlock<'a> {
        match part {
            Block::Reasoning(thinking) => OutputBlock::Thinking { thinking, signature: SIGNATURE },
            Block::Content(text) => OutputBlock::Text { text },
            Block::Call(CallBlock { call, json, .. }) => OutputBlock::ToolUse {
                id: format!("toolu_{}{index}", self.id),
                name: &call.name,
                // The model's own spelling keeps every digit of a long number. A call that was cut off has no valid JSON.
                input: RawValue::from_string(json.clone()).unwrap_or_else(|_| raw(&call.arguments)),
            },
        }
    }

    fn send_change(&self, blocks: &[Block], change: &Change, out: &mut Output) {
        match *change {
            Change::Start(index) => {
                let content_block = match self.block(index, &blocks[index]) {
                    OutputBlock::Thinking { .. } => OutputBlock::Thinking { thinking: "", signature: "" },
                    OutputBlock::Text { .. } => OutputBlock::Text { text: "" },
                    OutputBlock::ToolUse { id, name, .. } => {
                        OutputBlock::ToolUse { id, name, input: raw(&json!({})) }
                    }
                };
                send(Event::ContentBlockStart { index, content_block }, out);
            }
            Change::Delta(index, ref text) => {
                let delta = match blocks[index] {
                    Block::Reasoning(_) => Delta::Thinking { thinking: text },
                    Block::Content(_) => Delta::Text { text },
                    Block::Call(_) => Delta::Input { partial_json: text },
                };
                send(Event::ContentBlockDelta { index, delta }, out);
            }
            Change::End(index) => {
                if let Block::Reasoning(_) = blocks[index] {
                    send(
                        Event::ContentBlockDelta { index, delta: Delta::Signature { signature: SIGNATURE } },
                        out,
                    );
                }
                send(Event::ContentBlockStop { index }, out);
            }
        }
    }
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("a JSON value can be written as JSON")
}

fn usage(choice: &Choice) -> Usage {
    let reused = choice.answer.summary.as_ref().map_or(0, |summary| summary.reused_tokens);
    Usage {
        input_tokens: choice.prompt_tokens - reused,
        cache_creation_input_tokens: 0,
        cache_read_input_tokens: reused,
        output_tokens: choice.answer.tokens.len(),
    }
}

fn ending(answer: &Answer) -> Ending<'_> {
    let (reason, stop_sequence) = match answer.summary.as_ref().map(|summary| &summary.finish) {
        Some(Finish::ContextFull | Finish::MemoryFull) => ("model_context_window_exceeded", None),
        _ if answer.was_cut() => ("max_tokens", None),
        _ if answer.has_called() => ("tool_use", None),
        Some(Finish::Stop(sequence)) => ("stop_sequence", Some(sequence.as_str())),
        _ => ("end_turn", None),
    };
    Ending { stop_reason: answer.is_done.then_some(reason), stop_sequence }
}

/// Each event is named after its `type`.
fn send(event: impl Serialize, out: &mut Output) {
    let event = json!(event);
    out.named_event(event["type"].as_str().unwrap_or_default(), &event);
}

impl ResponseEncoder for Encoder {
    fn whole<'a>(&'a self, choices: &'a [Choice]) -> impl Serialize {
        self.message(&choices[0])
    }

    fn opening(&mut self, choices: &[Choice], out: &mut Output) {
        send(Event::MessageStart { message: self.message(&choices[0]) }, out);
    }

    fn update(&mut self, choice: &Choice, update: &Update, out: &mut Output) {
        for change in update.changes() {
            self.send_change(&choice.answer.blocks, change, out);
        }
    }

    fn closing(&mut self, choices: &[Choice], out: &mut Output) {
        send(Event::MessageDelta { delta: ending(&choices[0].answer), usage: usage(&choices[0]) }, out);
        send(Event::MessageStop, out);
    }

    fn failure(&mut self, error: &ApiError, out: &mut Output) {
        send(error.anthropic_body(), out);
    }

    fn ping(&mut self, out: &mut Output) {
        send(Event::Ping, out);
    }
}
