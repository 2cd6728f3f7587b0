//! `POST /v1/responses`: from an answer to its items, or to their events.

pub mod history;
mod request;
mod tools;
mod wire;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value, json};
use shohin_chat::{Answer, Block, CallBlock, Change, Update};
use shohin_engine::GeneratedToken;

pub use self::request::ResponsesRequest;
use self::tools::{Alias, CustomInput, ToolKind};
use self::wire::{ContentPart, Event, EventBody, Item, ItemBody, Location, OutputCall, Response, Text};
use crate::api::shared::report::{self, Probabilities};
use crate::caller::Context;
use crate::error::ApiError;
use crate::generation::Choice;
use crate::output::Output;
use crate::respond::ResponseEncoder;
use crate::response_store::StoredResponse;
use crate::state::{ID_LEN, fresh_id, unix_time};

pub struct Encoder {
    context: Context,
    id: String,
    created_at: u64,
    /// The request's fields that each response repeats.
    repeated: Map<String, Value>,
    aliases: HashMap<String, Alias>,
    /// The JSON of the request's input items, if the response is to be stored.
    stored_input: Option<String>,
    events_sent: Cell<usize>,
    /// For the call of a custom tool that is being streamed.
    custom_input: RefCell<CustomInput>,
}

/// The id of the response that an output item belongs to, and the item's index.
fn split_item_id(id: &str) -> Option<(String, usize)> {
    let (response, index) = id.split_once('_')?.1.split_at_checked(ID_LEN)?;
    Some((format!("resp_{response}"), index.parse().ok()?))
}

fn json_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it has only strings for keys")
}

impl Encoder {
    fn new(
        context: &Context,
        mut repeated: Map<String, Value>,
        aliases: HashMap<String, Alias>,
        stored_input: Option<String>,
    ) -> Self {
        for (key, default) in
            [("parallel_tool_calls", json!(true)), ("tool_choice", json!("auto")), ("tools", json!([]))]
        {
            repeated.entry(key).or_insert(default);
        }
        Self {
            context: context.clone(),
            id: fresh_id(),
            created_at: unix_time(),
            repeated,
            aliases,
            stored_input,
            events_sent: Cell::new(0),
            custom_input: RefCell::default(),
        }
    }

