//! From the items of OpenAI's Responses API to a chat.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use shohin_chat::{Chat, Message, Role};

use super::history::History;
use super::tools::{SEARCH_TOOL, Tools, prefix};
use super::{Encoder, json_text};
use crate::api::openai::settings::{Reasoning, tool_choice};
use crate::api::shared::content::{Content, Media, Unreadable};
use crate::api::shared::images::ImageReader;
use crate::api::shared::tools::{Arguments, CallId, tool_call};
use crate::api::shared::{CommonFields, TopTokens};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::generation::Job;
use crate::output::Output;
use crate::parse::{Int, Tagged, each, parse};
use crate::respond::Endpoint;

/// The request's fields that a response repeats.
const REPEATED: [&str; 12] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "top_logprobs",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ResponsesRequest {
    instructions: String,
    input: Value,
    tools: Vec<Tagged>,
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    reasoning: Reasoning,
    include: Vec<String>,
    top_logprobs: Option<TopTokens>,
    background: bool,
    store: Option<bool>,
    previous_response_id: Option<String>,
    conversation: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
    #[serde(skip)]
    repeated: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Item {
    Message {
        role: Role,
        #[serde(default)]
        content: Content,
    },
    Reasoning {
        content: Option<Vec<Value>>,
        summary: Option<Vec<Value>>,
    },
    FunctionCall(InputCall),
    CustomToolCall(InputCall),
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        #[serde(default)]
        call_id: CallId,
        #[serde(default)]
        output: Content,
    },
    AdditionalTools {
        tools: Vec<Tagged>,
    },
    ToolSearchCall {
        #[serde(default)]
        call_id: CallId,
        #[serde(default)]
        arguments: Arguments,
    },
    ToolSearchOutput {
        #[serde(default)]
        call_id: CallId,
        #[serde(default)]
        tools: Vec<Tagged>,
    },
}

/// The types of [`Item`].
const ITEM_TYPES: [&str; 9] = [
    "message",
    "reasoning",
    "function_call",
    "custom_tool_call",
    "function_call_output",
    "custom_tool_call_output",
    "additional_tools",
    "tool_search_call",
    "tool_search_output",
];

/// An earlier call, or a tool that `tool_choice` names.
#[derive(Deserialize)]
struct InputCall {
    #[serde(default)]
    call_id: CallId,
    namespace: Option<String>,
    name: String,
    #[serde(default)]
    arguments: Arguments,
    /// The text that was given to a custom tool.
    #[serde(default)]
    input: Value,
}

impl Endpoint for ResponsesRequest {
    type Encoder = Encoder;
    const PROMPT_FIELD: &str = "input";

    fn parse(body: Value) -> Result<Self> {
        let repeated = REPEATED.into_iter().filter_map(|key| Some((key.to_owned(), body.get(key)?.clone())));
        Ok(Self { repeated: repeated.collect(), ..parse(body)? })
    }

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Encoder)> {
        for (field, given) in [("conversation", self.conversation), ("prompt", self.prompt)] {
            if given.is_some() {
                return Err(ApiError::field(
                    field,
                    "only responses are stored here; use previous_response_id",
                ));
            }
        }
        if self.background {
            return Err(ApiError::unsupported("background"));
        }
        let mut history = History::new(&context.caller);
        let earlier = self.previous_response_id.as_deref().map(|id| history.items_up_to(id)).transpose()?;
        let input = match self.input {
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            Value::Array(items) if !items.is_empty() => each("input", items, |item| history.resolve(item))?,
            _ => return Err(ApiError::field("input", "expected a string, or a list of at least one item")),
        };
        let stored_input = (self.store != Some(false)).then(|| json_text(&input));

        let mut reader = ItemReader::default();
        if !self.instructions.is_empty() {
            reader.messages.push(Message::system(self.instructions));
        }
        for tool in reader.tools.read(self.tools, None)? {
            reader.tools.list.add(tool);
        }
        let images = &ImageReader::new(context);
        each("previous_response_id", earlier.unwrap_or_default(), |item| {
            reader.add(parse(item)?, Media { images, unreadable: Unreadable::Note })
        })?;
        let input =
            Media::for_each(images, input, |item| item["role"] == "system" || item["role"] == "developer");
        each("input", input, |(item, media)| reader.add(parse(item)?, media))?;

        let mut chat = Chat::new(reader.messages);
        chat.tools = reader.tools.list.finish();
        chat.tool_choice = tool_choice(self.tool_choice, |named| Ok(parse::<InputCall>(named)?.full_name()))?;
        chat.one_call_only = self.parallel_tool_calls == Some(false);
        chat.reasoning.effort = self.reasoning.effort;

        let mut job = common.chat_job(context, chat)?;
        let includes_logprobs = self.include.iter().any(|name| name == "message.output_text.logprobs");
        let top_tokens = self.top_logprobs.and_then(Int::count).unwrap_or(0);
        job.generation.log_probabilities = (includes_logprobs || top_tokens > 0).then_some(top_tokens);
        Ok((job, Encoder::new(context, self.repeated, reader.tools.aliases, stored_input)))
    }

    /// Codex learns that its context is full only from a stream.
    fn stream_overflow(context: &Context, error: &ApiError, out: &mut Output) {
        Encoder::new(context, Map::new(), HashMap::new(), None).send_overflow(error, out);
    }
}

