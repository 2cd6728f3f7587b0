//! Remembers which prefixes were evicted, so that a miss can be blamed on lack of memory. It keeps hashes, no tokens.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use crate::cache_key::CacheKey;

/// The prefixes remembered for one owner: enough for the pages of half a million tokens. The limit is not per scope,
/// since a client can make any number of those with salts.
const MAX_PREFIXES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PrefixHash {
    len: usize,
    /// Covers the scope too, so a prefix is never recognised in another.
    hash: u64,
}

#[derive(Default)]
struct History {
    shortest_first: BTreeSet<PrefixHash>,
    oldest_first: VecDeque<PrefixHash>,
}

#[derive(Default)]
pub struct Evictions {
    by_owner: BTreeMap<usize, History>,
    hasher: RandomState,
}

impl Evictions {
    /// Remembers the prefixes of `key` that have these ascending `lengths`. A private scope leaves no trace.
    pub fn record(&mut self, key: CacheKey<'_>, lengths: impl Iterator<Item = usize>) {
        if key.scope.is_private() {
            return;
        }
        let history = self.by_owner.entry(key.scope.owner()).or_default();
        for prefix in hash_prefixes(self.hasher.build_hasher(), key, lengths) {
            if history.shortest_first.insert(prefix) {
                history.oldest_first.push_back(prefix);
            }
            if history.oldest_first.len() > MAX_PREFIXES
                && let Some(oldest) = history.oldest_first.pop_front()
            {
                history.shortest_first.remove(&oldest);
            }
        }
    }

    /// The length of the longest prefix of `key` that is remembered.
    pub fn longest_prefix(&self, key: CacheKey<'_>) -> usize {
        let Some(History { shortest_first, .. }) = self.by_owner.get(&key.scope.owner()) else { return 0 };
        let lengths =
            shortest_first.iter().map(|prefix| prefix.len).take_while(|&len| len <= key.tokens.len());
        let prefixes = hash_prefixes(self.hasher.build_hasher(), key, lengths);
        prefixes.filter(|prefix| shortest_first.contains(prefix)).last().map_or(0, |prefix| prefix.len)
    }
}

/// Hashes the prefixes of `key` that have these ascending `lengths`, in one pass over its tokens.
fn hash_prefixes(
    mut hasher: impl Hasher + Clone,
    key: CacheKey<'_>,
    lengths: impl Iterator<Item = usize>,
) -> impl Iterator<Item = PrefixHash> {
    key.scope.hash(&mut hasher);
    let mut hashed = 0;
    lengths.map(move |len| {
        key.tokens[hashed..len].iter().for_each(|token| token.hash(&mut hasher));
        hashed = len;
        let mut whole = hasher.clone();
        key.extra_keys.iter().take_while(|extra| extra.index < len).for_each(|extra| extra.hash(&mut whole));
        PrefixHash { len, hash: whole.finish() }
    })
}
