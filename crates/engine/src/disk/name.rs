//! What the files are called.
//!
//! A file holds one page, or one hybrid's state. Its name has a hash of all the tokens before that page, its *parent*,
//! and a hash of those and its own. The first pages' parent is a hash of the model and its settings. So the names
//! form a tree of prompts, a shared prefix is stored once, and no index is needed that could go stale.

use std::fmt;
use std::ops::RangeInclusive;

use sha2::{Digest, Sha256};

use crate::Token;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Page,
    /// After the last of its tokens.
    State,
}

/// Ordered so that the children of one parent lie together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    parent: u128,
    pub kind: Kind,
    own: u128,
    /// The page's number in its sequence.
    pub index: usize,
}

/// Where in the tree a page would be.
#[derive(Clone, Copy)]
pub struct Place {
    parent: u128,
    pub index: usize,
}

/// Clients choose the tokens, so the hash must be one that they cannot make collide.
fn hash(bytes: &[u8]) -> u128 {
    u128::from_le_bytes(Sha256::digest(bytes).as_chunks().0[0])
}

impl Place {
    pub fn root(key: &str) -> Self {
        Self { parent: hash(key.as_bytes()), index: 0 }
    }

    pub fn name(self, kind: Kind, tokens: &[Token]) -> Name {
        let tokens = tokens.iter().flat_map(|token| token.to_le_bytes());
        let bytes: Vec<_> = self.parent.to_le_bytes().into_iter().chain(tokens).collect();
        Name { parent: self.parent, kind, own: hash(&bytes), index: self.index }
    }

    /// All that could be here.
    pub fn names(self, kind: Kind) -> RangeInclusive<Name> {
        let name = |own: u128| Name { parent: self.parent, kind, own, index: self.index };
        name(0)..=name(u128::MAX)
    }
}

impl Name {
    /// `None` for a file that is not ours.
    pub fn parse(text: &str) -> Option<Self> {
        let [index, parent, own, kind] = Vec::from_iter(text.split(['-', '.'])).try_into().ok()?;
        let (parent, own) = (u128::from_str_radix(parent, 16).ok()?, u128::from_str_radix(own, 16).ok()?);
        let name = Self {
            parent,
            kind: if kind == "page" { Kind::Page } else { Kind::State },
            own,
            index: index.parse().ok()?,
        };
        (name.to_string() == text).then_some(name)
    }

    pub fn place(self) -> Place {
        Place { parent: self.parent, index: self.index }
    }

    /// That of the page after this one.
    pub fn next_place(self) -> Place {
        Place { parent: self.own, index: self.index + 1 }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.kind == Kind::Page { "page" } else { "state" };
        write!(f, "{}-{:032x}-{:032x}.{kind}", self.index, self.parent, self.own)
    }
}
