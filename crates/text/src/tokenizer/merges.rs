//! Merging a word's bytes into tokens.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::{TokenKind, Vocabulary, alphabet};
use crate::{Error, Result, Token};

pub struct Merges {
    /// Some vocabularies lack a few control bytes. These are dropped, as `tokenizers` drops them.
    byte_tokens: [Option<Token>; 256],
    /// A pair's rank, and what it becomes.
    pairs: HashMap<(Token, Token), (u32, Token)>,
    whole_words: HashMap<Vec<u8>, Token>,
}

/// A token in a list that merges shorten.
struct Link {
    /// `None` once it has been merged into the one before.
    token: Option<Token>,
    previous: Option<usize>,
    next: usize,
}

impl Merges {
    pub fn new(vocabulary: &Vocabulary<'_>, whole_words_first: bool) -> Result<Self> {
        let ids: HashMap<&str, Token> =
            vocabulary.tokens.iter().map(|&(spelling, _)| spelling).zip(0..).collect();
        let mut pairs = HashMap::with_capacity(vocabulary.merges.len());
        for (merge, rank) in vocabulary.merges.iter().zip(0..) {
            let resolve = || {
                let (left, right) = merge.split_once(' ')?;
                Some(((*ids.get(left)?, *ids.get(right)?), *ids.get([left, right].concat().as_str())?))
            };
            let (pair, merged) =
                resolve().ok_or_else(|| Error::Vocabulary(format!("merge {rank} is not of its tokens")))?;
            pairs.entry(pair).or_insert((rank, merged));
        }
        let mut whole_words = HashMap::new();
        for (&(spelling, kind), id) in vocabulary.tokens.iter().zip(0..).filter(|_| whole_words_first) {
            if kind == TokenKind::Normal {
                let mut bytes = Vec::new();
                alphabet::decode(spelling, &mut bytes);
                whole_words.insert(bytes, id);
            }
        }
        let byte_tokens = std::array::from_fn(|byte| {
            ids.get(alphabet::byte_char(byte as u8).to_string().as_str()).copied()
        });
        Ok(Self { byte_tokens, pairs, whole_words })
    }

    /// Applies the lowest-ranked merge, leftmost first, until none applies.
    pub fn encode(&self, word: &[u8], tokens: &mut Vec<Token>) {
        if let Some(&token) = self.whole_words.get(word) {
            return tokens.push(token);
        }
        let mut links: Vec<_> =
            (word.iter().filter_map(|&byte| self.byte_tokens[usize::from(byte)]).enumerate())
                .map(|(at, token)| Link { token: Some(token), previous: at.checked_sub(1), next: at + 1 })
                .collect();
        let merge_at = |links: &[Link], at: usize| {
            let &(rank, merged) = self.pairs.get(&(links[at].token?, links.get(links[at].next)?.token?))?;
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
