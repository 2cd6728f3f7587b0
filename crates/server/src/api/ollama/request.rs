//! From Ollama's requests to a chat or a prompt.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use shohin_chat::{Chat, Message, Role};
use shohin_engine::Input;

use super::OllamaEndpoint;
use super::response::{Encoder, Route};
use super::settings::{self, KeepAlive, Think};
use crate::api::shared::content::{Content, Media, Unreadable, join};
use crate::api::shared::fim::{FimPrompt, NO_FIM_TOKENS};
use crate::api::shared::images::ImageReader;
use crate::api::shared::tools::{InputCall, function_tool};
use crate::api::shared::{CommonFields, prompts};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::generation::Job;
use crate::parse::{Int, Tagged, each};
use crate::respond::Endpoint;

type TopTokens = Int<0, 20>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ChatRequest {
    messages: Vec<InputMessage>,
    tools: Vec<Tagged>,
    think: Option<Think>,
    keep_alive: Option<KeepAlive>,
    logprobs: bool,
    top_logprobs: Option<TopTokens>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct InputMessage {
    role: Role,
    #[serde(default)]
    content: Content,
    thinking: Option<String>,
    images: Option<Vec<String>>,
    tool_calls: Option<Vec<InputCall>>,
    tool_name: Option<String>,
    tool_call_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct GenerateRequest {
    prompt: String,
    suffix: String,
    system: String,
    images: Vec<String>,
    /// Whether the prompt is used with no template.
    raw: bool,
    template: String,
    /// The tokens of earlier turns, as an earlier answer gave them.
    context: Vec<Int<0>>,
    think: Option<Think>,
    keep_alive: Option<KeepAlive>,
    logprobs: bool,
    top_logprobs: Option<TopTokens>,
}

impl OllamaEndpoint for ChatRequest {
    const ROUTE: Route = Route::Chat;

    fn keep_alive(&self) -> Option<Duration> {
        self.keep_alive.map(|time| time.0)
    }

    fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }
}

impl Endpoint for ChatRequest {
    type Encoder = Encoder;
    const PROMPT_FIELD: &str = "messages";

    fn common_fields(body: &Value) -> Result<CommonFields> {
        settings::common_fields(body)
    }

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Encoder)> {
        let images = ImageReader::new(context);
        let messages = Media::for_each(&images, self.messages, |message| message.role == Role::System);
        let mut chat = Chat::new(each("messages", messages, |(message, media)| message.into_message(media))?);
        chat.tools = each("tools", self.tools, function_tool)?;
        self.think.map_or(Ok(()), |think| think.apply(context, &mut chat))?;
        let job = with_logprobs(common.chat_job(context, chat)?, self.logprobs, self.top_logprobs);
        Ok((job, Encoder::new(context, Route::Chat, None)))
    }
}

impl InputMessage {
    fn into_message(self, media: Media<'_>) -> Result<Message> {
        let text = match self.role {
            Role::Tool => self.content.tool_result("content", media)?,
            role if self.content.0.is_null() => Message::new(role, ""),
            role => self.content.read("content", role, "\n", media)?,
        };
        let mut message = after_images(text, self.images.unwrap_or_default(), media)?;
        message.reasoning = self.thinking.filter(|thinking| !thinking.is_empty());
        message.tool_calls = self.tool_calls.into_iter().flatten().map(InputCall::into_call).collect();
        message.tool_call_id = self.tool_call_id;
        message.extra.extend(self.tool_name.map(|name| ("name".to_owned(), name.into())));
        Ok(message)
    }
}

impl OllamaEndpoint for GenerateRequest {
    const ROUTE: Route = Route::Generate;

    fn keep_alive(&self) -> Option<Duration> {
        self.keep_alive.map(|time| time.0)
    }

    fn is_empty(&self) -> bool {
        self.prompt.is_empty() && self.suffix.is_empty() && self.images.is_empty()
    }
}

impl Endpoint for GenerateRequest {
    type Encoder = Encoder;

    fn common_fields(body: &Value) -> Result<CommonFields> {
        settings::common_fields(body)
    }

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Encoder)> {
        let (logprobs, top_logprobs) = (self.logprobs, self.top_logprobs);
        let is_chat = !self.raw && self.suffix.is_empty() && !self.has_plain_template()?;
        let job = if is_chat { self.chat_job(context, common)? } else { self.text_job(context, common)? };
        let encoder = Encoder::new(context, Route::Generate, is_chat.then(|| job.prompts[0].tokens.clone()));
        Ok((with_logprobs(job, logprobs, top_logprobs), encoder))
    }
}

impl GenerateRequest {
    /// Whether its template is the one that leaves a prompt as it is. No other of Go's templates can be run.
    fn has_plain_template(&self) -> Result<bool> {
        match self.template.replace(' ', "").as_str() {
            "" => Ok(false),
            "{{.Prompt}}" => Ok(true),
            _ => Err(ApiError::field(
                "template",
                "Go templates are not supported; write the whole prompt, and set raw",
            )),
        }
    }

    fn chat_job(self, context: &Context, common: CommonFields) -> Result<Job> {
        let media = Media { images: &ImageReader::new(context), unreadable: Unreadable::Refuse };
        let question = after_images(Message::user(self.prompt), self.images, media)?;
        let system = Some(self.system).filter(|system| !system.is_empty()).map(Message::system);
        let mut chat = Chat::new(system.into_iter().chain([question]).collect());
        self.think.map_or(Ok(()), |think| think.apply(context, &mut chat))?;
        let earlier = each("context", self.context, |id| prompts::token(context, id))?;
        let mut job = common.chat_job(context, chat)?;
        let has_bos = job.prompts[0].tokens.first().copied() == context.vocabulary().bos_token();
        if !earlier.is_empty() {
            // The new turn needs no BOS token, so the last earlier token takes that one's place.
            let mut prompt = Input::from(earlier[..earlier.len() - usize::from(has_bos)].to_vec());
            prompt.append(&job.prompts[0]);
            prompt.tokens[..earlier.len()].copy_from_slice(&earlier);
            job.prompts[0] = prompt;
        }
        Ok(job)
    }

    fn text_job(self, context: &Context, common: CommonFields) -> Result<Job> {
        if !self.system.is_empty() || !self.context.is_empty() || !self.images.is_empty() {
            return Err(ApiError::invalid(
                "a raw prompt, or one with a suffix, can have no system, context or images",
            ));
        }
        let prompts = if self.suffix.is_empty() {
            prompts::prompts(context, self.prompt.into(), 1)?
        } else {
            let markers =
                context.vocabulary().fim_tokens().ok_or_else(|| ApiError::field("suffix", NO_FIM_TOKENS))?;
            vec![FimPrompt::new(context, markers).finish(&[&self.prompt], &self.suffix)?]
        };
        common.text_job(context, prompts)
    }
}

/// Ollama puts a message's images before its text.
fn after_images(text: Message, images: Vec<String>, media: Media<'_>) -> Result<Message> {
    let role = text.role;
    let mut parts = each("images", images, |image| media.read_image(role, Some(&image)))?;
    parts.push(text);
    Ok(join(role, parts, ""))
}

fn with_logprobs(mut job: Job, is_wanted: bool, top_tokens: Option<TopTokens>) -> Job {
    job.generation.log_probabilities = is_wanted.then(|| top_tokens.and_then(Int::count).unwrap_or(0));
    job
}
