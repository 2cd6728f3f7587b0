//! The flags of `run` that hold an answer to tools, a schema or a grammar.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;
use shohin_chat::{Chat, Constraint, Format, Tool, ToolChoice};

use crate::text_input;

#[derive(clap::Args)]
#[command(next_help_heading = "Tools and constrained output")]
pub struct AnswerArgs {
    /// A JSON list of functions that the model may call, as in OpenAI's or Anthropic's `tools`
    #[arg(long, value_name = "PATH")]
    tools: Option<PathBuf>,
    /// auto, none, required, or the name of the one tool to call
    #[arg(long, value_name = "CHOICE", requires = "tools")]
    tool_choice: Option<String>,
    /// A JSON schema that the answer must fit
    #[arg(short, long, value_name = "JSON", group = "format")]
    json_schema: Option<String>,
    /// [-jf] The same, from a file
    #[arg(long, alias = "jf", value_name = "PATH", group = "format")]
    json_schema_file: Option<PathBuf>,
    /// A GBNF grammar that the answer must fit
    #[arg(long, value_name = "GBNF", group = "format")]
    grammar: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "PATH", group = "format")]
    grammar_file: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    description: Option<String>,
    #[serde(default, alias = "input_schema", alias = "inputSchema")]
    parameters: Value,
    strict: Option<bool>,
}

impl AnswerArgs {
    pub fn apply_to(self, chat: Chat) -> Result<Chat> {
        let tool_choice = match self.tool_choice.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required" | "any") => ToolChoice::Required,
            Some(name) => ToolChoice::Named(name.to_owned()),
        };
        let tools = self.tools.as_deref().map(read_tools).transpose()?.unwrap_or_default();
        Ok(Chat { tools, tool_choice, constraint: self.constraint()?, ..chat })
    }

    fn constraint(self) -> Result<Option<Constraint>> {
        let schema = |text: &str, source: &str| {
            serde_json::from_str(text).map(Format::Json).with_context(|| format!("{source} is not JSON"))
        };
        let (format, field) = match self {
            Self { json_schema: Some(text), .. } => (schema(&text, "--json-schema")?, "--json-schema"),
            Self { json_schema_file: Some(path), .. } => {
                (schema(&text_input::read(&path)?, &path.display().to_string())?, "--json-schema-file")
            }
            Self { grammar: Some(text), .. } => (Format::Gbnf(text), "--grammar"),
            Self { grammar_file: Some(path), .. } => {
                (Format::Gbnf(text_input::read(&path)?), "--grammar-file")
            }
            _ => return Ok(None),
        };
        Ok(Some(Constraint { format, field }))
    }
}

fn read_tools(path: &Path) -> Result<Vec<Tool>> {
    let entries: Vec<Value> = serde_json::from_str(&text_input::read(path)?)
        .with_context(|| format!("{} is not a JSON list of tools", path.display()))?;
    let tool = |(entry, number): (&Value, usize)| {
        // OpenAI's chat API wraps each function in an object of its own.
        let function = Function::deserialize(entry.get("function").unwrap_or(entry))
            .with_context(|| format!("tool {number} of {}", path.display()))?;
        let mut tool = Tool::new(function.name, function.description.as_deref(), function.parameters);
        tool.strict = function.strict == Some(true);
        Ok(tool)
    };
    entries.iter().zip(1..).map(tool).collect()
}
