//! A chat as a JSON file. Its messages have the fields of Ollama's.

use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use shohin_chat::{Image, Message, Role, ToolCall};

use crate::text_input;

#[derive(Deserialize, Serialize)]
struct SavedChat {
    messages: Vec<SavedMessage>,
}

#[derive(Deserialize, Serialize)]
struct SavedMessage {
    role: Role,
    content: String,
    #[serde(alias = "reasoning_content", skip_serializing_if = "Option::is_none")]
    thinking: Option<String>,
    /// In base64.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<SavedCall>,
}

#[derive(Deserialize, Serialize)]
struct SavedCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize, Serialize)]
struct Function {
    name: String,
    arguments: Map<String, Value>,
}

/// The file is replaced only once the new one is whole.
pub fn save(path: &Path, messages: &[Message]) -> Result<()> {
    let call = |call: &ToolCall| SavedCall {
        id: call.id.clone(),
        function: Function { name: call.name.clone(), arguments: call.arguments.clone() },
    };
    let message = |message: &Message| SavedMessage {
        role: message.role,
        content: message.content.clone(),
        thinking: message.reasoning.clone(),
        images: message.images.iter().map(|(_, image)| BASE64_STANDARD.encode(image.bytes())).collect(),
        tool_calls: message.tool_calls.iter().map(call).collect(),
    };
    let write = || -> Result<()> {
        let whole_path = std::path::absolute(path)?;
        let folder = whole_path.parent().filter(|folder| folder.is_dir());
        let file = tempfile::NamedTempFile::new_in(folder.context("its folder does not exist")?)?;
        std::fs::write(
            &file,
            serde_json::to_string_pretty(&SavedChat { messages: messages.iter().map(message).collect() })?,
        )?;
        Ok(file.persist(path).map(drop).map_err(|failure| failure.error)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn load(path: &Path) -> Result<Vec<Message>> {
    let restore = |saved: SavedMessage| -> Result<Message> {
        let mut message = Message::new(saved.role, saved.content);
        message.reasoning = saved.thinking;
        for SavedCall { id, function } in saved.tool_calls {
            let mut call = ToolCall::new(function.name, function.arguments);
            call.id = id;
            message.tool_calls.push(call);
        }
        saved.images.iter().try_fold(message, |message, image| {
            Ok(message.with_image(Image::from_bytes(BASE64_STANDARD.decode(image)?)))
        })
    };
    let text = text_input::read(path)?;
    let parse =
        || serde_json::from_str::<SavedChat>(&text)?.messages.into_iter().map(restore).collect::<Result<_>>();
    parse().with_context(|| format!("{} is not a saved chat", path.display()))
}
