//! Where in a prompt to keep a hybrid's state.
//!
//! The places are found in the tokens, so they are the same whichever route or client made the prompt.

use std::ops::RangeInclusive;

use shohin_text::Specials;

use crate::memory::Reason;
use crate::{Language, Token};

const GRID_TOKENS: usize = 1024;
/// A snapshot this close behind another is made only where chats are known to resume.
const LEAST_GAP: usize = 16;

pub struct Marks {
    /// ChatML's openings of a turn. Empty if the model has no such tokens.
    system_header: Vec<Token>,
    assistant_header: Vec<Token>,
}

impl Marks {
    pub fn new(language: &Language) -> Self {
        let encode = |text: &str| language.encode(text, Specials::Parse).unwrap_or_default();
        let is_chatml = encode("<|im_start|>").len() == 1;
        let header =
            |role: &str| if is_chatml { encode(&format!("<|im_start|>{role}\n")) } else { Vec::new() };
        Self { system_header: header("system"), assistant_header: header("assistant") }
    }

    /// The first length `within` these at which to take a snapshot of `tokens`. The last was taken at
    /// `previous`, and other prompts part from this one at `branches`.
    pub fn first(
        &self,
        tokens: &[Token],
        within: RangeInclusive<usize>,
        previous: usize,
        branches: impl Iterator<Item = usize>,
    ) -> Option<(usize, Reason)> {
        // The same prompt may come again, and must then have its last token to run.
        let last = tokens.len() - 1;
        let turns = self.turns(tokens, within.clone());
        let grid = (within.start().next_multiple_of(GRID_TOKENS), Reason::Grid);
        let others = branches
            .chain([last])
            .map(|len| (len, Reason::Junction))
            .chain(Some(grid).filter(|grid| grid.0 < last));
        let marks = turns.chain(others.filter(|(len, _)| *len >= previous + LEAST_GAP));
        marks
            .map(|(len, reason)| (len.min(last), reason))
            .filter(|(len, _)| within.contains(len))
            .min_by_key(|mark| mark.0)
    }

    /// Whether `tokens` end inside a turn of the assistant's.
    pub fn is_in_reply(&self, tokens: &[Token]) -> bool {
        let start = tokens.iter().rposition(|token| Some(token) == self.assistant_header.first());
        start.is_some_and(|start| tokens[start..].starts_with(&self.assistant_header))
    }

    /// The start of the turn after the system's, which holds the tools too, and the ends of the assistant's
    /// headers, behind which templates drop or rewrite its reasoning.
    fn turns(&self, tokens: &[Token], near: RangeInclusive<usize>) -> impl Iterator<Item = (usize, Reason)> {
        let mut starts =
            (0..tokens.len()).filter(|&index| Some(&tokens[index]) == self.system_header.first());
        let has_system = starts.next().is_some_and(|first| tokens[first..].starts_with(&self.system_header));
        let after_system = starts.next().filter(|_| has_system).map(|start| (start + 1, Reason::System));
        let ends_header = |&len: &usize| {
            !self.assistant_header.is_empty() && tokens[..len].ends_with(&self.assistant_header)
        };
        let headers = (*near.start()..=tokens.len().min(near.end() + 1)).filter(ends_header);
        after_system.into_iter().chain(headers.map(|len| (len, Reason::Junction)))
    }
}
