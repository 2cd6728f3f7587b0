//! From a chat to the text of its prompt.
//!
//! A template is run as it is. Where clients send what a template would refuse or ignore, the chat is changed to suit it.

mod bindings;
mod continuation;
mod deferred_tools;
mod features;
mod jinja;
mod plain_tools;
mod python;
mod system;

use std::time::Duration;

use serde_json::{Map, Value as Json, json};
use shohin_text::{CallSyntax, Section, THINK_CLOSE, THINK_OPEN, Tokenizer};

use self::features::Features;
use self::jinja::Jinja;
use crate::{Chat, Effort, Message, Result, Role, TemplateError};

/// The format of every Bonsai model, for files that have no template of their own.
pub const CHATML: &str = include_str!("chatml.jinja");
/// The time for all the sample chats, which take milliseconds. It catches any work that is not counted in steps.
const PROBING_LIMIT: Duration = Duration::from_millis(1500);

/// A compiled chat template, and what it can do.
pub struct ChatTemplate {
    jinja: Jinja,
    /// The template's text.
    pub source: String,
    /// What it can do.
    pub features: Features,
}

/// The text of a prompt.
#[derive(Debug)]
pub struct RenderedChat {
    /// For [`Tokenizer::encode_masked`]: control tokens that the chat itself spelled are marked, so that they stay text.
    pub masked: String,
    /// The section that the answer starts in.
    pub section: Section,
    /// Whether the last message has begun the answer's content.
    pub continues_content: bool,
    /// Whether it has begun the answer's reasoning, and not ended it.
    pub continues_reasoning: bool,
}

impl ChatTemplate {
    /// Compiles `source`, which may use the text of the BOS and EOS tokens.
    pub fn new(source: &str, bos_token: &str, eos_token: &str) -> Result<Self, TemplateError> {
        let jinja = Jinja::new(source, bos_token, eos_token)?;
        let source = source.to_owned();
        let probe = move || Ok(Self { features: Features::probe(&jinja, &source)?, jinja, source });
        shohin_platform::finish_within(PROBING_LIMIT, probe).ok_or(TemplateError::Stuck)?
    }

    /// How the model is asked to call tools.
    pub fn call_syntax(&self) -> CallSyntax {
        self.features.call_syntax.unwrap_or(CallSyntax::Json)
    }

    /// The prompt for the assistant's next turn, or for the rest of it if the last message is its own. A template
    /// that knows nothing of images finds `image_text` in the place of each.
    pub fn render(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        image_text: &str,
    ) -> Result<RenderedChat, TemplateError> {
        let mut messages = chat.messages.clone();
        let opens_turn = chat.variables.get("add_generation_prompt") != Some(&json!(false));
        let begun =
            messages.pop_if(|last| opens_turn && last.role == Role::Assistant && last.tool_calls.is_empty());
        if messages.is_empty() {
            let fault = "messages: a chat needs at least one message before the assistant's";
            return Err(TemplateError::Failed(fault.to_owned()));
        }
        system::remove_billing_lines(&mut messages);
        let tools = deferred_tools::describe_in_place(&mut messages, chat);
        if self.features.needs_user_message {
            system::add_missing_user_message(&mut messages);
        }
        if !self.features.takes_late_system {
            messages = system::keep_one_system_message(messages);
        }
        let mut variables = self.variables(chat);
        if self.features.call_syntax.is_none() {
            plain_tools::write_as_text(&mut messages, &tools);
        } else if !tools.is_empty() {
            variables.insert("tools".to_owned(), tools.iter().map(|tool| tool.definition.clone()).collect());
        }

        let messages =
            messages.iter().map(|message| self.masked_message(message, tokenizer, image_text)).collect();
        let masked = self.jinja.render(messages, mask_object(variables, tokenizer))?;
        let section = match masked.trim_end() {
            text if text.ends_with(THINK_OPEN) => Section::Reasoning,
            text if text.ends_with(THINK_CLOSE) => Section::Content,
            _ => Section::Undecided,
        };
        let mut rendered =
            RenderedChat { masked, section, continues_content: false, continues_reasoning: false };
        if let Some(message) = &begun {
            continuation::continue_from(&mut rendered, message, tokenizer);
        }
        Ok(rendered)
    }

    fn masked_message(&self, message: &Message, tokenizer: &Tokenizer, image_text: &str) -> Json {
        let mut masked = mask(json!(message), tokenizer);
        if message.images.is_empty() {
            return masked;
        }
        let texts = Vec::from_iter(message.texts().into_iter().map(|text| tokenizer.mask(text)));
        masked["content"] = if self.features.takes_images {
            let parts = texts
                .iter()
                .flat_map(|text| [json!({"type": "image"}), json!({"type": "text", "text": text})]);
            parts.skip(1).filter(|part| part["text"] != "").collect()
        } else {
            texts.join(image_text).into()
        };
        masked
    }

    /// The chat's own variables, with its reasoning settings under the names that templates know.
    fn variables(&self, chat: &Chat) -> Map<String, Json> {
        let mut variables = chat.variables.clone();
        let effort_variable = || serde_json::from_value(variables.get("reasoning_effort")?.clone()).ok();
        let effort = chat.reasoning.effort.or_else(effort_variable);
        let is_off = effort == Some(Effort::None) || chat.reasoning.budget == Some(0);
        if let Some(enabled) = if is_off { Some(false) } else { chat.reasoning.enabled } {
            variables.insert("enable_thinking".to_owned(), enabled.into());
        }
        if let Some(effort) = effort {
            match effort.nearest(&self.features.efforts).filter(|_| effort != Effort::None) {
                Some(level) => variables.insert("reasoning_effort".to_owned(), json!(level)),
                None => variables.remove("reasoning_effort"),
            };
        }
        variables
    }
}

/// Marks the control tokens that are spelled anywhere in `value`, so that they stay text.
fn mask(value: Json, tokenizer: &Tokenizer) -> Json {
    match value {
        Json::String(text) => tokenizer.mask(&text).into(),
        Json::Array(items) => items.into_iter().map(|item| mask(item, tokenizer)).collect(),
        Json::Object(fields) => mask_object(fields, tokenizer).into(),
        Json::Null | Json::Bool(_) | Json::Number(_) => value,
    }
}

fn mask_object(fields: Map<String, Json>, tokenizer: &Tokenizer) -> Map<String, Json> {
    fields.into_iter().map(|(key, value)| (tokenizer.mask(&key), mask(value, tokenizer))).collect()
}
