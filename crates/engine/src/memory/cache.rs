//! The prefix cache: the KV that earlier requests left behind.
//!
//! It is a plain list. Entries with a common prefix share its pages already, and comparing a prompt with
//! all of them takes far less than a step.
//!
//! A hybrid model's entries are snapshots. Each has the recurrent state after its last token and cannot be truncated,
//! so a chat keeps several, at the positions where it may resume.

use std::collections::BTreeMap;

use shohin_backend::PAGE_TOKENS;

use super::evictions::Evictions;
use crate::Scope;
use crate::cache_key::{CacheKey, OwnedKey};
use crate::kv::Kv;

/// Keeps the search short, however small the pages.
const MAX_ENTRIES: usize = 1024;
/// The age at which an entry's eviction score is halved, in tokens stored since it was.
const HALF_SCORE_AGE: f64 = 512.0;
/// How likely a tentative snapshot is to be used, relative to one at a boundary.
const TENTATIVE_WEIGHT: f64 = 1.0 / 8.0;
/// How likely an interval snapshot is to be used, relative to one at a boundary.
const INTERVAL_WEIGHT: f64 = 1.0 / 16.0;

/// A cache key, and the KV for a prefix of it.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    pub key: CacheKey<'a>,
    pub kv: &'a Kv,
}

/// Why a snapshot of a hybrid model's state was taken. The likeliest to be used come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SnapshotReason {
    /// The end of a system turn, where every new chat with that turn resumes.
    System,
    /// The start of a reply in an ongoing chat, or a point where prompts have diverged or resumed.
    Boundary,
    /// The start of a chat's first reply, or the end of any. Side requests such as titles have no second turn, and
    /// many replies come back without their reasoning.
    Tentative,
    /// A regular interval, which bounds how much must be recomputed.
    Interval,
    /// The chat has since continued differently, so the snapshot is unlikely to be used.
    Abandoned,
}

struct Entry {
    key: OwnedKey,
    kv: Kv,
    stored_at: u64,
    reason: SnapshotReason,
    /// For a snapshot, the length of the longest entry that is a prefix of it.
    base: usize,
    /// The `base` when it was stored, leaving out interval snapshots. Those must not lower the value of the snapshot
    /// that they lead up to, or they would outlive it.
    turn_base: usize,
    /// Whether eviction has begun on it, and so has been recorded.
    is_evicted: bool,
}

impl Entry {
    /// The tokens that evicting it would cost to recompute, weighted by how likely it is to be used.
    fn value(&self) -> f64 {
        if !self.kv.target.is_recurrent() {
            return self.kv.target.unshared_len() as f64;
        }
        let len = self.key.tokens.len();
        let turn_tokens = (len - self.base.min(self.turn_base)) as f64;
        match self.reason {
            SnapshotReason::System | SnapshotReason::Boundary => turn_tokens,
            SnapshotReason::Tentative => turn_tokens * TENTATIVE_WEIGHT,
            SnapshotReason::Interval => (len - self.base) as f64 * INTERVAL_WEIGHT,
            SnapshotReason::Abandoned => 0.0,
        }
    }
}

pub struct PrefixCache {
    entries: Vec<Entry>,
    /// The tokens ever added, or in a hybrid model computed: the clock by which entries age.
    stored: u64,
    chat_snapshots: usize,
    pub evictions: Evictions,
}

impl PrefixCache {
    /// `chat_snapshots` is the most snapshots that one chat may keep.
    pub fn new(chat_snapshots: usize) -> Self {
        Self { entries: Vec::new(), stored: 0, chat_snapshots, evictions: Evictions::default() }
    }

