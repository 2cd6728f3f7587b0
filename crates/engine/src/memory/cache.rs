//! The prefix cache: what requests left behind, found again by its tokens.
//!
//! It is a plain list. Entries with a common prefix share its pages already, and comparing a prompt with
//! all of them takes far less than a step.

use shohin_backend::PAGE_TOKENS;

use super::Kv;
use crate::Token;

/// Keeps the search short, however small the pages.
const MAX_ENTRIES: usize = 1024;
/// The age, in tokens stored since, that halves an entry's worth.
const HALF_WORTH_AGE: f64 = 512.0;

/// Tokens, and the KV of all of them or some first ones.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    pub tokens: &'a [Token],
    pub kv: &'a Kv,
}

pub fn common_len(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

struct Entry {
    tokens: Vec<Token>,
    kv: Kv,
    stored_at: u64,
}

#[derive(Default)]
pub struct PrefixCache {
    entries: Vec<Entry>,
    /// The tokens ever added: the clock by which entries age.
    stored: u64,
}

impl PrefixCache {
    pub fn prefixes(&self) -> impl Iterator<Item = Prefix<'_>> {
        self.entries.iter().map(|entry| Prefix { tokens: &entry.tokens, kv: &entry.kv })
    }

    /// Keeps as many of `tokens` as `kv` holds.
    pub fn store(&mut self, tokens: &[Token], mut kv: Kv) {
        let tokens = &tokens[..kv.target.len()];
        if tokens.is_empty() {
            return;
        }
        kv.truncate(tokens.len());
        self.remove_prefixes_of(tokens);
        self.stored += kv.target.unshared_len() as u64;
        self.entries.push(Entry { tokens: tokens.to_vec(), kv, stored_at: self.stored });
        if let Some(index) = (self.entries.len() > MAX_ENTRIES).then(|| self.least_worth()).flatten() {
            self.entries.swap_remove(index);
        }
    }

    /// For entries that something longer has taken the place of.
    pub fn remove_prefixes_of(&mut self, tokens: &[Token]) {
        self.entries.retain(|entry| !tokens.starts_with(&entry.tokens));
    }

    /// Cuts the last page off the entry of least worth, and says whether there was one. That frees
    /// memory unless something else holds the page too.
    pub fn shed_page(&mut self) -> bool {
        let Some(index) = self.least_worth() else { return false };
        let Entry { tokens, kv, .. } = &mut self.entries[index];
        tokens.truncate((tokens.len() - 1) / PAGE_TOKENS * PAGE_TOKENS);
        kv.truncate(tokens.len());
        if tokens.is_empty() {
            self.entries.swap_remove(index);
        }
        true
    }

    /// Worth is the tokens that would be lost with an entry, over its age, and age is counted in tokens
    /// rather than requests. So short requests push out one another before they touch a long chat, also
    /// behind a long system prompt, and an abandoned chat still goes in the end.
    fn least_worth(&self) -> Option<usize> {
        let worth = |index: &usize| {
            let Entry { kv, stored_at, .. } = &self.entries[*index];
            kv.target.unshared_len() as f64 / ((self.stored - stored_at) as f64 + HALF_WORTH_AGE)
        };
        (0..self.entries.len()).min_by(|a, b| worth(a).total_cmp(&worth(b)))
    }
}
