//! From Anthropic's messages to a chat.

use serde::Deserialize;
use serde_json::Value;
use shohin_chat::{Chat, Effort, Message, Role, Tool, ToolChoice};

use crate::api::shared::content::{Content, Media, Unreadable, join};
use crate::api::shared::images::ImageReader;
use crate::api::shared::tools::{Arguments, CallId, Function, ToolList, tool_call};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::parse::{Int, Tagged, each, parse};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MessagesRequest {
    system: Option<Content>,
    messages: Vec<InputMessage>,
    tools: Vec<Tagged>,
    tool_choice: InputToolChoice,
    thinking: Thinking,
    output_config: OutputConfig,
}

#[derive(Deserialize)]
struct InputMessage {
    role: InputRole,
    #[serde(default)]
    content: Content,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum InputRole {
    User,
    Assistant,
    System,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Block {
    Text {
        text: String,
    },
    Document {
        source: Value,
    },
    SearchResult {
        #[serde(default)]
        content: Content,
    },
    Thinking {
        thinking: String,
    },
    ToolUse {
        #[serde(default)]
        id: CallId,
        name: String,
        #[serde(default)]
        input: Arguments,
    },
    ToolResult {
        #[serde(default)]
        tool_use_id: CallId,
        #[serde(default)]
        content: Content,
    },
    ToolReference {
        tool_name: String,
    },
    ToolAddition {
        tool: ToolChange,
    },
    ToolRemoval {
        tool: ToolChange,
    },
}

/// The types of [`Block`], apart from a document, which may hold more than text.
const TEXT_BLOCKS: [&str; 8] = [
    "text",
    "search_result",
    "thinking",
    "tool_use",
    "tool_result",
    "tool_reference",
    "tool_addition",
    "tool_removal",
];

/// The name of one of the request's tools, or the definition of a new one.
#[derive(Deserialize)]
struct ToolChange {
    name: Option<String>,
    definition: Option<Tagged>,
}

#[derive(Default, Deserialize)]
struct InputToolChoice {
    #[serde(rename = "type")]
    kind: Option<ChoiceKind>,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ChoiceKind {
    Auto,
    None,
    Any,
    Tool,
}

#[derive(Default, Deserialize)]
struct Thinking {
    #[serde(rename = "type")]
    kind: Option<ThinkingKind>,
    budget_tokens: Option<Int<0>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ThinkingKind {
    Enabled,
    Adaptive,
    /// Some of Anthropic's models refuse `disabled`, so clients send `between_tools` to turn thinking off.
    #[serde(alias = "between_tools")]
    Disabled,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<Effort>,
}

impl MessagesRequest {
    pub fn into_chat(self, context: &Context) -> Result<Chat> {
        let mut chat = Chat::default();
        let images = &ImageReader::new(context);
        let media = Media { images, unreadable: Unreadable::Refuse };
        let system =
            self.system.map(|system| system.read("system", Role::System, "\n", media)).transpose()?;
        chat.messages.extend(system.filter(|system| !system.content.is_empty()));
        if self.messages.is_empty() {
            return Err(ApiError::field("messages", "at least one message is required"));
        }
        let mut tools = ToolList::default();
        each("tools", self.tools, |given| {
            tools.has_hosted_search |= given.kind().is_some_and(|kind| kind.starts_with("tool_search_tool"));
            if let Some(tool) = tool(given)? {
                tools.add(tool);
            }
            Ok(())
        })?;
        let messages = Media::for_each(images, self.messages, |message| message.role == InputRole::System);
        each("messages", messages, |(message, media)| message.add_to(&mut chat.messages, &mut tools, media))?;
        chat.tools = tools.finish();

        let choice = self.tool_choice;
        chat.one_call_only = choice.disable_parallel_tool_use == Some(true);
        chat.tool_choice = match choice.kind {
            None | Some(ChoiceKind::Auto) => ToolChoice::Auto,
            Some(ChoiceKind::None) => ToolChoice::None,
            Some(ChoiceKind::Any) => ToolChoice::Required,
            Some(ChoiceKind::Tool) => {
                ToolChoice::Named(choice.name.ok_or_else(|| ApiError::required("tool_choice.name"))?)
            }
        };

        // In this API, thinking is off unless it is asked for.
        let defaults = &context.model.chat;
        let by_default =
            defaults.reasoning.enabled.or_else(|| defaults.variables.get("enable_thinking")?.as_bool());
        let asked = self.thinking.kind.map(|kind| kind != ThinkingKind::Disabled);
        chat.reasoning.enabled = asked.or(by_default).or(Some(false));
        chat.reasoning.budget = self.thinking.budget_tokens.and_then(Int::count);
        chat.reasoning.effort = self.output_config.effort;
        Ok(chat)
    }
}

/// `None` for a tool that Anthropic's servers would run themselves.
fn tool(tool: Tagged) -> Result<Option<Tool>> {
    if let Some(kind) = tool.kind().filter(|&kind| kind != "custom") {
        log::info!("the tool {kind:.60?} is one of Anthropic's own, so the model is not told of it");
        return Ok(None);
    }
    parse::<Function>(tool.0)?.into_tool("").map(Some)
}

impl InputMessage {
    /// A user's message may hold tools' results, which templates take as messages of their own.
    fn add_to(self, messages: &mut Vec<Message>, tools: &mut ToolList, media: Media<'_>) -> Result<()> {
        let role = match self.role {
            InputRole::User => Role::User,
            InputRole::Assistant => Role::Assistant,
            InputRole::System => Role::System,
        };
        let Content(Value::Array(blocks)) = self.content else {
            messages.push(self.content.read("content", role, "", media)?);
            return Ok(());
        };
        let before = messages.len();
        let mut message = Message::new(role, "");
        let mut parts = Vec::new();
        let mut thoughts = Vec::new();
        each("content", blocks, |block| {
            let block: Tagged = parse(block)?;
            match block.kind() {
                Some(kind) if is_anthropics_own(kind) => return Ok(()),
                Some(kind) if kind != "document" && !TEXT_BLOCKS.contains(&kind) => {
                    return media.read_part(role, &block).map(|part| parts.push(part));
                }
                _ => {}
            }
            match block.parse(None, "only text can be read")? {
                Block::Text { text } => parts.push(Message::new(role, text)),
                Block::Document { mut source } if source["type"] == "text" => {
                    parts.push(Content(source["data"].take()).read("source.data", role, "\n", media)?)
                }
                Block::Document { .. } => parts.push(Message::new(role, media.stand_in(role, "document")?)),
                Block::SearchResult { content } => parts.push(content.tool_result("content", media)?),
                Block::Thinking { thinking } => thoughts.push(thinking),
                Block::ToolUse { id, name, input } => message.tool_calls.push(tool_call(id, name, input)),
                Block::ToolResult { tool_use_id, mut content } => {
                    let loaded_tools = take_tool_references(&mut content);
                    let mut result = content.tool_result("content", media)?;
                    result.tool_call_id = tool_use_id.0;
                    result.loaded_tools = loaded_tools;
                    messages.push(result);
                }
                Block::ToolReference { tool_name } => message.loaded_tools.push(tool_name),
                Block::ToolAddition { tool: ToolChange { name, definition } } => {
                    message.loaded_tools.extend(name);
                    let defined =
                        definition.map(tool).transpose().map_err(|error| error.within("tool.definition"))?;
                    if let Some(mut tool) = defined.flatten() {
                        tool.is_deferred = true;
                        message.loaded_tools.push(tool.name.clone());
                        tools.redefine(tool);
                    }
                }
                Block::ToolRemoval { tool } => {
                    parts.extend(
                        tool.name.map(|name| {
                            Message::new(role, format!("The tool {name} can no longer be called."))
                        }),
                    );
                }
            }
            Ok(())
        })?;
        let had_only_results = messages.len() > before && parts.is_empty() && message.loaded_tools.is_empty();
        if !had_only_results {
            message.append(join(role, parts, "\n"));
            message.reasoning = (!thoughts.is_empty()).then(|| thoughts.join("\n"));
            messages.push(message);
        }
        Ok(())
    }
}

/// Removes the blocks of a tool's result that load other tools, and gives those tools' names.
fn take_tool_references(content: &mut Content) -> Vec<String> {
    let Value::Array(blocks) = &mut content.0 else { return Vec::new() };
    let references = blocks.extract_if(.., |block| block["type"] == "tool_reference");
    references.filter_map(|block| Some(block["tool_name"].as_str()?.to_owned())).collect()
}

/// Whether a block of this type is the work of Anthropic's own servers, in a chat that began there.
fn is_anthropics_own(kind: &str) -> bool {
    kind == "redacted_thinking" || kind.ends_with("_tool_use") || kind.ends_with("_tool_result")
}
