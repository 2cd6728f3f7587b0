//! What a message says: a string, or a list of parts.

use serde::Deserialize;
use serde_json::Value;

use crate::error::{ApiError, Result};
use crate::parse::{Tagged, each, parse};

/// The content of a message. It is read only once its role and its place say how.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Content(pub Value);

/// What to do with a part that is not text, such as an image.
///
/// A client sends a message again with every later turn, so refusing an old one would end the chat for good. Only the
/// newest is refused, since its sender is there to be told. A tool's result never is, since no person chose its content.
#[derive(Clone, Copy, PartialEq)]
pub enum Media {
    Refuse,
    /// The model is told that it was left out.
    Note,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    #[serde(alias = "input_text", alias = "output_text", alias = "reasoning_text", alias = "summary_text")]
    Text {
        text: String,
    },
    Refusal {
        refusal: String,
    },
}

impl Media {
    /// The rule for each of `messages`. Instructions that a client has put after the newest do not make that old.
    pub fn for_each<T>(messages: Vec<T>, is_instructions: fn(&T) -> bool) -> Vec<(T, Self)> {
        let newest = messages.iter().rposition(|message| !is_instructions(message)).unwrap_or(0);
        let rule = |index: usize| if index < newest { Self::Note } else { Self::Refuse };
        messages.into_iter().enumerate().map(|(index, message)| (message, rule(index))).collect()
    }

    /// The text that stands for a part of this `kind`.
    pub fn stand_in(self, kind: &str) -> Result<String> {
        match self {
            Self::Refuse => Err(ApiError::field("type", format!("only text can be read, not {kind:.60?}"))),
            Self::Note => Ok(format!("[{kind} left out: only text can be read]")),
        }
    }
}

impl Content {
    /// Its text, with `separator` between parts. `field` is its name, for errors.
    pub fn text(self, field: &str, separator: &str, media: Media) -> Result<String> {
        let part_text = |part: Value| {
            let part: Tagged = parse(part)?;
            if let Some(kind) = part.kind().filter(|&kind| !kind.ends_with("text") && kind != "refusal") {
                return media.stand_in(kind);
            }
            let (Part::Text { text } | Part::Refusal { refusal: text }) =
                part.parse(Some("text"), "only text parts can be read")?;
            Ok(text)
        };
        match self.0 {
            Value::String(text) => Ok(text),
            Value::Array(parts) => Ok(each(field, parts, part_text)?.join(separator)),
            _ => Err(ApiError::field(field, "expected a string or a list of text parts")),
        }
    }

    /// The text of a tool's result.
    pub fn tool_result(self, field: &str) -> Result<String> {
        match self.0 {
            Value::Null => Ok(String::new()),
            Value::String(_) | Value::Array(_) => self.text(field, "\n", Media::Note),
            // Some clients pass on what the tool returned without turning it into text.
            other => Ok(other.to_string()),
        }
    }
}
