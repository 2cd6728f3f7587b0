//! Tools for a template that knows of none: they are described, called and answered in the messages' text.

use serde_json::json;
use shohin_text::{CALL_CLOSE, CALL_OPEN, Tool};

use crate::{Message, Role};

pub fn write_as_text(messages: &mut Vec<Message>, tools: &[&Tool]) {
    for message in &mut *messages {
        if message.role == Role::Tool {
            let result = std::mem::replace(message, Message::user("<tool_response>\n"));
            message.append(result);
            message.content += "\n</tool_response>";
        }
        for call in &message.tool_calls {
            let separator = if message.content.is_empty() { "" } else { "\n" };
            message.content += &format!(
                "{separator}{CALL_OPEN}\n{{\"name\": {}, \"arguments\": {}}}\n{CALL_CLOSE}",
                json!(call.name),
                json!(call.arguments)
            );
        }
    }
    if tools.is_empty() {
        return;
    }
    if messages[0].role != Role::System {
        messages.insert(0, Message::system(""));
    }
    let list: String = tools.iter().map(|tool| format!("{}\n", tool.definition["function"])).collect();
    let text = format!(
        "{}\n\nThese tools are at hand:\n{list}\nTo use one, write\n{CALL_OPEN}\n{{\"name\": NAME, \"arguments\": OBJECT}}\n{CALL_CLOSE}",
        messages[0].content
    );
    messages[0].content = text.trim_start().to_owned();
}
