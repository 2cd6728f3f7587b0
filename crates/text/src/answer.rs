//! Taking an answer apart into reasoning, content and tool calls, as it is written.
//!
//! The parts are the same however the text is cut into pieces. A call comes out whole or not at all: half
//! of one, once sent back in a chat's history, spoils every later turn.

use std::sync::Arc;

use crate::tools::{CALL_OPEN, Reading, read_call};
use crate::{Call, Tool};

/// The tag that opens a block of reasoning.
pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

/// Where a prompt leaves its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The model may open a block of reasoning.
    Undecided,
    /// Inside one.
    InReasoning,
    /// Past any.
    InAnswer,
}

/// A piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Of what is between the think tags.
    Reasoning(String),
    /// Of what is meant for the user.
    Content(String),
    /// A whole call.
    Call(Call),
}

/// How much more text there will be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rest {
    More,
    /// The model ended its turn.
    Nothing,
    /// It was cut off.
    Lost,
}

/// Holds back whatever may turn out to be a tag or a call, and the whitespace before it.
pub struct AnswerParser {
    place: Start,
    tools: Arc<[Tool]>,
    held: String,
    /// Whether whitespace is still being skipped after a tag.
    is_fresh: bool,
    has_called: bool,
    /// Calls made while reasoning. They count only if the answer then has nothing else.
    mused_calls: Vec<Call>,
    /// Their text, until something follows it.
    mused_text: String,
    parts: Vec<Part>,
}

impl AnswerParser {
    /// With no `tools`, a call is only text.
    pub fn new(start: Start, tools: Arc<[Tool]>) -> Self {
        let (held, mused_text) = (String::new(), String::new());
        let is_fresh = start == Start::InReasoning;
        Self {
            place: start,
            tools,
            held,
            is_fresh,
            has_called: false,
            mused_calls: Vec::new(),
            mused_text,
            parts: Vec::new(),
        }
    }

    /// Whether the next token is one of reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.place == Start::InReasoning
    }

    /// Takes more text, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held += text;
        while self.advance(Rest::More) {}
        std::mem::take(&mut self.parts)
    }

    /// The last parts. If the answer `was_cut` short, a call that is under way is dropped.
    pub fn finish(&mut self, was_cut: bool) -> Vec<Part> {
        while self.advance(if was_cut { Rest::Lost } else { Rest::Nothing }) {}
        if was_cut {
            self.release_musings();
        }
        self.parts.extend(self.mused_calls.drain(..).map(Part::Call));
        std::mem::take(&mut self.parts)
    }

    /// Gives out text up to the next tag, and says whether it got past one.
    fn advance(&mut self, rest: Rest) -> bool {
        if self.place == Start::Undecided {
            let text = self.held.trim_start();
            if let Some(after) = text.strip_prefix(THINK_OPEN) {
                (self.held, self.place, self.is_fresh) = (after.to_owned(), Start::InReasoning, true);
            } else if rest == Rest::More && THINK_OPEN.starts_with(text) {
                return false;
            } else {
                self.place = Start::InAnswer;
            }
        }
        if self.is_fresh {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
        }
        let tags = || {
            [self.is_reasoning().then_some(THINK_CLOSE), (!self.tools.is_empty()).then_some(CALL_OPEN)]
                .into_iter()
                .flatten()
        };
        let Some((start, tag)) = tags().filter_map(|tag| Some((self.held.find(tag)?, tag))).min() else {
            let begun =
                |tag: &str| (1..tag.len()).rev().find(|&len| self.held.ends_with(&tag[..len])).unwrap_or(0);
            let certain = match tags().map(begun).max() {
                Some(len) if rest == Rest::More => self.held[..self.held.len() - len].trim_end().len(),
                _ if self.is_reasoning() || self.has_called => self.held.trim_end().len(),
                _ => self.held.len(),
            };
            self.give_text(certain);
            return false;
        };
        let before = self.held[..start].trim_end().len();
        self.give_text(before);
        let end = start - before + tag.len();
        if tag == THINK_CLOSE {
            self.held.drain(..end);
            (self.place, self.is_fresh) = (Start::InAnswer, true);
            return true;
        }
        match read_call(&self.held[end..], &self.tools, rest != Rest::More) {
            Reading::Whole(call, len) => self.give_call(call, end + len),
            Reading::Unfinished if rest == Rest::More => return false,
            Reading::Unfinished if rest == Rest::Lost && !self.is_reasoning() => self.held.clear(),
            Reading::Unfinished | Reading::NoCall => self.give_text(end),
        }
        true
    }

    fn give_text(&mut self, len: usize) {
        if len == 0 {
            return;
        }
        let text: String = self.held.drain(..len).collect();
        self.is_fresh = false;
        if self.is_reasoning() {
            self.parts.push(Part::Reasoning(std::mem::take(&mut self.mused_text) + &text));
        } else {
            self.release_musings();
            self.parts.push(Part::Content(text));
        }
    }

    fn give_call(&mut self, call: Call, len: usize) {
        let text: String = self.held.drain(..len).collect();
        if self.is_reasoning() {
            self.is_fresh = false;
            self.mused_text += &text;
            self.mused_calls.push(call);
        } else {
            self.release_musings();
            self.has_called = true;
            self.parts.push(Part::Call(call));
        }
    }

    fn release_musings(&mut self) {
        self.mused_calls.clear();
        if !self.mused_text.is_empty() {
            self.parts.push(Part::Reasoning(std::mem::take(&mut self.mused_text)));
        }
    }
}
