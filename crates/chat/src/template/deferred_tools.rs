//! Tools that an agent adds in the middle of a chat.
//!
//! A template lists tools at the start of the prompt, where one more would make the whole chat miss the cache. So a
//! deferred tool is described by the message that loads it.

use std::collections::{HashMap, HashSet};

use shohin_text::Tool;

use crate::{Chat, Message, ToolChoice};

/// Adds the descriptions to `messages`, and gives the tools that the template is to list.
pub fn describe_in_place<'a>(messages: &mut [Message], chat: &'a Chat) -> Vec<&'a Tool> {
    // A template says how to call a tool only if it has one to list.
    let lists_all = chat.tools.iter().all(|tool| tool.is_deferred);
    let mut unloaded: HashMap<_, _> = chat
        .tools
        .iter()
        .filter(|tool| tool.is_deferred && !lists_all)
        .map(|tool| (&tool.name, tool))
        .collect();
    let deferred: HashSet<_> = unloaded.keys().copied().collect();

    for message in messages.iter_mut().filter(|message| !message.loaded_tools.is_empty()) {
        let separator = if message.content.is_empty() { "" } else { "\n\n" };
        message.content +=
            &format!("{separator}These tools can now be called: {}", message.loaded_tools.join(", "));
        let loaded = message.loaded_tools.iter().filter_map(|name| unloaded.remove(name));
        let definitions: String = loaded.map(|tool| format!("{}\n", tool.definition)).collect();
        if !definitions.is_empty() {
            message.content += &format!("\n<tools>\n{definitions}</tools>");
        }
    }
    let is_demanded = |name: &String| matches!(&chat.tool_choice, ToolChoice::Named(named) if named == name);
    let is_listed =
        |name: &String| !deferred.contains(name) || is_demanded(name) && unloaded.contains_key(name);
    chat.tools.iter().filter(|tool| is_listed(&tool.name)).collect()
}
