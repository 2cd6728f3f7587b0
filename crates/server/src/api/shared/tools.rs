//! Tools and their calls, as the chat APIs send them.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value};
use shohin_chat::{Tool, ToolCall, check_tool_name};

use crate::error::{ApiError, Result};
use crate::parse::Tagged;

#[derive(Default, Deserialize)]
pub struct Function {
    pub name: String,
    pub description: Option<String>,
    /// OpenAI's name for the schema.
    pub parameters: Option<Map<String, Value>>,
    /// Anthropic's name for it.
    pub input_schema: Option<Map<String, Value>>,
    pub strict: Option<bool>,
    pub defer_loading: Option<bool>,
}

impl Function {
    /// The model will know the tool by `prefix` and its name.
    pub fn into_tool(self, prefix: &str) -> Result<Tool> {
        let name = format!("{prefix}{}", self.name);
        check_tool_name(&self.name)
            .and(check_tool_name(&name))
            .map_err(|fault| ApiError::field("name", fault))?;
        let mut tool =
            Tool::new(name, self.description.as_deref(), self.parameters.or(self.input_schema).into());
        tool.strict = self.strict == Some(true);
        tool.is_deferred = self.defer_loading == Some(true);
        Ok(tool)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum InputTool {
    Function { function: Function },
}

/// A tool in the shape of OpenAI's chats, which Ollama has too. The template shows it as the client wrote it.
pub fn function_tool(given: Tagged) -> Result<Tool> {
    let definition = given.0.clone().into();
    let InputTool::Function { function } =
        given.parse(Some("function"), "only function tools are supported")?;
    let mut tool = function.into_tool("").map_err(|error| error.within("function"))?;
    tool.definition = definition;
    // No message of these APIs can load a tool.
    tool.is_deferred = false;
    Ok(tool)
}

/// An earlier call, in the same shape.
#[derive(Deserialize)]
pub struct InputCall {
    #[serde(default)]
    pub id: CallId,
    pub function: CalledFunction,
}

#[derive(Deserialize)]
pub struct CalledFunction {
    pub name: String,
    #[serde(default)]
    arguments: Arguments,
}

impl InputCall {
    pub fn into_call(self) -> ToolCall {
        tool_call(self.id, self.function.name, self.function.arguments)
    }
}

/// The tools of a request, which its messages may add to.
#[derive(Default)]
pub struct ToolList {
    tools: Vec<Tool>,
    indices: HashMap<String, usize>,
    /// Whether the client counts on a search for deferred tools that only the API's own servers have.
    pub has_hosted_search: bool,
}

impl ToolList {
    /// Adds a tool from the request's own list.
    pub fn add(&mut self, tool: Tool) {
        self.indices.insert(tool.name.clone(), self.tools.len());
        self.tools.push(tool);
    }

    /// Adds a tool that a message defines, in place of any of the same name.
    pub fn redefine(&mut self, mut tool: Tool) {
        match self.indices.get(&tool.name) {
            Some(&index) => {
                tool.is_deferred &= self.tools[index].is_deferred;
                self.tools[index] = tool;
            }
            None => self.add(tool),
        }
    }

    pub fn finish(mut self) -> Vec<Tool> {
        if self.has_hosted_search {
            // This server has no such search, so the deferred tools would never be loaded.
            self.tools.iter_mut().for_each(|tool| tool.is_deferred = false);
        }
        self.tools
    }
}

/// The arguments of an earlier call: an object, or its JSON in a string.
///
/// They may be anything else too, as when the call was cut off. A client sends them again with every later turn, so that is
/// no error. Templates take only objects, so the text is wrapped in one, as Anthropic's documentation advises.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
pub struct Arguments(pub Map<String, Value>);

impl From<Value> for Arguments {
    fn from(value: Value) -> Self {
        let text = match value {
            Value::Object(fields) => return Self(fields),
            Value::String(text) => text,
            other => other.to_string(),
        };
        if matches!(text.trim(), "" | "null") {
            return Self::default();
        }
        let wrapped = |_| Map::from_iter([("INVALID_JSON".to_owned(), Value::from(text.as_str()))]);
        Self(serde_json::from_str(&text).unwrap_or_else(wrapped))
    }
}

/// The id of a call. Some clients number their calls.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
pub struct CallId(pub Option<String>);

impl From<Value> for CallId {
    fn from(value: Value) -> Self {
        Self(match value {
            Value::Null => None,
            Value::String(id) => Some(id),
            other => Some(other.to_string()),
        })
    }
}

pub fn tool_call(id: CallId, name: String, arguments: Arguments) -> ToolCall {
    let mut call = ToolCall::new(name, arguments.0);
    call.id = id.0;
    call
}
