//! From the items of OpenAI's Responses API to a conversation.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::api::chat::tool_choice;
use crate::conversation::{self, Conversation};
use crate::error::Result;
use crate::field::Field;

/// What the client calls a tool that the model knows by another name, or in another form.
pub struct Alias {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes free text, which the model gives as the one argument `input`.
    pub is_custom: bool,
}

/// By the model's names for them.
pub type Aliases = HashMap<String, Alias>;

fn prefix(namespace: Option<&str>) -> String {
    namespace.map_or(String::new(), |namespace| format!("{}__", namespace.trim_end_matches('_')))
}

/// The model's name for the tool that a call or a choice refers to.
fn full_name(item: &Field<'_>) -> Result<String> {
    Ok(prefix(item.get("namespace").optional()?) + item.get("name").required()?)
}

pub fn conversation(body: &Field<'_>) -> Result<(Conversation, Aliases)> {
    for key in ["previous_response_id", "conversation", "prompt"] {
        if !body.get(key).is_absent() {
            return Err(body.get(key).fault("nothing is stored here; send the whole input each time"));
        }
    }
    if body.get("background").flag()? {
        return Err(body.get("background").fault("this is not supported; leave it out"));
    }
    let (mut chat, mut aliases, input) = (Conversation::default(), Aliases::new(), body.get("input"));
    let instructions = body.get("instructions").optional::<&str>()?.filter(|text| !text.is_empty());
    chat.messages.extend(instructions.map(|text| json!({"role": "system", "content": text})));
    match input.value {
        Value::String(text) => chat.messages.push(json!({"role": "user", "content": text})),
        Value::Array(items) if !items.is_empty() => {
            input.items()?.try_for_each(|item| add_item(&mut chat.messages, &item))?
        }
        _ => return Err(input.fault("expected a string, or a list of at least one item")),
    }
    for tool in body.get("tools").items()? {
        if tool.get("type").required::<&str>()? == "namespace" {
            let namespace = Some(tool.get("name").required()?);
            tool.get("tools")
                .items()?
                .try_for_each(|tool| add_tool(&mut chat, &mut aliases, &tool, namespace))?;
        } else {
            add_tool(&mut chat, &mut aliases, &tool, None)?;
        }
    }
    chat.choice = tool_choice(&body.get("tool_choice"), full_name)?;
    chat.one_call_only = body.get("parallel_tool_calls").optional()? == Some(false);
    chat.effort = body.get("reasoning").object()?.get("effort").optional()?;
    Ok((chat, aliases))
}

fn add_tool(
    chat: &mut Conversation,
    aliases: &mut Aliases,
    tool: &Field<'_>,
    namespace: Option<&str>,
) -> Result<()> {
    let (kind, prefix) = (tool.get("type").required::<&str>()?, prefix(namespace));
    match kind {
        "function" => chat.add_tool(tool, "parameters", &prefix)?,
        "custom" => {
            let grammar = tool.get("format").get("definition").optional::<&str>()?;
            let description =
                grammar.map_or("Free text".to_owned(), |grammar| format!("Text in this grammar:\n{grammar}"));
            let schema = json!({"type": "object", "properties": {"input": {"type": "string", "description": description}}, "required": ["input"]});
            let function = json!({"name": tool.get("name").required::<&str>()?, "description": tool.value["description"], "parameters": schema});
            chat.add_tool(&Field::root(&function), "parameters", &prefix)?;
        }
        _ => {
            log::info!("the tool {kind:.60?} is one of OpenAI's own, so the model is not told of it");
            return Ok(());
        }
    }
    let name: String = tool.get("name").required()?;
    aliases.insert(
        prefix + &name,
        Alias { name, namespace: namespace.map(str::to_owned), is_custom: kind == "custom" },
    );
    Ok(())
}

fn add_item(messages: &mut Vec<Value>, item: &Field<'_>) -> Result<()> {
    match item.get("type").optional()?.unwrap_or("message") {
        "message" => match (item.get("role").required()?, item.get("content").text("\n")?) {
            ("system" | "developer", text) => messages.push(json!({"role": "system", "content": text})),
            ("user", text) => messages.push(json!({"role": "user", "content": text})),
            ("assistant", text) => append(&mut assistant_turn(messages)["content"], &text),
            (other, _) => {
                return Err(item
                    .get("role")
                    .fault(format!("expected system, developer, user or assistant, not {other:?}")));
            }
        },
        "reasoning" => {
            for text in
                ["content", "summary"].into_iter().filter(|&key| !item.value[key][0].is_null()).take(1)
            {
                append(&mut assistant_turn(messages)["reasoning_content"], &item.get(text).text("\n")?);
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let wrapped = json!({"input": item.value["input"]});
            let arguments =
                if kind == "function_call" { item.get("arguments") } else { Field::root(&wrapped) };
            let call = conversation::call(item.get("call_id").value, &full_name(item)?, &arguments)?;
            match &mut assistant_turn(messages)["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(json!({"role": "tool", "tool_call_id": item.value["call_id"], "content": item.get("output").tool_result()?}));
        }
        // What OpenAI's own tools did in a chat that was begun there.
        kind if kind.ends_with("_call") || kind.ends_with("_output") => {}
        other => {
            return Err(item.get("type").fault(format!("items of the type {other:?} are not supported")));
        }
    }
    Ok(())
}

/// An assistant's reasoning, text and calls are separate items here, and one message to a template.
fn assistant_turn(messages: &mut Vec<Value>) -> &mut Value {
    if messages.last().is_none_or(|last| last["role"] != "assistant") {
        messages.push(json!({"role": "assistant", "content": ""}));
    }
    messages.last_mut().expect("there is one now")
}

fn append(text: &mut Value, more: &str) {
    *text = match text.as_str() {
        None | Some("") => more.into(),
        Some(before) => format!("{before}\n{more}").into(),
    };
}
