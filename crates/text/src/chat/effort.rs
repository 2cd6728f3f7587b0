//! How hard to think.

use serde::{Deserialize, Serialize};

/// Every level that some client sends, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "they go by these names")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Effort {
    pub(super) const THINKING: [Self; 6] =
        [Self::Minimal, Self::Low, Self::Medium, Self::High, Self::Xhigh, Self::Max];

    /// The closest of `levels`, and of two the higher.
    pub(super) fn nearest(self, levels: &[Self]) -> Option<Self> {
        levels.iter().rev().copied().min_by_key(|&level| (level as u8).abs_diff(self as u8))
    }
}
