//! Access to a sequence's pages and state, for saving them to disk and restoring them.

use std::sync::Arc;

use shohin_backend::PAGE_TOKENS;

use super::sequence::MtpCarry;
use super::shared_kv::SharedKv;
use super::{Model, ModelInfo, Sequence};
use crate::Result;

impl Sequence {
    pub(crate) fn page(&self, index: usize) -> &SharedKv {
        self.pages.get(index)
    }

    /// A hybrid's state, and the hidden state that an MTP head needs with it, if there is one.
    pub(crate) fn snapshot(&self) -> Option<(&SharedKv, &[f32])> {
        let hidden = if let MtpCarry::Hidden(hidden) = &self.carry { &hidden[..] } else { &[] };
        self.state.as_ref().map(|state| (state, hidden))
    }

    /// A sequence of only its full pages, with no recurrent state.
    pub(crate) fn full_pages(&self) -> Self {
        let accepted = self.accepted / PAGE_TOKENS * PAGE_TOKENS;
        Self { pages: self.pages.share(accepted), accepted, ..Self::default() }
    }

    /// A page to restore into. The sequence must have been [advanced](Self::advance) over it.
    pub(crate) fn page_mut(&mut self, index: usize) -> &mut SharedKv {
        self.pages.get_mut(index)
    }

    /// Sets the MTP head's hidden state, and returns the recurrent state to restore into. That must have been reserved.
    pub(crate) fn set_snapshot(&mut self, hidden: Arc<[f32]>) -> &mut SharedKv {
        self.carry = if hidden.is_empty() { MtpCarry::Nothing } else { MtpCarry::Hidden(hidden) };
        self.state.as_mut().expect("it was reserved")
    }

    /// Completes a restore that had no snapshot. An MTP head then lacks its hidden state, so the last token must run
    /// again.
    pub(crate) fn finish_restore(&mut self, info: &ModelInfo) {
        if info.has_mtp_head() {
            self.carry = MtpCarry::NextRow;
            self.truncate(self.accepted);
        }
    }

    /// For benchmarks: appends copies of the last page, which must be full and not the first. The result is
    /// meaningless, but costs as much to attend to as real KV, and is far quicker to make.
    pub fn repeat_last_page(&mut self, model: &mut dyn Model, times: usize) -> Result<()> {
        assert!(self.accepted > PAGE_TOKENS && self.accepted.is_multiple_of(PAGE_TOKENS));
        let mut bytes = Vec::new();
        self.page(self.accepted / PAGE_TOKENS - 1).write_to(&mut bytes).expect("a vector takes any bytes");
        for _ in 0..times {
            model.reserve(self, PAGE_TOKENS)?;
            self.advance(PAGE_TOKENS);
            self.page_mut(self.accepted / PAGE_TOKENS - 1)
                .read_from(&mut &bytes[..])
                .expect("the pages are of one size");
        }
        Ok(())
    }
}
