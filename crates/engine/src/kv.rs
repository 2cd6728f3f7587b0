//! A request's KV in the target model and in its draft model.

use crate::Sequence;

/// The KV of one run of tokens. The draft model's part may be shorter than the target's, or empty.
#[derive(Default)]
pub struct Kv {
    pub target: Sequence,
    pub drafter: Sequence,
}

impl Kv {
    /// A copy that shares all its pages with this one.
    pub fn share(&self) -> Self {
        Self { target: self.target.fork(usize::MAX), drafter: self.drafter.fork(usize::MAX) }
    }

    /// The host memory that the page tables take.
    pub fn page_table_bytes(&self) -> usize {
        self.target.page_table_bytes() + self.drafter.page_table_bytes()
    }

    pub fn truncate(&mut self, len: usize) {
        self.target.truncate(len);
        self.drafter.truncate(len);
    }
}
