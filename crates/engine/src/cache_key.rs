//! What cached KV is looked up by, in memory and on disk.

use crate::{Scope, Token};

/// Something besides token ids that a cache hit must match, such as a cache salt or the hash of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExtraKey {
    /// The first token that it affects. The KV before that token is shared whatever the hash.
    pub index: usize,
    /// A hash of the content, which clients must not be able to make collide.
    pub hash: u128,
}

/// Everything that decides whether a run of tokens can reuse another's KV.
#[derive(Clone, Copy)]
pub struct CacheKey<'a> {
    pub scope: Scope,
    pub tokens: &'a [Token],
    /// Sorted by index. Any that lie past the end of `tokens` have no effect.
    pub extra_keys: &'a [ExtraKey],
}

impl CacheKey<'_> {
    pub fn prefix(self, len: usize) -> Self {
        Self { tokens: &self.tokens[..len], ..self }
    }

    /// The number of leading tokens whose KV the two keys can share.
    pub fn common_len(self, other: CacheKey<'_>) -> usize {
        let limit = self.shareable_len(other).min(self.tokens.len());
        common_len(&self.tokens[..limit], other.tokens)
    }

    pub fn starts_with(self, other: CacheKey<'_>) -> bool {
        self.shareable_len(other) >= other.tokens.len() && self.tokens.starts_with(other.tokens)
    }

    pub fn matches(self, other: CacheKey<'_>) -> bool {
        self.tokens.len() == other.tokens.len() && self.starts_with(other)
    }

    pub fn into_owned(self) -> OwnedKey {
        OwnedKey { scope: self.scope, tokens: self.tokens.to_vec(), extra_keys: self.extra_keys.to_vec() }
    }

    /// The most tokens that could be shared if all their ids were equal.
    fn shareable_len(self, other: CacheKey<'_>) -> usize {
        if self.scope != other.scope {
            return 0;
        }
        let equal = common_len(self.extra_keys, other.extra_keys);
        let differing = self.extra_keys.get(equal).into_iter().chain(other.extra_keys.get(equal));
        differing.map(|extra| extra.index).min().unwrap_or(usize::MAX)
    }
}

/// A [`CacheKey`] that outlives its request.
#[derive(Clone)]
pub struct OwnedKey {
    pub scope: Scope,
    pub tokens: Vec<Token>,
    extra_keys: Vec<ExtraKey>,
}

impl OwnedKey {
    pub fn as_key(&self) -> CacheKey<'_> {
        CacheKey { scope: self.scope, tokens: &self.tokens, extra_keys: &self.extra_keys }
    }

    pub fn heap_bytes(&self) -> usize {
        self.tokens.capacity() * size_of::<Token>() + size_of_val(&self.extra_keys[..])
    }
}

pub fn common_len<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
