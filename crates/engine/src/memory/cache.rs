//! The prefix cache: what requests left behind, found again by its tokens.
//!
//! It is a plain list. Entries with a common prefix share its pages already, and comparing a prompt with
//! all of them takes far less than a step.
//!
//! A hybrid's entries are snapshots: each has the recurrent state after its last token, and is of use only
//! whole. So a chat has several, at the places where it may resume.

use shohin_backend::PAGE_TOKENS;

use super::Kv;
use crate::Token;

/// Keeps the search short, however small the pages.
const MAX_ENTRIES: usize = 1024;
/// The age, in tokens stored since, that halves an entry's worth.
const HALF_WORTH_AGE: f64 = 512.0;
/// How likely a prompt is to need a snapshot on the grid, beside one at a place with a meaning.
const GRID_WEIGHT: f64 = 1.0 / 16.0;

/// Tokens, and the KV of all of them or some first ones.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    pub tokens: &'a [Token],
    pub kv: &'a Kv,
}

pub fn common_len(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Why a hybrid's state was kept at some place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Every new chat with this system turn resumes there.
    System,
    /// Chats resume there, a request stopped there, or some prompts were seen to part there.
    Junction,
    /// It only bounds what must be read again.
    Grid,
    /// It was one of those, but its chat has since been seen to go on otherwise.
    Abandoned,
}

struct Entry {
    tokens: Vec<Token>,
    kv: Kv,
    stored_at: u64,
    reason: Reason,
    /// For a snapshot, the length of the longest entry that is a prefix of it.
    base: usize,
}

impl Entry {
    /// The tokens that would have to be read again without it, weighted by how likely that is to matter.
    fn value(&self) -> f64 {
        match (self.kv.target.is_recurrent(), self.reason) {
            (false, _) => self.kv.target.unshared_len() as f64,
            (true, Reason::Grid) => (self.tokens.len() - self.base) as f64 * GRID_WEIGHT,
            (true, Reason::Abandoned) => 0.0,
            (true, Reason::System | Reason::Junction) => (self.tokens.len() - self.base) as f64,
        }
    }
}

pub struct PrefixCache {
    entries: Vec<Entry>,
    /// The tokens ever added: the clock by which entries age.
    stored: u64,
    chat_snapshots: usize,
}

impl PrefixCache {
    /// One chat may keep so many snapshots.
    pub fn new(chat_snapshots: usize) -> Self {
        Self { entries: Vec::new(), stored: 0, chat_snapshots }
    }

