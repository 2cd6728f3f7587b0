//! Fits the opening of a chat, and its system messages, to what a template takes.

use crate::{Message, Role};

/// Claude Code puts this line, which changes with every request, before its system prompt.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// Removes the billing line, which would make every request miss the cache.
pub fn remove_billing_lines(messages: &mut [Message]) {
    for message in messages.iter_mut().filter(|message| message.role == Role::System) {
        if let Some(rest) = without_billing_line(&message.content) {
            message.content = rest;
        }
    }
}

/// For a template that takes only one system message: the opening ones are joined, and later ones stay in place as
/// the user's. Moving those to the front would change the start of the prompt, and lose all that is cached.
pub fn keep_one_system_message(messages: Vec<Message>) -> Vec<Message> {
    let mut fitted: Vec<Message> = Vec::with_capacity(messages.len());
    for message in messages {
        match fitted.last_mut().filter(|_| message.role == Role::System) {
            // After a tool's result, a user's turn would end the loop of calls, and the template would drop its reasoning.
            Some(last) if matches!(last.role, Role::System | Role::Tool) => {
                last.content.extend(["\n\n", &message.content]);
            }
            Some(_) => fitted.push(Message { role: Role::User, ..message }),
            None => fitted.push(message),
        }
    }
    fitted
}

/// For a template that refuses a chat in which the user has not spoken, as when an agent has dropped its oldest turns.
pub fn add_missing_user_message(messages: &mut Vec<Message>) {
    // To such templates, a user's message that holds only a tool's result is not the user's.
    let is_result = |text: &str| text.starts_with("<tool_response>") && text.ends_with("</tool_response>");
    if !messages.iter().any(|message| message.role == Role::User && !is_result(message.content.trim())) {
        let opening = messages.iter().take_while(|message| message.role == Role::System).count();
        messages.insert(opening, Message::user(""));
    }
}

/// The line is a list of `key=value;`, which a client may have joined straight on to the text after it.
fn without_billing_line(text: &str) -> Option<String> {
    let (before, mut rest) = text
        .split_once(BILLING_LINE)
        .filter(|(before, _)| before.trim().is_empty() || before.ends_with('\n'))?;
    loop {
        let next = rest.trim_start_matches([' ', ';']);
        let (item, after) = next.split_at(next.find([' ', ';', '\r', '\n']).unwrap_or(next.len()));
        if !item.contains('=') || after.starts_with(' ') {
            return Some([before.trim_start(), next.trim_start()].concat());
        }
        rest = after;
    }
}