impl InputCall {
    /// The model's name for the tool.
    fn full_name(&self) -> String {
        prefix(self.namespace.as_deref()) + &self.name
    }
}

/// Gathers the messages and the tools of a request's items.
#[derive(Default)]
struct ItemReader {
    messages: Vec<Message>,
    tools: Tools,
}

impl ItemReader {
    fn add(&mut self, item: Tagged, media: Media<'_>) -> Result<()> {
        if let Some(kind) = item.kind().filter(|kind| !ITEM_TYPES.contains(kind))
            && (media.unreadable == Unreadable::Note || kind.ends_with("_call") || kind.ends_with("_output"))
        {
            // It is what one of OpenAI's own tools did, in a chat that began there. Refusing it would end the chat.
            log::info!("an item of the type {kind:.60?} cannot be read, so the model is not told of it");
            return Ok(());
        }
        let messages = &mut self.messages;
        match item.parse(Some("message"), "expected a message, reasoning, a call or its output")? {
            Item::Message { role: Role::Tool, .. } => {
                return Err(ApiError::field(
                    "role",
                    "expected system, developer, user or assistant, not \"tool\"",
                ));
            }
            Item::Message { role: Role::Assistant, content } => append(
                &mut assistant_turn(messages).content,
                &content.read("content", Role::Assistant, "\n", media)?.content,
            ),
            Item::Message { role, content } => messages.push(content.read("content", role, "\n", media)?),
            Item::Reasoning { content, summary } => {
                let given = [("content", content), ("summary", summary)];
                if let Some((field, parts)) =
                    given.into_iter().find(|(_, parts)| parts.as_ref().is_some_and(|parts| !parts.is_empty()))
                {
                    let text = Content(parts.into()).read(field, Role::Assistant, "\n", media)?.content;
                    append(assistant_turn(messages).reasoning.get_or_insert_default(), &text);
                }
            }
            Item::FunctionCall(call) => {
                let name = call.full_name();
                assistant_turn(messages).tool_calls.push(tool_call(call.call_id, name, call.arguments));
            }
            Item::CustomToolCall(call) => {
                let name = call.full_name();
                let arguments = Arguments(Map::from_iter([("input".to_owned(), call.input)]));
                assistant_turn(messages).tool_calls.push(tool_call(call.call_id, name, arguments));
            }
            Item::ToolSearchCall { call_id, arguments } => {
                assistant_turn(messages).tool_calls.push(tool_call(
                    call_id,
                    SEARCH_TOOL.to_owned(),
                    arguments,
                ));
            }
            Item::FunctionCallOutput { call_id, output } => {
                let mut result = output.tool_result("output", media)?;
                result.tool_call_id = call_id.0;
                messages.push(result);
            }
            Item::ToolSearchOutput { call_id, tools } => {
                let mut result = Message::tool(if tools.is_empty() { "No tools were found." } else { "" });
                result.tool_call_id = call_id.0;
                self.load(tools, result)?;
            }
            // Before the chat has begun, they are simply more of its tools.
            Item::AdditionalTools { tools }
                if messages.iter().all(|message| message.role == Role::System) =>
            {
                for tool in self.tools.read(tools, None)? {
                    self.tools.list.redefine(tool);
                }
            }
            Item::AdditionalTools { tools } => self.load(tools, Message::system(""))?,
        }
        Ok(())
    }

    /// Adds `tools` to the chat, with the `message` that is to describe them.
    fn load(&mut self, tools: Vec<Tagged>, mut message: Message) -> Result<()> {
        for mut tool in self.tools.read(tools, None)? {
            tool.is_deferred = true;
            message.loaded_tools.push(tool.name.clone());
            self.tools.list.redefine(tool);
        }
        self.messages.push(message);
        Ok(())
    }
}

/// An assistant's reasoning, text and calls are separate items here, and one message to a template.
fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::assistant(""));
    }
    messages.last_mut().expect("there is one now")
}

fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() { "" } else { "\n" }, more]);
}