    pub fn prefixes(&self) -> impl Iterator<Item = Prefix<'_>> {
        self.entries.iter().map(|entry| Prefix { tokens: &entry.tokens, kv: &entry.kv })
    }

    /// Keeps as many of `tokens` as `kv` holds, and returns a share of that if it is any.
    pub fn store(&mut self, tokens: &[Token], mut kv: Kv, reason: Reason) -> Option<Kv> {
        kv.truncate(kv.target.len());
        let tokens = &tokens[..kv.target.len()];
        if tokens.is_empty() {
            return None;
        }
        let mut entry = Entry { tokens: tokens.to_vec(), kv, stored_at: 0, reason, base: 0 };
        if entry.kv.target.is_recurrent() {
            self.make_way_for_snapshot(&mut entry);
            self.stored += (tokens.len() - entry.base) as u64;
        } else {
            self.note_hit(tokens);
            self.stored += entry.kv.target.unshared_len() as u64;
        }
        let share = entry.kv.share();
        self.entries.push(Entry { stored_at: self.stored, ..entry });
        self.thin_out_chat(tokens);
        if let Some(index) = (self.entries.len() > MAX_ENTRIES).then(|| self.least_worth(|_| true)).flatten()
        {
            self.remove(index);
        }
        Some(share)
    }

    /// A request has the KV of `tokens`. It will leave something longer, which can be cut back to any entry
    /// that is a prefix of it, so those go. Snapshots stay, since they could not be had again.
    pub fn note_hit(&mut self, tokens: &[Token]) {
        self.entries.retain(|entry| entry.kv.target.is_recurrent() || !tokens.starts_with(&entry.tokens));
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.tokens == tokens) {
            entry.stored_at = self.stored;
            if entry.reason != Reason::System {
                entry.reason = Reason::Junction;
            }
        }
    }

    /// A chat has come back as `tokens`. Entries that part from it at a place that `is_in_reply` hold a reply
    /// that it has since rewritten, most often by dropping the reasoning.
    pub fn note_rewrites(&mut self, tokens: &[Token], is_in_reply: impl Fn(usize) -> bool) {
        for entry in &mut self.entries {
            let common = common_len(&entry.tokens, tokens);
            if common < entry.tokens.len().min(tokens.len()) && is_in_reply(common) {
                entry.reason = Reason::Abandoned;
            }
        }
    }

    /// Cuts the last page off the entry of least worth, or drops it if it is a snapshot, and says whether
    /// there was one. That frees memory unless something else holds it too.
    pub fn shed(&mut self) -> bool {
        let Some(index) = self.least_worth(|_| true) else { return false };
        let Entry { tokens, kv, .. } = &mut self.entries[index];
        let len = (tokens.len() - 1) / PAGE_TOKENS * PAGE_TOKENS;
        kv.truncate(len);
        if kv.target.is_empty() {
            self.remove(index);
        } else {
            tokens.truncate(len);
        }
        true
    }

    fn make_way_for_snapshot(&mut self, new: &mut Entry) {
        if let Some(index) = self.entries.iter().position(|entry| entry.tokens == new.tokens) {
            self.remove(index);
        }
        for entry in &mut self.entries {
            if new.tokens.starts_with(&entry.tokens) {
                new.base = new.base.max(entry.tokens.len());
            } else if entry.tokens.starts_with(&new.tokens) {
                entry.base = entry.base.max(new.tokens.len());
            }
        }
    }

    fn remove(&mut self, index: usize) {
        let Entry { tokens, base, .. } = self.entries.swap_remove(index);
        let rested_on_it =
            |entry: &&mut Entry| entry.base == tokens.len() && entry.tokens.starts_with(&tokens);
        self.entries.iter_mut().filter(rested_on_it).for_each(|entry| entry.base = base);
    }

    /// Keeps the chat that has just reached `tokens` to its allowance, in which abandoned entries count too.
    /// Its system turn's snapshot stays, and its last two: the next turn is likeliest to resume at one of them.
    fn thin_out_chat(&mut self, tokens: &[Token]) {
        let last_but_one = self.entries.last().map_or(0, |newest| newest.base);
        let counts = |entry: &Entry| entry.reason == Reason::Abandoned || tokens.starts_with(&entry.tokens);
        let may_go = |entry: &Entry| match entry.reason {
            Reason::System => false,
            Reason::Abandoned => true,
            Reason::Junction | Reason::Grid => {
                tokens[..last_but_one.saturating_sub(1)].starts_with(&entry.tokens)
            }
        };
        while self.entries.iter().filter(|entry| counts(entry)).count() > self.chat_snapshots
            && let Some(index) = self.least_worth(may_go)
        {
            self.remove(index);
        }
    }

    /// Worth is the tokens that would be lost with an entry, over its age, and age is counted in tokens
    /// rather than requests. So short requests push out one another before they touch a long chat, also
    /// behind a long system prompt, and an abandoned chat still goes in the end.
    fn least_worth(&self, is_eligible: impl Fn(&Entry) -> bool) -> Option<usize> {
        let worth = |entry: &Entry| entry.value() / ((self.stored - entry.stored_at) as f64 + HALF_WORTH_AGE);
        let eligible = self.entries.iter().enumerate().filter(|(_, entry)| is_eligible(entry));
        eligible.min_by(|a, b| worth(a.1).total_cmp(&worth(b.1))).map(|(index, _)| index)
    }
}
