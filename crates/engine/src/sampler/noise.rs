//! Sampling noise as a hash, with no random state.

use std::hash::{BuildHasher, RandomState};

use crate::Token;

/// The randomness for one token at one position of one of a request's choices.
#[derive(Clone, Copy)]
pub struct Noise(u64);

impl Noise {
    #[inline]
    pub fn new(seed: u64, choice: usize, position: usize, token: Token) -> Self {
        Self(
            [choice as u64, position as u64, token.into()]
                .into_iter()
                .fold(mix(seed), |hash, part| mix(hash ^ part)),
        )
    }

    /// The randomness for a decision that is about no one token. It uses an id that no vocabulary reaches.
    pub fn coin(seed: u64, choice: usize, position: usize) -> Self {
        Self::new(seed, choice, position, Token::MAX)
    }

    /// The middle of one of 2^52 equal steps from 0 to 1, so never 0 or 1.
    pub fn uniform(self) -> f64 {
        ((self.0 >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }

    /// The noise as a standard Gumbel variable.
    pub fn gumbel(self) -> f64 {
        -libm::log(-libm::log(self.uniform()))
    }

    /// An upper bound on [`gumbel`](Self::gumbel) that needs no logarithm: `-ln(u)` is at least `1 - u`, which each
    /// leading one halves, and 0.7 is over `ln 2`.
    pub fn upper_bound(self) -> f64 {
        0.7 * f64::from(self.0.leading_ones() + 1)
    }
}

/// A step of SplitMix64.
fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// 31 bits, so that any client can read it back from JSON and send it again.
pub fn fresh_seed() -> u64 {
    RandomState::new().hash_one(()) >> 33
}