    /// The response before any of its answer.
    fn opened(&self) -> Response<'_> {
        Response {
            id: format!("resp_{}", self.id),
            created_at: self.created_at,
            model: &self.context.model.name,
            status: "in_progress",
            output: Vec::new(),
            error: None,
            incomplete_details: None,
            usage: None,
            timings: None,
            store: self.stored_input.is_some(),
            repeated: &self.repeated,
        }
    }

    fn finished<'a>(&'a self, choice: &'a Choice) -> Response<'a> {
        let output =
            (0..choice.answer.blocks.len()).map(|index| self.finished_item(&choice.answer, index, true));
        Response { output: output.collect(), ..self.without_output(choice) }
    }

    fn without_output(&self, Choice { answer, prompt_tokens, .. }: &Choice) -> Response<'_> {
        if !answer.is_done {
            return Response { status: "cancelled", ..self.opened() };
        }
        Response {
            status: if answer.was_cut() { "incomplete" } else { "completed" },
            incomplete_details: answer.was_cut().then(|| json!({"reason": "max_output_tokens"})),
            usage: Some(json!({
                "input_tokens": prompt_tokens,
                "input_tokens_details": {"cached_tokens": answer.summary().reused_tokens, "cache_write_tokens": 0},
                "output_tokens": answer.tokens.len(),
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": prompt_tokens + answer.tokens.len(),
            })),
            timings: Some(report::timings(answer.summary())),
            ..self.opened()
        }
    }

    fn alias(&self, block: &CallBlock) -> &Alias {
        &self.aliases[&block.call.name]
    }

    /// All of a block's text, or none of it, under its key.
    fn text(&self, block: &Block, is_empty: bool) -> Text {
        let (key, text): (fn(String) -> Text, _) = match block {
            Block::Reasoning(text) | Block::Content(text) => (Text::Whole, text.clone()),
            Block::Call(call) if self.alias(call).kind == ToolKind::Custom => {
                (Text::Input, CustomInput::default().more(&call.json))
            }
            Block::Call(call) => (Text::Arguments, call.json.clone()),
        };
        key(if is_empty { String::new() } else { text })
    }

    /// The one entry in the `content` of a block, with this `text` and these `tokens`. A call has none.
    fn content_part<'a>(
        &'a self,
        part: &Block,
        text: &'a str,
        tokens: &'a [GeneratedToken],
    ) -> Option<ContentPart<'a>> {
        match self.logprobs(part, tokens) {
            Some(logprobs) => Some(ContentPart::OutputText { text, annotations: [], logprobs }),
            None => matches!(part, Block::Reasoning(_)).then_some(ContentPart::ReasoningText { text }),
        }
    }

    fn finished_part<'a>(
        &'a self,
        answer: &'a Answer,
        index: usize,
        with_logprobs: bool,
    ) -> Option<ContentPart<'a>> {
        let part @ (Block::Reasoning(text) | Block::Content(text)) = &answer.blocks[index] else {
            return None;
        };
        self.content_part(part, text, if with_logprobs { answer.block_tokens(index) } else { &[] })
    }

    /// Only blocks of content have them.
    fn logprobs<'a>(&'a self, part: &Block, tokens: &'a [GeneratedToken]) -> Option<Probabilities<'a>> {
        matches!(part, Block::Content(_))
            .then(|| Probabilities::without_end(self.context.vocabulary(), tokens))
    }

    fn item<'a>(
        &'a self,
        index: usize,
        part: &'a Block,
        status: &'static str,
        content: Option<ContentPart<'a>>,
    ) -> Item<'a> {
        let content = Vec::from_iter(content);
        let body = match part {
            Block::Reasoning(_) => ItemBody::Reasoning { summary: [], content },
            Block::Content(_) => ItemBody::Message { role: "assistant", content },
            Block::Call(block) => {
                let Alias { name, namespace, kind } = self.alias(block);
                let call_id = format!("call_{}{index}", self.id);
                let text = self.text(part, status == "in_progress");
                let call = |call_id| OutputCall { call_id, name, namespace: namespace.as_deref(), text };
                match kind {
                    ToolKind::Function => ItemBody::FunctionCall(call(call_id)),
                    ToolKind::Custom => ItemBody::CustomToolCall(call(call_id)),
                    ToolKind::Search => ItemBody::ToolSearchCall {
                        call_id,
                        execution: "client",
                        arguments: &block.call.arguments,
                    },
                }
            }
        };
        Item { id: self.location(index, part).item_id, status, body }
    }

    fn finished_item<'a>(&'a self, answer: &'a Answer, index: usize, with_logprobs: bool) -> Item<'a> {
        let block = &answer.blocks[index];
        let is_cut = match block {
            Block::Call(call) => !call.is_complete,
            _ => answer.was_cut() && index + 1 == answer.blocks.len(),
        };
        let status = if is_cut { "incomplete" } else { "completed" };
        self.item(index, block, status, self.finished_part(answer, index, with_logprobs))
    }

    fn location(&self, index: usize, part: &Block) -> Location {
        let (prefix, content_index) = match part {
            Block::Reasoning(_) => ("rs", Some(0)),
            Block::Content(_) => ("msg", Some(0)),
            Block::Call(_) => ("fc", None),
        };
        Location { output_index: index, item_id: format!("{prefix}_{}{index}", self.id), content_index }
    }

    fn send(&self, kind: &str, body: EventBody<'_>, out: &mut Output) {
        self.send_named(&format!("response.{kind}"), body, out);
    }

    fn send_named(&self, kind: &str, body: EventBody<'_>, out: &mut Output) {
        let sequence_number = self.events_sent.replace(self.events_sent.get() + 1);
        out.named_event(kind, &Event { kind, sequence_number, body });
    }

    fn send_response(&self, kind: &str, response: Response<'_>, out: &mut Output) {
        self.send(kind, EventBody::Response { response: response.into() }, out);
    }

    fn send_failure(&self, code: &Value, message: &str, out: &mut Output) {
        let error = Some(json!({"code": code, "message": message}));
        self.send_response("failed", Response { status: "failed", error, ..self.opened() }, out);
    }

    /// A whole stream, for a prompt that is too long.
    fn send_overflow(&self, error: &ApiError, out: &mut Output) {
        self.send_response("created", self.opened(), out);
        // LangChain looks for these words.
        let message = format!("the input exceeds the context window: {}", error.message);
        let mut error = error.body()["error"].take();
        error["message"] = message.as_str().into();
        let fields =
            json!({"code": error["code"], "message": message, "param": error["param"], "error": error});
        self.send_named("error", EventBody::Error { fields }, out);
        self.send_failure(&error["code"], &message, out);
    }

    fn send_change(&self, answer: &Answer, change: &Change, out: &mut Output) {
        let index = change.block();
        let block = &answer.blocks[index];
        let location = || self.location(index, block);
        let call = if let Block::Call(call) = block { Some(call) } else { None };
        let alias = call.map(|call| self.alias(call));
        // The events of its text. A search has none.
        let stream = match (block, alias.map(|alias| alias.kind)) {
            (Block::Reasoning(_), _) => Some("reasoning_text"),
            (Block::Content(_), _) => Some("output_text"),
            (_, Some(ToolKind::Function)) => Some("function_call_arguments"),
            (_, Some(ToolKind::Custom)) => Some("custom_tool_call_input"),
            _ => None,
        };
        let is_custom = alias.is_some_and(|alias| alias.kind == ToolKind::Custom);
        let is_cut_call = call.is_some_and(|call| !call.is_complete);
        match change {
            Change::Start(_) => {
                self.custom_input.take();
                let item = self.item(index, block, "in_progress", None);
                self.send("output_item.added", EventBody::Item { output_index: index, item }, out);
                if let Some(part) = self.content_part(block, "", &[]) {
                    self.send("content_part.added", EventBody::Part { location: location(), part }, out);
                }
            }
            Change::Delta(_, delta) => {
                let delta = match call {
                    Some(call) if is_custom => self.custom_input.borrow_mut().more(&call.json),
                    _ => delta.clone(),
                };
                if let Some(stream) = stream.filter(|_| !delta.is_empty()) {
                    let logprobs = self.logprobs(block, answer.last_delta_tokens(index));
                    let body = EventBody::Text {
                        location: location(),
                        text: Text::Delta(delta),
                        name: None,
                        logprobs,
                    };
                    self.send(&format!("{stream}.delta"), body, out);
                }
            }
            // Half a patch may well be a valid patch, and a client runs a custom call as soon as its item is done.
            Change::End(_) if is_custom && is_cut_call => {}
            Change::End(_) => {
                if let Some(stream) = stream.filter(|_| !is_cut_call) {
                    let logprobs = self.logprobs(block, answer.block_tokens(index));
                    let name = alias.map(|alias| alias.name.as_str());
                    let body = EventBody::Text {
                        location: location(),
                        text: self.text(block, false),
                        name,
                        logprobs,
                    };
                    self.send(&format!("{stream}.done"), body, out);
                }
                if let Some(part) = self.finished_part(answer, index, true) {
                    self.send("content_part.done", EventBody::Part { location: location(), part }, out);
                }
                let item = self.finished_item(answer, index, true);
                self.send("output_item.done", EventBody::Item { output_index: index, item }, out);
            }
        }
    }
}

