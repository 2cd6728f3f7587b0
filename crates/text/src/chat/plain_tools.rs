//! Tools for a template that knows of none: they are described, called and answered in the messages' text.

use serde_json::{Value as Json, json};

use super::content;
use crate::tools::{CALL_CLOSE, CALL_OPEN};

pub fn spell_out(messages: &mut Vec<Json>, tools: &[Json]) {
    for message in &mut *messages {
        if message["role"] == "tool" {
            *message = json!({"role": "user", "content": format!("<tool_response>\n{}\n</tool_response>", content(message))});
        }
        let calls = message["tool_calls"].as_array().into_iter().flatten().map(|call| {
            let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
            format!("{CALL_OPEN}\n{{\"name\": {name}, \"arguments\": {arguments}}}\n{CALL_CLOSE}")
        });
        let lines: Vec<_> =
            [content(message).to_owned()].into_iter().chain(calls).filter(|line| !line.is_empty()).collect();
        message["content"] = lines.join("\n").into();
    }
    if tools.is_empty() {
        return;
    }
    if messages[0]["role"] != "system" {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let text = format!(
        "{}\n\nThese tools are at hand:\n{list}\nTo use one, write\n{CALL_OPEN}\n{{\"name\": NAME, \"arguments\": OBJECT}}\n{CALL_CLOSE}",
        content(&messages[0])
    );
    messages[0]["content"] = text.trim_start().into();
}
