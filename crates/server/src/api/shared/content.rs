//! What a message says: a string, or a list of parts.

use serde::Deserialize;
use serde_json::Value;
use shohin_chat::{Message, Role};

use super::images::ImageReader;
use crate::error::{ApiError, Result};
use crate::parse::{Tagged, each, parse};

/// The content of a message. It is read only once its role and its place say how.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Content(pub Value);

/// What to do with a part that cannot be read, such as a sound, a damaged image, or any image if the model reads only text.
///
/// A client sends a message again with every later turn, so refusing an old one would end the chat for good. Only the
/// newest is refused, since its sender is there to be told. A tool's result never is, since no person chose its content.
#[derive(Clone, Copy, PartialEq)]
pub enum Unreadable {
    Refuse,
    /// The model is told that it was left out.
    Note,
}

/// How to treat the parts of one message that are not text.
#[derive(Clone, Copy)]
pub struct Media<'a> {
    pub images: &'a ImageReader<'a>,
    pub unreadable: Unreadable,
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

impl<'a> Media<'a> {
    /// The rule for each of `messages`. Instructions that a client has put after the newest do not make that old.
    pub fn for_each<T>(
        images: &'a ImageReader<'a>,
        messages: Vec<T>,
        is_instructions: fn(&T) -> bool,
    ) -> Vec<(T, Self)> {
        let newest = messages.iter().rposition(|message| !is_instructions(message)).unwrap_or(0);
        let rule = |index: usize| if index < newest { Unreadable::Note } else { Unreadable::Refuse };
        messages
            .into_iter()
            .enumerate()
            .map(|(index, message)| (message, Self { images, unreadable: rule(index) }))
            .collect()
    }

    /// A message from `role` that holds only what stands for a part that is not text: its image, or a note.
    pub fn read_part(self, role: Role, part: &Tagged) -> Result<Message> {
        let kind = part.kind().unwrap_or_default();
        if !["image", "image_url", "input_image"].contains(&kind) || !self.shows_images_from(role) {
            return self.stand_in(role, kind).map(|note| Message::new(role, note));
        }
        // Each API has its own place for the image.
        let field = |name: &str| part.0.get(name).unwrap_or(&Value::Null);
        let places = [
            field("image_url"),
            &field("image_url")["url"],
            &field("source")["data"],
            &field("source")["url"],
        ];
        self.read_image(role, places.into_iter().find_map(Value::as_str))
    }

    /// As [`read_part`](Self::read_part), for an image that is given as base64 or as an address.
    pub fn read_image(self, role: Role, source: Option<&str>) -> Result<Message> {
        if !self.shows_images_from(role) {
            return self.stand_in(role, "image").map(|note| Message::new(role, note));
        }
        let source = source.ok_or_else(|| ApiError::invalid("expected an image as a data URL or in base64"));
        match source.and_then(|source| self.images.read(source)) {
            Ok(image) => Ok(Message::new(role, "").with_image(image)),
            Err(error) if error.is_mistake() && !self.refuses(role) => {
                Ok(Message::new(role, format!("[image left out: {}]", error.message)))
            }
            Err(error) => Err(error),
        }
    }

    /// The text that stands for a part of this `kind`, which cannot be read.
    pub fn stand_in(self, role: Role, kind: &str) -> Result<String> {
        let readable = if self.shows_images_from(role) { "text and images" } else { "text" };
        if !self.refuses(role) {
            return Ok(format!("[{kind} left out: only {readable} can be read]"));
        }
        let remedy = match (kind.contains("image"), self.images.is_possible()) {
            (true, true) => "; only a user's message or a tool's result can have an image",
            (true, false) => {
                "; images need a vision projector, which is named after its model or given by --mmproj"
            }
            (false, _) => "",
        };
        Err(ApiError::field("type", format!("only {readable} can be read, not {kind:.60?}{remedy}")))
    }

    fn shows_images_from(self, role: Role) -> bool {
        self.images.is_possible() && matches!(role, Role::User | Role::Tool)
    }

    fn refuses(self, role: Role) -> bool {
        self.unreadable == Unreadable::Refuse && role != Role::Tool
    }
}

impl Content {
    /// A message from `role` with these parts, and `separator` between those that are text. `field` is its name, for errors.
    pub fn read(self, field: &str, role: Role, separator: &str, media: Media<'_>) -> Result<Message> {
        let read_part = |part: Value| {
            let part: Tagged = parse(part)?;
            if part.kind().is_some_and(|kind| !kind.ends_with("text") && kind != "refusal") {
                return media.read_part(role, &part);
            }
            let (Part::Text { text } | Part::Refusal { refusal: text }) =
                part.parse(Some("text"), "only text parts can be read")?;
            Ok(Message::new(role, text))
        };
        match self.0 {
            Value::String(text) => Ok(Message::new(role, text)),
            Value::Array(parts) => Ok(join(role, each(field, parts, read_part)?, separator)),
            _ => Err(ApiError::field(field, "expected a string or a list of text parts")),
        }
    }

    /// The message for a tool's result.
    pub fn tool_result(self, field: &str, media: Media<'_>) -> Result<Message> {
        match self.0 {
            Value::Null => Ok(Message::tool("")),
            Value::String(_) | Value::Array(_) => self.read(field, Role::Tool, "\n", media),
            // Some clients pass on what the tool returned without turning it into text.
            other => Ok(Message::tool(other.to_string())),
        }
    }
}

/// One message from `role` with all of `parts`. An image needs no `separator` beside it.
pub fn join(role: Role, parts: Vec<Message>, separator: &str) -> Message {
    let mut message = Message::new(role, "");
    let mut follows_text = false;
    for part in parts {
        let is_text = part.images.is_empty();
        if std::mem::replace(&mut follows_text, is_text) && is_text {
            message.content += separator;
        }
        message.append(part);
    }
    message
}
