//! A token with its logit.

use std::cmp::Ordering;

/// A token with its logit. Candidates sort best first: by falling logit, then by rising id.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// The token's id, which is its index in a row of logits.
    pub token: u32,
    /// Never -0, which `total_cmp` would rank below 0.
    pub logit: f32,
}

impl Candidate {
    /// Makes a candidate. Adding zero turns a logit of -0 into 0.
    #[inline]
    pub fn new(token: u32, logit: f32) -> Self {
        Self { token, logit: logit + 0.0 }
    }

    /// A candidate for every logit of a row.
    #[inline]
    pub fn all(logits: &[f32]) -> impl Iterator<Item = Self> {
        logits.iter().zip(0..).map(|(&logit, token)| Self::new(token, logit))
    }
}

impl Ord for Candidate {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }
}

impl PartialOrd for Candidate {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Candidate {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Candidate {}
