//! How hard to think.

use serde::{Deserialize, Serialize};

/// How hard a model is to think, least first. A chat template gets the nearest level that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "these are the names that the APIs use")]
pub enum Effort {
    /// Turns thinking off.
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Effort {
    pub(crate) const THINKING: [Self; 6] =
        [Self::Minimal, Self::Low, Self::Medium, Self::High, Self::Xhigh, Self::Max];

    /// The closest of `levels`. A tie goes to the higher.
    pub(crate) fn nearest(self, levels: &[Self]) -> Option<Self> {
        levels.iter().rev().copied().min_by_key(|&level| (level as u8).abs_diff(self as u8))
    }
}
