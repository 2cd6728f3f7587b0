//! Images, as the engine takes them.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

/// Pixels at the size that the projector takes: a whole image, or one tile of it.
pub struct Picture {
    /// The rows and the columns of its tokens.
    pub(crate) grid: [usize; 2],
    /// Three bytes for each pixel, line by line.
    pub(crate) rgb: Vec<u8>,
    pub(crate) hash: u128,
}

impl Picture {
    /// `projector` is the fingerprint of the projector's file. It becomes a part of the cache key, with the pixels.
    pub fn new(rgb: Vec<u8>, grid: [usize; 2], projector: u128) -> Self {
        let hash = hash(&[format!("{projector:032x} {grid:?}").as_bytes(), &rgb]);
        Self { grid, rgb, hash }
    }

    /// The number of tokens that stand for it.
    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// Its pixels.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// What its KV is cached under, once an encoder with this arithmetic has read it.
    pub(crate) fn cache_key(&self, arithmetic: &str) -> u128 {
        hash(&[&self.hash.to_le_bytes(), arithmetic.as_bytes()])
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Picture({:?}, {:032x})", self.grid, self.hash)
    }
}

/// Clients choose the pixels, so the hash must be one that they cannot make collide.
fn hash(parts: &[&[u8]]) -> u128 {
    let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    u128::from_le_bytes(digest.as_chunks().0[0])
}

/// A picture, and where it is in a prompt.
#[derive(Clone, Debug)]
pub struct PlacedPicture {
    /// The index of the first of its tokens. Their ids are placeholders, which the model does not look up.
    pub index: usize,
    /// The picture.
    pub picture: Arc<Picture>,
}

impl PlacedPicture {
    pub(crate) fn range(&self) -> Range<usize> {
        self.index..self.index + self.picture.tokens()
    }
}