impl ResponseEncoder for Encoder {
    fn whole<'a>(&'a self, choices: &'a [Choice]) -> impl Serialize {
        self.finished(&choices[0])
    }

    fn opening(&mut self, _: &[Choice], out: &mut Output) {
        self.send_response("created", self.opened(), out);
        self.ping(out);
    }

    fn update(&mut self, choice: &Choice, update: &Update, out: &mut Output) {
        for change in update.changes() {
            self.send_change(&choice.answer, change, out);
        }
    }

    fn closing(&mut self, choices: &[Choice], out: &mut Output) {
        let response = self.finished(&choices[0]);
        self.send_response(response.status, response, out);
    }

    fn on_finished(&self, choices: &[Choice]) {
        let Some(input) = self.stored_input.clone() else { return };
        let answer = &choices[0].answer;
        let head = self.without_output(&choices[0]);
        let response = StoredResponse {
            previous: self.repeated.get("previous_response_id").and_then(Value::as_str).map(str::to_owned),
            input,
            output: (0..answer.blocks.len())
                .map(|index| json_text(&self.finished_item(answer, index, false)))
                .collect(),
            head: json_text(&head),
        };
        self.context.caller.stored_responses().insert(head.id, Arc::new(response));
    }

    fn failure(&mut self, error: &ApiError, out: &mut Output) {
        self.send_failure(&json!("server_error"), &error.message, out);
    }

    fn ping(&mut self, out: &mut Output) {
        self.send_response("in_progress", self.opened(), out);
    }
}
