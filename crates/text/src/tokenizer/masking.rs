//! Keeping what users wrote apart from what a template wrote.
//!
//! Before a chat is rendered, an escape sequence is inserted into each control token spelled in it. The rendered prompt
//! is split at the control tokens that remain, which are the template's own. The escapes are then removed and each span
//! is tokenised whole, so a prompt that needed none gets its usual ids.

use std::borrow::Cow;

use super::{MemoryCheck, Specials, Tokenizer, no_memory_check};
use crate::Token;

/// Noncharacters, which Unicode sets aside for such uses. Should one occur after all, it is doubled.
const ESCAPE: char = '\u{fdd0}';
const BREAK: char = '\u{fdd1}';

/// Whether `char` is one of the characters that masking inserts.
pub fn is_mask_char(char: char) -> bool {
    [ESCAPE, BREAK].contains(&char)
}

/// Undoes [`Tokenizer::mask`].
pub fn unmask(text: &str) -> Cow<'_, str> {
    if !text.contains(ESCAPE) {
        return text.into();
    }
    let mut plain = String::new();
    let mut chars = text.chars();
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
        let mut breaks = Vec::new();
        let mut from = 0;
        while let Some(found) = self.controls.finder.find(&text[from..]) {
            from = after_first(from + found.start());
            breaks.push(from);
        }
        let end = text.trim_end().len();
        let longest = self.controls.finder.max_pattern_len();
        let begins_control = |&start: &usize| {
            text.get(start..end)
                .is_some_and(|tail| self.controls.spellings.iter().any(|control| control.starts_with(tail)))
        };
        breaks.extend((from.max(end.saturating_sub(longest))..end).filter(begins_control).map(after_first));

        let mut masked = String::with_capacity(text.len());
        let mut done = 0;
        for at in breaks {
            masked += &text[done..at];
            masked.extend([ESCAPE, BREAK]);
            done = at;
        }
        masked + &text[done..]
    }

    /// The tokens of a prompt that was rendered from [masked](Self::mask) text.
    pub fn encode_masked(&self, text: &str) -> Vec<Token> {
        let mut tokens = Vec::new();
        let Ok(()) = self.encode_masked_into(text, &mut tokens, &mut no_memory_check);
        tokens
    }

    /// Appends the tokens of a masked prompt to `tokens`, unless `memory_check` fails.
    pub fn encode_masked_into<E>(
        &self,
        text: &str,
        tokens: &mut Vec<Token>,
        memory_check: &mut impl MemoryCheck<E>,
    ) -> Result<(), E> {
        self.all_specials.split(text, tokens, |span, tokens| {
            self.encode_into(&unmask(span), Specials::Literal, tokens, memory_check)
        })
    }
}
