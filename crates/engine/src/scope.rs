//! Isolates users' caches from each other.
//!
//! A cache hit shows in an answer's figures and in its speed. So a client that shared a cache with another could find
//! out the other's prompt, a token at a time.

use sha2::{Digest, Sha256};

/// Requests share the prefix cache and the n-gram lookup's history only if their scopes are equal. A single-user engine
/// needs only the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    owner: usize,
    /// A hash of the API key and the cache salt, which becomes part of the cache key. The default scope has none.
    salt_hash: Option<u128>,
    /// A request's number, if the scope belongs to that request alone and is dropped with it.
    private: Option<u64>,
}

impl Scope {
    /// `owner` numbers the user; running slots and cache memory are shared fairly between owners. A later process finds
    /// the scope's files on disk by the same `key` and `salt`.
    pub fn new(owner: usize, key: Option<&str>, salt: Option<&str>) -> Self {
        // Each is hashed alone, so that no key and salt can pass for another pair.
        let [key_digest, salt_digest] = [key, salt].map(|text| Sha256::digest(text.unwrap_or_default()));
        let hash = Sha256::new().chain_update(key_digest).chain_update(salt_digest).finalize();
        let salt_hash = key.or(salt).map(|_| u128::from_le_bytes(hash.as_chunks().0[0]));
        Self { owner, salt_hash, private: None }
    }

    /// The user that it belongs to.
    pub fn owner(self) -> usize {
        self.owner
    }

    pub(crate) fn salt_hash(self) -> Option<u128> {
        self.salt_hash
    }

    /// A scope for the one request that has this `number`.
    pub(crate) fn private(self, number: u64) -> Self {
        Self { private: Some(number), ..self }
    }

    pub(crate) fn is_private(self) -> bool {
        self.private.is_some()
    }

    /// The scope that a private one was made from.
    pub(crate) fn shared(self) -> Self {
        Self { private: None, ..self }
    }
}
