//! The fields that OpenAI's two chat APIs have in common.

use serde::Deserialize;
use serde_json::Value;
use shohin_chat::{Effort, ToolChoice};

use crate::error::{ApiError, Result};
use crate::parse::{each, parse};

#[derive(Default, Deserialize)]
pub struct Reasoning {
    pub effort: Option<Effort>,
}

#[derive(Deserialize)]
struct Kind {
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Deserialize)]
struct AllowedTools {
    mode: Option<String>,
    tools: Option<Vec<Value>>,
}

/// Reads `tool_choice`. The two APIs differ in how an object in it gives a tool's `name`.
pub fn tool_choice(choice: Value, name: fn(Value) -> Result<String>) -> Result<ToolChoice> {
    read_tool_choice(choice, name).map_err(|error| error.within("tool_choice"))
}

fn read_tool_choice(mut choice: Value, name: fn(Value) -> Result<String>) -> Result<ToolChoice> {
    let kind = match &choice {
        Value::Null => return Ok(ToolChoice::Auto),
        Value::String(kind) => kind.clone(),
        object => parse::<Kind>(object)?.kind,
    };
    Ok(match kind.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "required" | "any" => ToolChoice::Required,
        "function" | "custom" => ToolChoice::Named(name(choice)?),
        "allowed_tools" => {
            // The chat API has the list one level deeper.
            let nested = choice.get_mut("allowed_tools").map(Value::take).filter(|nested| !nested.is_null());
            let AllowedTools { mode, tools } = parse(nested.unwrap_or(choice))?;
            let names = each("tools", tools.unwrap_or_default(), name)?;
            ToolChoice::Among { names, required: mode.as_deref() == Some("required") }
        }
        other => {
            return Err(ApiError::invalid(format!(
                "expected auto, none, required or a function, not {other:.60?}"
            )));
        }
    })
}
