//! Which KV pages belong to which sequence.

use shohin_backend::{AttentionShape, Backend, PAGE_TOKENS, Result};

/// The state of one run of tokens in one [`Model`](super::Model). Its pages go back to the model when
/// it is [truncated](super::Model::truncate) to nothing.
#[derive(Debug, Default)]
pub struct Sequence {
    pub(super) pages: Vec<usize>,
    pub(super) accepted: usize,
    /// Tokens past the accepted ones that were run in the last step.
    pub(super) pending: usize,
}

impl Sequence {
    /// The number of accepted tokens.
    pub fn len(&self) -> usize {
        self.accepted
    }

    /// Whether no token has been accepted.
    pub fn is_empty(&self) -> bool {
        self.accepted == 0
    }
}

/// Pages are made when first needed, and then reused.
pub struct PageStore<B: Backend> {
    pub pages: Vec<B::Page>,
    free: Vec<usize>,
    shape: AttentionShape,
}

impl<B: Backend> PageStore<B> {
    pub fn new(shape: AttentionShape) -> Self {
        Self { pages: Vec::new(), free: Vec::new(), shape }
    }

    /// Gives `sequence` pages for `tokens` tokens.
    pub fn reserve(&mut self, backend: &mut B, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        while sequence.pages.len() * PAGE_TOKENS < tokens {
            if self.free.is_empty() {
                self.pages.push(backend.new_page(self.shape)?);
                self.free.push(self.pages.len() - 1);
            }
            sequence.pages.extend(self.free.pop());
        }
        Ok(())
    }

    /// Takes back the pages that hold no accepted token.
    pub fn release_unused(&mut self, sequence: &mut Sequence) {
        self.free.extend(sequence.pages.drain(sequence.accepted.div_ceil(PAGE_TOKENS)..).rev());
    }
}
