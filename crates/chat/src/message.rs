//! One turn of a chat.

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, json};
use shohin_text::ToolCall;

use crate::Image;

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the whole chat.
    #[serde(alias = "developer")]
    System,
    /// The person or program that asks.
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    #[serde(alias = "function")]
    Tool,
}

/// One turn of a chat. It is serialised in the shape of OpenAI's messages, which is what chat templates expect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// What it says, without any reasoning.
    pub content: String,
    /// Its images, in order, each with the offset in `content` at which it stands.
    #[serde(skip)]
    pub images: Vec<(usize, Image)>,
    /// What the assistant thought before it answered. The template decides whether the model sees that again.
    #[serde(rename = "reasoning_content", skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The calls that the assistant made.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "serialize_calls")]
    pub tool_calls: Vec<ToolCall>,
    /// The id of the call that a tool's message answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// The names of the [deferred](crate::Tool::is_deferred) tools that it loads. They are described after its content.
    #[serde(skip)]
    pub loaded_tools: Vec<String>,
    /// Other fields, such as `name`, for the templates that read them.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    /// A message that has only text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            images: Vec::new(),
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            loaded_tools: Vec::new(),
            extra: Map::new(),
        }
    }

    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// What the model answered, without its reasoning.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// What a tool returned. Give one for each call, in the order of the calls.
    pub fn tool(content: impl Into<String>) -> Self {
        Self::new(Role::Tool, content)
    }

    /// Adds an image to a user's or a tool's message. It comes before the text, and after any earlier images there.
    pub fn with_image(mut self, image: Image) -> Self {
        self.images.insert(self.images.partition_point(|&(offset, _)| offset == 0), (0, image));
        self
    }

    /// Adds the text and the images of `other` at its end.
    pub fn append(&mut self, other: Self) {
        self.images
            .extend(other.images.into_iter().map(|(offset, image)| (self.content.len() + offset, image)));
        self.content += &other.content;
    }

    /// The texts before, between and after its images.
    pub(crate) fn texts(&self) -> Vec<&str> {
        let mut rest = self.content.as_str();
        let mut texts = Vec::new();
        for &(offset, _) in &self.images {
            // The content may have been edited since the offsets were set.
            let len = offset.saturating_sub(self.content.len() - rest.len());
            let text;
            (text, rest) = rest.split_at(rest.floor_char_boundary(len));
            texts.push(text);
        }
        texts.push(rest);
        texts
    }
}

fn serialize_calls<S: Serializer>(calls: &[ToolCall], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(calls.iter().map(|call| {
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"id": call.id, "type": "function", "function": function})
    }))
}
