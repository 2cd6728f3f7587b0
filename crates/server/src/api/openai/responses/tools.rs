//! The Responses API's kinds of tools, as the functions that a model knows.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use shohin_chat::Tool;

use crate::api::shared::tools::{Function, ToolList};
use crate::error::Result;
use crate::parse::{Tagged, each, parse};

/// The model's name for a client's search for deferred tools.
pub const SEARCH_TOOL: &str = "tool_search";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum InputTool {
    Function(Function),
    Custom {
        name: String,
        description: Option<String>,
        format: Option<CustomFormat>,
        defer_loading: Option<bool>,
    },
    Namespace {
        name: String,
        tools: Option<Vec<Tagged>>,
    },
    ToolSearch {
        execution: Option<String>,
        description: Option<String>,
        parameters: Option<Map<String, Value>>,
    },
}

#[derive(Deserialize)]
struct CustomFormat {
    definition: Option<String>,
}

/// What the client calls a tool that the model knows by another name, or in another form.
pub struct Alias {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    Function,
    /// It takes free text, which the model gives as the one argument `input`.
    Custom,
    Search,
}

#[derive(Default)]
pub struct Tools {
    pub list: ToolList,
    /// By the model's names for the tools.
    pub aliases: HashMap<String, Alias>,
}

impl Tools {
    /// Translates the field `tools`, of a request or of an item. The caller decides how they join the list.
    pub fn read(&mut self, given: Vec<Tagged>, namespace: Option<&str>) -> Result<Vec<Tool>> {
        Ok(each("tools", given, |tool| self.read_one(tool, namespace))?.concat())
    }

    fn read_one(&mut self, tool: Tagged, namespace: Option<&str>) -> Result<Vec<Tool>> {
        if let Some(kind) =
            tool.kind().filter(|kind| !["function", "custom", "namespace", SEARCH_TOOL].contains(kind))
        {
            log::info!("the tool {kind:.60?} is one of OpenAI's own, so the model is not told of it");
            return Ok(Vec::new());
        }
        let (function, kind) = match tool.parse(None, "expected a function")? {
            InputTool::Namespace { name, tools } => return self.read(tools.unwrap_or_default(), Some(&name)),
            InputTool::Function(function) => (function, ToolKind::Function),
            InputTool::Custom { name, description, format, defer_loading } => {
                let about = match format.and_then(|format| format.definition) {
                    Some(grammar) => format!("Text in this grammar:\n{grammar}"),
                    None => "Free text".to_owned(),
                };
                let input = json!({"type": "string", "description": about});
                let schema = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
                let parameters = parse(schema)?;
                (
                    Function { name, description, parameters, defer_loading, ..Function::default() },
                    ToolKind::Custom,
                )
            }
            InputTool::ToolSearch { execution, description, parameters } => {
                if execution.as_deref() != Some("client") {
                    self.list.has_hosted_search = true;
                    return Ok(Vec::new());
                }
                let name = SEARCH_TOOL.to_owned();
                (Function { name, description, parameters, ..Function::default() }, ToolKind::Search)
            }
        };
        let alias = Alias { name: function.name.clone(), namespace: namespace.map(str::to_owned), kind };
        let mut tool = function.into_tool(&prefix(namespace))?;
        if kind == ToolKind::Custom {
            // Another argument would have no place in the call that the client gets.
            tool.parameters["additionalProperties"] = false.into();
        }
        self.aliases.insert(tool.name.clone(), alias);
        Ok(vec![tool])
    }
}

/// What goes before the name of a tool in this namespace, for the model.
pub fn prefix(namespace: Option<&str>) -> String {
    namespace.map_or(String::new(), |namespace| format!("{}__", namespace.trim_end_matches('_')))
}

/// Takes a custom tool's text out of the JSON of its call, `{"input": "…"}`, while that is being written.
#[derive(Default)]
pub struct CustomInput {
    /// The bytes of the JSON that have been decoded, once the text has begun.
    read: Option<usize>,
}

impl CustomInput {
    /// The text that `json` has beyond what it had the last time.
    pub fn more(&mut self, json: &str) -> String {
        let opening = || json.split_once(':').and_then(|(key, rest)| Some(key.len() + rest.find('"')? + 2));
        let Some(start) = self.read.or_else(opening) else { return String::new() };
        let rest = &json.as_bytes()[start..];
        let mut len = 0;
        loop {
            let step = match rest[len..] {
                [] | [b'"', ..] => break,
                // The first half of a surrogate pair.
                [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
                [b'\\', b'u', ..] => 6,
                [b'\\', ..] => 2,
                _ => 1,
            };
            if len + step > rest.len() {
                break;
            }
            len += step;
        }
        self.read = Some(start + len);
        serde_json::from_str(&format!("\"{}\"", String::from_utf8_lossy(&rest[..len]))).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custom_input_is_decoded_alike_wherever_it_is_cut() {
        let json = r#"{ "input" : "a\n\"é\u00e9\ud83c\udf33\\:"}"#;
        for (cut, _) in json.char_indices() {
            let mut input = CustomInput::default();
            assert_eq!(input.more(&json[..cut]) + &input.more(json), "a\n\"éé🌳\\:", "cut at {cut}");
        }
    }
}
