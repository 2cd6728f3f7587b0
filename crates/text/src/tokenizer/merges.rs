//! Byte-pair encoding: merging neighbours, the best pair first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::Token;

/// Maps a pair of tokens to its rank and the merged token.
pub struct Merges(pub HashMap<(Token, Token), (u32, Token)>);

/// A node in the linked list of a word's tokens.
struct Symbol {
    /// `None` once it has been merged into the one before.
    token: Option<Token>,
    previous: Option<usize>,
    next: usize,
}

impl Merges {
    /// Applies the lowest-ranked merge, leftmost first, until none applies, and adds the result to `tokens`.
    pub fn apply(&self, start: impl Iterator<Item = Token>, tokens: &mut Vec<Token>) {
        let symbol = |(at, token): (usize, Token)| Symbol {
            token: Some(token),
            previous: at.checked_sub(1),
            next: at + 1,
        };
        let mut symbols: Vec<_> = start.enumerate().map(symbol).collect();
        let merge_at = |symbols: &[Symbol], at: usize| {
            let &(rank, merged) = self.0.get(&(symbols[at].token?, symbols.get(symbols[at].next)?.token?))?;
            Some(Reverse((rank, at, merged)))
        };
        let mut queue: BinaryHeap<_> = (0..symbols.len()).filter_map(|at| merge_at(&symbols, at)).collect();
        while let Some(queued @ Reverse((_, at, merged))) = queue.pop() {
            // An earlier merge may have changed the pair since it was queued.
            if merge_at(&symbols, at) != Some(queued) {
                continue;
            }
            let absorbed = symbols[at].next;
            symbols[absorbed].token = None;
            symbols[at].token = Some(merged);
            let next = symbols[absorbed].next;
            symbols[at].next = next;
            if let Some(following) = symbols.get_mut(next) {
                following.previous = Some(at);
            }
            queue
                .extend(symbols[at].previous.into_iter().chain([at]).filter_map(|at| merge_at(&symbols, at)));
        }
        tokens.extend(symbols.iter().filter_map(|symbol| symbol.token));
    }
}
