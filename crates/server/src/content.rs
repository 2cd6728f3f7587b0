//! What a message says, as text.

use serde_json::Value;

use crate::error::Result;
use crate::field::Field;

impl Field<'_> {
    /// A string, or the texts of a list of parts.
    pub fn text(&self, joint: &str) -> Result<String> {
        let text = |part: Self| match part.get("type").optional()? {
            None | Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => {
                part.get("text").required()
            }
            Some("refusal") => part.get("refusal").required(),
            Some(other) => Err(part.get("type").fault(format!("only text parts can be read, not {other:?}"))),
        };
        match self.value {
            Value::String(text) => Ok(text.clone()),
            Value::Array(_) => Ok(self.items()?.map(text).collect::<Result<Vec<&str>>>()?.join(joint)),
            _ => Err(self.fault("expected a string or a list of text parts")),
        }
    }

    /// As [`text`](Self::text). A client sends a tool's result again with every later turn, so refusing one
    /// for an image would end the chat. The model is told of the image instead.
    pub fn tool_result(&self) -> Result<String> {
        let text = |part: Self| match part.get("type").optional::<&str>()? {
            Some(kind) if !kind.ends_with("text") => Ok(format!("[{kind} left out: only text can be read]")),
            _ => part.get("text").required(),
        };
        match self.value {
            Value::Null => Ok(String::new()),
            Value::Array(_) => Ok(self.items()?.map(text).collect::<Result<Vec<_>>>()?.join("\n")),
            _ => self.text(""),
        }
    }
}
