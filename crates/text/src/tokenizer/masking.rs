//! Keeping what users wrote apart from what a template wrote.
//!
//! Before a chat is rendered, each control token spelled in it is broken by an invisible mark. The rendered
//! prompt is cut at the control tokens that remain, which are the template's own. The marks are then taken
//! out and each span is tokenised whole, so a prompt that had none gets the ids that it always would.

use std::borrow::Cow;

use super::{Specials, Tokenizer};
use crate::Token;

/// Noncharacters, which Unicode sets aside for such uses. Should one occur after all, it is doubled.
const ESCAPE: char = '\u{fdd0}';
const BREAK: char = '\u{fdd1}';

pub fn is_mark(char: char) -> bool {
    [ESCAPE, BREAK].contains(&char)
}

/// The text as it was written.
pub fn unmask(text: &str) -> Cow<'_, str> {
    if !text.contains(ESCAPE) {
        return text.into();
    }
    let (mut plain, mut chars) = (String::new(), text.chars());
    while let Some(char) = chars.next() {
        plain.extend(if char == ESCAPE { chars.next().filter(|&next| next != BREAK) } else { Some(char) });
    }
    plain.into()
}

impl Tokenizer {
    /// Breaks the control tokens in `text`, and one at its end that a template's next words could complete.
    pub fn mask(&self, text: &str) -> String {
        let text = text.replace(ESCAPE, &format!("{ESCAPE}{ESCAPE}"));
        let after_first = |start: usize| text.ceil_char_boundary(start + 1);
        let (mut breaks, mut from) = (Vec::new(), 0);
        while let Some(found) = self.controls.finder.find(&text[from..]) {
            from = after_first(from + found.start());
            breaks.push(from);
        }
        let (end, longest) = (text.trim_end().len(), self.controls.finder.max_pattern_len());
        let begins_control = |&start: &usize| {
            text.get(start..end)
                .is_some_and(|tail| self.controls.spellings.iter().any(|control| control.starts_with(tail)))
        };
        breaks.extend((from.max(end.saturating_sub(longest))..end).filter(begins_control).map(after_first));

        let (mut masked, mut done) = (String::with_capacity(text.len()), 0);
        for at in breaks {
            masked += &text[done..at];
            masked.extend([ESCAPE, BREAK]);
            done = at;
        }
        masked + &text[done..]
    }

    /// The tokens of a prompt that was rendered from [masked](Self::mask) text.
    pub fn encode_masked(&self, text: &str) -> Vec<Token> {
        self.all_whole.cut(text, |span, tokens| tokens.extend(self.encode(&unmask(span), Specials::Literal)))
    }
}
