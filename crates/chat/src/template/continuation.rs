//! Continuing a last message of the assistant's, whose reasoning may be in a field of its own or between think tags.

use shohin_text::{Section, THINK_CLOSE, THINK_OPEN, Tokenizer};

use super::RenderedChat;
use crate::Message;

/// Adds what the assistant has said so far to a prompt that ends where its turn begins.
pub fn continue_from(prompt: &mut RenderedChat, message: &Message, tokenizer: &Tokenizer) {
    let mut text = message.content.clone();
    if text.trim_start().starts_with(THINK_OPEN) {
        // The message's own block takes the place of the one that the template has opened.
        if let Some(start) = prompt.masked.rfind(THINK_OPEN).filter(|_| prompt.section != Section::Undecided)
        {
            prompt.masked.truncate(start);
        }
        text = text.trim_start().to_owned();
        prompt.section = Section::Reasoning;
    } else if prompt.section == Section::Reasoning {
        let reasoning = message.reasoning.as_deref().unwrap_or_default();
        let is_open = text.is_empty() || reasoning.is_empty() && text.contains(THINK_CLOSE);
        text = if is_open {
            format!("{reasoning}{text}")
        } else {
            format!("{reasoning}\n{THINK_CLOSE}\n\n{text}")
        };
    }
    prompt.masked += &tokenizer.mask(&text);

    let content = match (prompt.section, text.split_once(THINK_CLOSE)) {
        (Section::Reasoning, None) => {
            prompt.continues_reasoning = !text.is_empty();
            return;
        }
        (Section::Reasoning, Some((_, after))) => after.trim_start(),
        _ if text.is_empty() => return,
        _ => &text,
    };
    prompt.section = Section::Content;
    prompt.continues_content = !content.is_empty();
}
