//! From OpenAI's messages to a chat.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use shohin_chat::{Chat, Message, Role};

use super::Encoder;
use crate::api::openai::envelope::{Envelope, StreamOptions};
use crate::api::openai::settings::{Reasoning, tool_choice};
use crate::api::shared::content::{Content, Media};
use crate::api::shared::images::ImageReader;
use crate::api::shared::tools::{CallId, CalledFunction, InputCall, function_tool};
use crate::api::shared::{Choices, CommonFields, TopTokens};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::generation::Job;
use crate::parse::{Int, Tagged, each, parse, parse_field};
use crate::respond::Endpoint;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ChatRequest {
    messages: Vec<InputMessage>,
    tools: Vec<Tagged>,
    functions: Vec<IgnoredAny>,
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    // Clients of other servers send a plain flag by these two names, which is ignored.
    thinking: Value,
    reasoning: Value,
    n: Option<Choices>,
    n_cmpl: Option<Choices>,
    logprobs: bool,
    top_logprobs: Option<TopTokens>,
    stream_options: StreamOptions,
    return_drafted: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct InputMessage {
    role: Role,
    #[serde(default)]
    content: Content,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<InputCall>>,
    /// OpenAI's older form of a call.
    function_call: Option<CalledFunction>,
    #[serde(default)]
    tool_call_id: CallId,
    /// Passed on, for the templates that read them.
    #[serde(flatten)]
    extra: Map<String, Value>,
}

impl Endpoint for ChatRequest {
    type Encoder = Encoder;
    const PROMPT_FIELD: &str = "messages";

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Encoder)> {
        let top_tokens = self.top_logprobs.and_then(Int::count).unwrap_or(0);
        if top_tokens > 0 && !self.logprobs {
            return Err(ApiError::field("top_logprobs", "it needs logprobs to be true"));
        }
        let choices = self.n.or(self.n_cmpl).and_then(Int::count).unwrap_or(1);
        let encoder = Encoder {
            context: context.clone(),
            envelope: Envelope::new(context, "chatcmpl", self.stream_options),
            logprobs: self.logprobs,
            return_progress: common.return_progress,
            timings_per_token: common.timings_per_token,
            return_drafted: self.return_drafted,
        };
        let mut job = common.chat_job(context, self.into_chat(context)?)?;
        job.choices = choices;
        job.generation.log_probabilities = encoder.logprobs.then_some(top_tokens);
        Ok((job, encoder))
    }
}

impl ChatRequest {
    pub fn into_chat(self, context: &Context) -> Result<Chat> {
        let separator = context.model.processor.template()?.features.part_separator;
        if self.messages.is_empty() {
            return Err(ApiError::field("messages", "at least one message is required"));
        }
        if !self.functions.is_empty() {
            return Err(ApiError::field("functions", "this older form is not supported; use tools"));
        }
        let images = ImageReader::new(context);
        let messages = Media::for_each(&images, self.messages, |message| message.role == Role::System);
        let mut chat =
            Chat::new(each("messages", messages, |(message, media)| message.into_message(separator, media))?);
        chat.tools = each("tools", self.tools, function_tool)?;
        chat.tool_choice =
            tool_choice(self.tool_choice, |named| Ok(parse::<InputCall>(named)?.function.name))?;
        chat.one_call_only = self.parallel_tool_calls == Some(false);
        let thinking: Option<&str> = parse_field("thinking.type", &self.thinking["type"])?;
        chat.reasoning.enabled = thinking.map(|kind| !["disabled", "between_tools"].contains(&kind));
        if self.reasoning.is_object() {
            chat.reasoning.effort = parse_field::<Reasoning>("reasoning", self.reasoning)?.effort;
        }
        Ok(chat)
    }
}

impl InputMessage {
    fn into_message(self, separator: &str, media: Media<'_>) -> Result<Message> {
        let mut message = match self.role {
            Role::Tool => self.content.tool_result("content", media)?,
            Role::Assistant if self.content.0.is_null() => Message::assistant(""),
            role => self.content.read("content", role, separator, media)?,
        };
        message.reasoning = match self.reasoning_content {
            None => parse_field("reasoning", self.extra.get("reasoning").unwrap_or(&Value::Null))?,
            given => given,
        };
        let older_call = self.function_call.map(|function| InputCall { id: CallId::default(), function });
        let calls = self.tool_calls.into_iter().flatten().chain(older_call);
        message.tool_calls = calls.map(InputCall::into_call).collect();
        message.tool_call_id = self.tool_call_id.0;
        message.extra = self.extra;
        Ok(message)
    }
}
