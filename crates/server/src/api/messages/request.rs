//! From Anthropic's messages to a conversation.

use serde_json::{Value, json};

use crate::conversation::{self, Conversation, ToolChoice};
use crate::error::Result;
use crate::field::Field;
use crate::state::Served;

pub fn conversation(served: &Served, body: &Field<'_>) -> Result<Conversation> {
    let (mut chat, system) = (Conversation::default(), body.get("system"));
    if let Some(text) =
        (!system.is_absent()).then(|| system.text("\n")).transpose()?.filter(|text| !text.is_empty())
    {
        chat.messages.push(json!({"role": "system", "content": text}));
    }
    let messages = body.get("messages");
    if messages.items()?.next().is_none() {
        return Err(messages.fault("at least one message is required"));
    }
    for message in messages.items()? {
        add_message(&mut chat.messages, &message)?;
    }
    for tool in body.get("tools").items()? {
        match tool.get("type").optional()? {
            None | Some("custom") => chat.add_tool(&tool, "input_schema", "")?,
            Some(kind) => {
                log::info!("the tool {kind:.60?} is one of Anthropic's own, so the model is not told of it")
            }
        }
    }
    let choice = body.get("tool_choice").object()?;
    chat.one_call_only = choice.get("disable_parallel_tool_use").flag()?;
    chat.choice = match choice.get("type").optional()? {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Any,
        Some("tool") => ToolChoice::Named(choice.get("name").required()?),
        Some(_) => return Err(choice.get("type").fault("expected auto, none, any or tool")),
    };

    // In this API, thinking is off unless it is asked for.
    let (thinking, defaults) = (body.get("thinking").object()?, &served.settings.chat);
    chat.thinking = Some(match thinking.get("type").optional()? {
        None => {
            defaults.thinking.or_else(|| defaults.variables.get("enable_thinking")?.as_bool()) == Some(true)
        }
        Some("disabled") => false,
        Some("enabled" | "adaptive") => true,
        Some(_) => return Err(thinking.get("type").fault("expected enabled, adaptive or disabled")),
    });
    chat.budget = thinking.get("budget_tokens").optional()?;
    chat.effort = body.get("output_config").object()?.get("effort").optional()?;
    Ok(chat)
}

/// A user's message may hold tools' results, which templates take as messages of their own.
fn add_message(messages: &mut Vec<Value>, message: &Field<'_>) -> Result<()> {
    let (role, content) = (message.get("role").required::<&str>()?, message.get("content"));
    if !["user", "assistant", "system"].contains(&role) {
        return Err(message.get("role").fault(format!("expected user or assistant, not {role:?}")));
    }
    if !content.value.is_array() {
        messages.push(json!({"role": role, "content": content.text("")?}));
        return Ok(());
    }
    let (before, mut texts, mut thoughts, mut calls) =
        (messages.len(), Vec::<&str>::new(), Vec::<&str>::new(), Vec::new());
    for block in content.items()? {
        match block.get("type").required::<&str>()? {
            "text" => texts.push(block.get("text").required()?),
            "document" if block.value["source"]["type"] == "text" => {
                texts.push(block.get("source").get("data").required()?)
            }
            "thinking" => thoughts.push(block.get("thinking").required()?),
            // The work of Anthropic's own tools, in a chat that began there.
            kind if kind == "redacted_thinking"
                || kind.ends_with("_tool_use")
                || kind.ends_with("_tool_result") => {}
            "search_result" => {
                for part in block.get("content").items()? {
                    texts.push(part.get("text").required()?);
                }
            }
            "tool_use" => calls.push(conversation::call(
                block.get("id").value,
                block.get("name").required()?,
                &block.get("input"),
            )?),
            "tool_result" => {
                messages.push(json!({"role": "tool", "tool_call_id": block.value["tool_use_id"], "content": block.get("content").tool_result()?}));
            }
            other => return Err(block.get("type").fault(format!("only text can be read, not {other:?}"))),
        }
    }
    let mut message = json!({"role": role, "content": texts.join("\n")});
    if !thoughts.is_empty() {
        message["reasoning_content"] = thoughts.join("\n").into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    let only_had_results = messages.len() > before && texts.is_empty();
    messages.extend((!only_had_results).then_some(message));
    Ok(())
}
