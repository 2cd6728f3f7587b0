//! The names of cache files.
//!
//! A file holds one KV page or one recurrent state. Its name has two hashes: the *parent* covers all earlier pages and
//! the page's extra keys, and the other adds the page's own tokens. A first page's parent covers the model and its
//! settings. So the names form a prefix tree, a shared prefix is stored once, and there is no index that could go
//! stale.
//!
//! A name is `INDEX-PARENT-OWN.page` or `.state`, where `INDEX` is the page's number and each hash is the first 128 bits
//! of a SHA-256.

use std::fmt;
use std::ops::RangeInclusive;

use sha2::{Digest, Sha256};

use crate::Token;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileKind {
    Page,
    /// A hybrid model's recurrent state after the file's last token.
    State,
}

/// Ordered so that the children of one parent lie together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileName {
    parent: u128,
    pub kind: FileKind,
    own: u128,
    /// The page's number in its sequence.
    pub index: usize,
}

/// A node of the prefix tree. All pages that continue the same prefix have the same node.
#[derive(Clone, Copy)]
pub struct TreeNode {
    parent: u128,
    pub index: usize,
}

/// Clients choose the tokens, so the hash must be one that they cannot make collide.
fn hash(bytes: &[u8]) -> u128 {
    u128::from_le_bytes(Sha256::digest(bytes).as_chunks().0[0])
}

impl TreeNode {
    pub fn root(key: &str) -> Self {
        Self { parent: hash(key.as_bytes()), index: 0 }
    }

    pub fn name(self, kind: FileKind, tokens: &[Token]) -> FileName {
        let tokens = tokens.iter().flat_map(|token| token.to_le_bytes());
        let bytes: Vec<_> = self.parent.to_le_bytes().into_iter().chain(tokens).collect();
        FileName { parent: self.parent, kind, own: hash(&bytes), index: self.index }
    }

    /// The range of all possible names at this node.
    pub fn names(self, kind: FileKind) -> RangeInclusive<FileName> {
        let name = |own: u128| FileName { parent: self.parent, kind, own, index: self.index };
        name(0)..=name(u128::MAX)
    }
}

impl FileName {
    /// `None` for a file that is not ours.
    pub fn parse(text: &str) -> Option<Self> {
        let [index, parent, own, kind] = Vec::from_iter(text.split(['-', '.'])).try_into().ok()?;
        let parent = u128::from_str_radix(parent, 16).ok()?;
        let own = u128::from_str_radix(own, 16).ok()?;
        let name = Self {
            parent,
            kind: if kind == "page" { FileKind::Page } else { FileKind::State },
            own,
            index: index.parse().ok()?,
        };
        (name.to_string() == text).then_some(name)
    }

    pub fn node(self) -> TreeNode {
        TreeNode { parent: self.parent, index: self.index }
    }

    /// The node of the following page. `extra_keys` encodes that page's extra keys, and is empty if it has none.
    pub fn next_node(self, extra_keys: &str) -> TreeNode {
        let with_extra_keys = || hash(format!("{:032x}{extra_keys}", self.own).as_bytes());
        TreeNode {
            parent: if extra_keys.is_empty() { self.own } else { with_extra_keys() },
            index: self.index + 1,
        }
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.kind == FileKind::Page { "page" } else { "state" };
        write!(f, "{}-{:032x}-{:032x}.{kind}", self.index, self.parent, self.own)
    }
}
