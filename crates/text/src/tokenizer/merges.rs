//! Byte-pair encoding: merging neighbours, the best pair first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::Token;

/// A pair's rank, and what it becomes.
pub struct Merges(pub HashMap<(Token, Token), (u32, Token)>);

/// A token in a list that merges shorten.
struct Link {
    /// `None` once it has been merged into the one before.
    token: Option<Token>,
    previous: Option<usize>,
    next: usize,
}

impl Merges {
    /// Applies the lowest-ranked merge, leftmost first, until none applies, and adds the result to `tokens`.
    pub fn apply(&self, start: impl Iterator<Item = Token>, tokens: &mut Vec<Token>) {
        let link = |(at, token): (usize, Token)| Link {
            token: Some(token),
            previous: at.checked_sub(1),
            next: at + 1,
        };
        let mut links: Vec<_> = start.enumerate().map(link).collect();
        let merge_at = |links: &[Link], at: usize| {
            let &(rank, merged) = self.0.get(&(links[at].token?, links.get(links[at].next)?.token?))?;
            Some(Reverse((rank, at, merged)))
        };
        let mut queue: BinaryHeap<_> = (0..links.len()).filter_map(|at| merge_at(&links, at)).collect();
        while let Some(queued @ Reverse((_, at, merged))) = queue.pop() {
            // An earlier merge may have changed the pair since it was queued.
            if merge_at(&links, at) != Some(queued) {
                continue;
            }
            let absorbed = links[at].next;
            links[absorbed].token = None;
            links[at].token = Some(merged);
            let next = links[absorbed].next;
            links[at].next = next;
            if let Some(following) = links.get_mut(next) {
                following.previous = Some(at);
            }
            queue.extend(links[at].previous.into_iter().chain([at]).filter_map(|at| merge_at(&links, at)));
        }
        tokens.extend(links.iter().filter_map(|link| link.token));
    }
}
