//! Where in a prompt to take snapshots of a hybrid model's recurrent state.
//!
//! The positions depend only on the tokens, so they are the same whichever route or client made the prompt.

use std::ops::RangeInclusive;

use shohin_text::Specials;

use crate::memory::SnapshotReason;
use crate::{Token, Vocabulary};

const SNAPSHOT_INTERVAL: usize = 1024;
/// A snapshot closer than this to the previous one is taken only at a turn boundary.
const MIN_SNAPSHOT_GAP: usize = 16;

pub struct SnapshotPolicy {
    system_header: Vec<Token>,
    assistant_header: Vec<Token>,
}

impl SnapshotPolicy {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        Self {
            system_header: turn_header(vocabulary, "system"),
            assistant_header: turn_header(vocabulary, "assistant"),
        }
    }

    /// The first prefix length in `within` at which to take a snapshot of `tokens`. The last snapshot was at
    /// `previous`, and other prompts diverge from this one at `branches`.
    pub fn first(
        &self,
        tokens: &[Token],
        within: RangeInclusive<usize>,
        previous: usize,
        branches: impl Iterator<Item = usize>,
    ) -> Option<(usize, SnapshotReason)> {
        // Stop short of the last token, which a repeat of this prompt must run to get logits.
        let last = tokens.len() - 1;
        let is_first_turn =
            (0..=tokens.len()).filter(|&len| self.ends_with_header(&tokens[..len])).take(2).count() == 1;
        let reply_reason = if is_first_turn { SnapshotReason::Tentative } else { SnapshotReason::Boundary };
        let turn_boundaries = self.turn_boundaries(tokens, within.clone(), reply_reason);
        let interval = (within.start().next_multiple_of(SNAPSHOT_INTERVAL), SnapshotReason::Interval);
        let others = branches
            .map(|len| (len, SnapshotReason::Boundary))
            .chain([(last, reply_reason)])
            .chain(Some(interval).filter(|interval| interval.0 < last));
        let candidates = turn_boundaries.chain(others.filter(|(len, _)| *len >= previous + MIN_SNAPSHOT_GAP));
        candidates
            .map(|(len, reason)| (len.min(last), reason))
            .filter(|(len, _)| within.contains(len))
            .min_by_key(|candidate| candidate.0)
    }

    /// The boundaries where chats resume: just after the system turn, which also holds the tools, and after each
    /// assistant header, since templates drop or rewrite the reasoning that follows it.
    fn turn_boundaries(
        &self,
        tokens: &[Token],
        near: RangeInclusive<usize>,
        reply_reason: SnapshotReason,
    ) -> impl Iterator<Item = (usize, SnapshotReason)> {
        let mut starts =
            (0..tokens.len()).filter(|&index| Some(&tokens[index]) == self.system_header.first());
        let has_system = starts.next().is_some_and(|first| tokens[first..].starts_with(&self.system_header));
        let after_system =
            starts.next().filter(|_| has_system).map(|start| (start + 1, SnapshotReason::System));
        let ends_header = |&len: &usize| self.ends_with_header(&tokens[..len]);
        let headers = (*near.start()..=tokens.len().min(near.end() + 1)).filter(ends_header);
        after_system.into_iter().chain(headers.map(move |len| (len, reply_reason)))
    }

    fn ends_with_header(&self, tokens: &[Token]) -> bool {
        !self.assistant_header.is_empty() && tokens.ends_with(&self.assistant_header)
    }
}

/// The tokens that open a ChatML turn. Empty if the model does not use ChatML.
pub fn turn_header(vocabulary: &Vocabulary, role: &str) -> Vec<Token> {
    let encode = |text: &str| vocabulary.encode(text, Specials::Parse).unwrap_or_default();
    if encode("<|im_start|>").len() == 1 { encode(&format!("<|im_start|>{role}\n")) } else { Vec::new() }
}

/// Whether `tokens` end inside an assistant turn.
pub fn is_in_reply(tokens: &[Token], assistant_header: &[Token]) -> bool {
    let start = tokens.iter().rposition(|token| Some(token) == assistant_header.first());
    start.is_some_and(|start| tokens[start..].starts_with(assistant_header))
}
