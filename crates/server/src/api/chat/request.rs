//! From OpenAI's messages to a conversation.

use serde_json::Value;

use crate::conversation::{self, Conversation, ToolChoice};
use crate::error::Result;
use crate::field::Field;
use crate::state::Served;

pub fn conversation(served: &Served, body: &Field<'_>) -> Result<Conversation> {
    let (mut chat, joint) = (Conversation::default(), served.language().chat_format()?.part_joint);
    if body.get("messages").items()?.next().is_none() {
        return Err(body.get("messages").fault("at least one message is required"));
    }
    chat.messages = body.get("messages").items()?.map(|item| message(item, joint)).collect::<Result<_>>()?;
    for tool in body.get("tools").items()? {
        if tool.get("type").required::<&str>()? != "function" {
            return Err(tool.get("type").fault("only function tools are supported"));
        }
        chat.add_tool(&tool.get("function"), "parameters", "")?;
        chat.show_last_tool_as(tool.value);
    }
    if body.get("functions").items()?.next().is_some() {
        return Err(body.get("functions").fault("this older form is not supported; use tools"));
    }
    chat.choice =
        tool_choice(&body.get("tool_choice"), |named| named.get("function").get("name").required())?;
    chat.one_call_only = body.get("parallel_tool_calls").optional()? == Some(false);
    chat.thinking = body.get("thinking").get("type").optional::<&str>()?.map(|kind| kind != "disabled");
    chat.effort = body.get("reasoning").get("effort").optional()?;
    Ok(chat)
}

/// Other fields are passed on, for the templates that read them.
fn message(item: Field<'_>, joint: &str) -> Result<Value> {
    let (mut message, content) = (Value::Object(item.entries()?), item.get("content"));
    // Checked here, because a template may skip a role it does not know without a word.
    let (role, text) = match item.get("role").required()? {
        "system" | "developer" => ("system", content.text(joint)?),
        "user" => ("user", content.text(joint)?),
        "tool" => ("tool", content.tool_result()?),
        "assistant" => ("assistant", if content.is_absent() { String::new() } else { content.text(joint)? }),
        other => {
            return Err(item
                .get("role")
                .fault(format!("expected system, developer, user, assistant or tool, not {other:?}")));
        }
    };
    (message["role"], message["content"]) = (role.into(), text.into());
    if let Some(reasoning) = item.any(&["reasoning_content", "reasoning"]).optional::<&str>()? {
        message["reasoning_content"] = reasoning.into();
    }
    let call = |call: Field<'_>| {
        let function = call.get("function");
        conversation::call(call.get("id").value, function.get("name").required()?, &function.get("arguments"))
    };
    if !item.get("tool_calls").is_absent() {
        message["tool_calls"] = item.get("tool_calls").items()?.map(call).collect::<Result<_>>()?;
    }
    Ok(message)
}

/// For both of OpenAI's APIs, which differ in how a choice gives its tool's `name`.
pub fn tool_choice(choice: &Field<'_>, name: impl Fn(&Field<'_>) -> Result<String>) -> Result<ToolChoice> {
    let kind = if choice.value.is_object() {
        choice.get("type").required()?
    } else {
        choice.optional()?.unwrap_or("auto")
    };
    Ok(match kind {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "required" | "any" => ToolChoice::Any,
        "function" | "custom" => ToolChoice::Named(name(choice)?),
        "allowed_tools" => {
            let list = if choice.get(kind).is_absent() { choice.clone() } else { choice.get(kind) };
            let names = list.get("tools").items()?.map(|tool| name(&tool)).collect::<Result<_>>()?;
            ToolChoice::Among(names, list.get("mode").optional()? == Some("required"))
        }
        other => {
            return Err(choice.fault(format!("expected auto, none, required or a function, not {other:?}")));
        }
    })
}