    pub fn prefixes(&self, scope: Scope) -> impl Iterator<Item = Prefix<'_>> {
        let own = self.entries.iter().filter(move |entry| entry.key.scope == scope);
        own.map(|entry| Prefix { key: entry.key.as_key(), kv: &entry.kv })
    }

    /// The memory that the entries take besides their KV. Entries share pages, but each has its own list of tokens.
    pub fn index_bytes(&self) -> usize {
        self.entries
            .iter()
            .map(|entry| size_of::<Entry>() + entry.key.heap_bytes() + entry.kv.page_table_bytes())
            .sum()
    }

    /// Drops all of a scope's entries.
    pub fn forget(&mut self, scope: Scope) {
        self.entries.retain(|entry| entry.key.scope != scope);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Caches the prefix of `key` that `kv` covers. Returns a shared copy of that KV, unless it is empty.
    pub fn store(&mut self, key: CacheKey<'_>, mut kv: Kv, reason: SnapshotReason) -> Option<Kv> {
        kv.truncate(kv.target.len());
        let key = key.prefix(kv.target.len());
        if key.tokens.is_empty() {
            return None;
        }
        let mut entry = Entry {
            key: key.into_owned(),
            kv,
            stored_at: 0,
            reason,
            base: 0,
            turn_base: 0,
            is_evicted: false,
        };
        if entry.kv.target.is_recurrent() {
            self.link_snapshot(&mut entry);
            self.refresh_fallbacks(key);
        } else {
            self.record_hit(key);
            self.stored += entry.kv.target.unshared_len() as u64;
        }
        let share = entry.kv.share();
        self.entries.push(Entry { stored_at: self.stored, ..entry });
        self.limit_chat_snapshots(key);
        if self.entries.len() > MAX_ENTRIES
            && let Some(index) = self.eviction_candidate()
        {
            self.record_eviction(index);
            self.remove(index);
        }
        Some(share)
    }

    /// Ages the entries by the `tokens` that a hybrid model has computed. Counting at each snapshot would count some
    /// tokens several times, whenever a request's earlier snapshots have been evicted.
    pub fn age_snapshots(&mut self, tokens: usize) {
        self.stored += tokens as u64;
    }

    /// Records that a request holds the KV of `key`. Entries that are prefixes of it are dropped, since the request
    /// will leave a longer one that can be truncated to them. Snapshots stay, since a state cannot be truncated.
    pub fn record_hit(&mut self, key: CacheKey<'_>) {
        self.entries.retain(|entry| entry.kv.target.is_recurrent() || !key.starts_with(entry.key.as_key()));
        if let Some(entry) = self.entries.iter_mut().find(|entry| key.matches(entry.key.as_key())) {
            entry.stored_at = self.stored;
            // A prompt that resumes at an interval takes a better snapshot further on, where it diverges.
            if entry.reason != SnapshotReason::Interval {
                entry.reason = entry.reason.min(SnapshotReason::Boundary);
            }
        }
    }

    /// Marks as abandoned the entries that diverge from `key` inside an assistant turn. The chat has rewritten that
    /// reply, most often by dropping its reasoning.
    pub fn mark_abandoned(&mut self, key: CacheKey<'_>, is_in_reply: impl Fn(usize) -> bool) {
        for entry in self.entries.iter_mut().filter(|entry| entry.key.scope == key.scope) {
            let common = key.common_len(entry.key.as_key());
            if common < entry.key.tokens.len().min(key.tokens.len()) && is_in_reply(common) {
                entry.reason = SnapshotReason::Abandoned;
            }
        }
    }

    /// Evicts the last page of the lowest-scoring entry, or all of it if it is a snapshot. Returns false if the cache
    /// is empty. The memory is freed only if nothing else shares it.
    pub fn evict(&mut self) -> bool {
        let Some(index) = self.eviction_candidate() else { return false };
        self.record_eviction(index);
        let Entry { key: OwnedKey { tokens, .. }, kv, .. } = &mut self.entries[index];
        let len = (tokens.len() - 1) / PAGE_TOKENS * PAGE_TOKENS;
        kv.truncate(len);
        if kv.target.is_empty() {
            self.remove(index);
        } else {
            tokens.truncate(len);
            tokens.shrink_to_fit();
        }
        true
    }

    /// Records every point at which a prompt could have resumed from an entry. That is done once, not for each page.
    fn record_eviction(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        if !std::mem::replace(&mut entry.is_evicted, true) {
            let len = entry.key.tokens.len();
            let page_ends =
                (PAGE_TOKENS..len).step_by(PAGE_TOKENS).filter(|_| !entry.kv.target.is_recurrent());
            self.evictions.record(entry.key.as_key(), page_ends.chain([len]));
        }
    }

    /// Removes any entry that `new` replaces, and updates the `base` of those before and after it.
    fn link_snapshot(&mut self, new: &mut Entry) {
        let key = new.key.as_key();
        if let Some(index) = self.entries.iter().position(|entry| key.matches(entry.key.as_key())) {
            new.reason = new.reason.min(self.entries[index].reason);
            self.remove(index);
        }
        for entry in &mut self.entries {
            if key.starts_with(entry.key.as_key()) {
                new.base = new.base.max(entry.key.tokens.len());
                if entry.reason != SnapshotReason::Interval {
                    new.turn_base = new.turn_base.max(entry.key.tokens.len());
                }
            } else if entry.key.as_key().starts_with(key) {
                entry.base = entry.base.max(key.tokens.len());
            }
        }
    }

    /// Renews the earlier snapshots that the chat at `key` can least afford to lose: its system turn's, and the most
    /// valuable. They get no hits while a later one serves, but are all that is left if the next prompt differs.
    fn refresh_fallbacks(&mut self, key: CacheKey<'_>) {
        let mut earlier: Vec<_> =
            self.entries.iter_mut().filter(|entry| key.starts_with(entry.key.as_key())).collect();
        earlier.sort_by(|a, b| b.value().total_cmp(&a.value()));
        for (rank, entry) in earlier.into_iter().enumerate() {
            if rank == 0 || entry.reason == SnapshotReason::System {
                entry.stored_at = self.stored;
            }
        }
    }

    fn remove(&mut self, index: usize) {
        let Entry { key, base, .. } = self.entries.swap_remove(index);
        for entry in &mut self.entries {
            if entry.base == key.tokens.len() && entry.key.as_key().starts_with(key.as_key()) {
                entry.base = base;
            }
        }
    }

    /// Keeps the chat that has just reached `key` within `chat_snapshots`, counting abandoned entries too. The system
    /// turn's snapshot stays, and so do the last two, where the next turn is likeliest to resume.
    fn limit_chat_snapshots(&mut self, key: CacheKey<'_>) {
        let last_but_one = self.entries.last().map_or(0, |newest| newest.base);
        let counts = |entry: &Entry| {
            entry.key.scope == key.scope
                && (entry.reason == SnapshotReason::Abandoned || key.starts_with(entry.key.as_key()))
        };
        let is_evictable = |entry: &Entry| match entry.reason {
            _ if entry.key.scope != key.scope => false,
            SnapshotReason::System => false,
            SnapshotReason::Abandoned => true,
            SnapshotReason::Boundary | SnapshotReason::Tentative | SnapshotReason::Interval => {
                key.prefix(last_but_one.saturating_sub(1)).starts_with(entry.key.as_key())
            }
        };
        while self.entries.iter().filter(|entry| counts(entry)).count() > self.chat_snapshots
            && let Some(index) = self.lowest_score(is_evictable)
        {
            self.remove(index);
        }
    }

    /// Evicts from the owner with the most pages, so that no owner can push out all of another's entries.
    fn eviction_candidate(&self) -> Option<usize> {
        let mut pages = BTreeMap::<usize, usize>::new();
        for entry in &self.entries {
            *pages.entry(entry.key.scope.owner()).or_default() +=
                entry.key.tokens.len().div_ceil(PAGE_TOKENS);
        }
        let (owner, _) = pages.into_iter().max_by_key(|&(_, pages)| pages)?;
        self.lowest_score(|entry| entry.key.scope.owner() == owner)
    }

    /// An entry's score is its value divided by its age, and age is counted in tokens rather than requests. So short
    /// requests evict each other before a long chat, even behind a long system prompt, and an abandoned chat still goes
    /// in the end.
    fn lowest_score(&self, is_eligible: impl Fn(&Entry) -> bool) -> Option<usize> {
        let score = |entry: &Entry| entry.value() / ((self.stored - entry.stored_at) as f64 + HALF_SCORE_AGE);
        let eligible = self.entries.iter().enumerate().filter(|(_, entry)| is_eligible(entry));
        eligible.min_by(|a, b| score(a.1).total_cmp(&score(b.1))).map(|(index, _)| index)
    }
}
