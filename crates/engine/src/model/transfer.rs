//! Taking a sequence apart to be saved, and putting one together from what was saved.

use std::sync::Arc;

use shohin_backend::PAGE_TOKENS;

use super::held::Held;
use super::sequence::Carry;
use super::{Model, ModelInfo, Sequence};
use crate::Result;

impl Sequence {
    pub(crate) fn page(&self, index: usize) -> &Held {
        self.pages.get(index)
    }

    /// A hybrid's state, and the hidden state that an MTP head needs with it, if there is one.
    pub(crate) fn snapshot(&self) -> Option<(&Held, &[f32])> {
        let hidden = if let Carry::Hidden(hidden) = &self.carry { &hidden[..] } else { &[] };
        self.state.as_ref().map(|state| (state, hidden))
    }

    /// Its full pages and nothing else, to build on.
    pub(crate) fn foundation(&self) -> Self {
        let accepted = self.accepted / PAGE_TOKENS * PAGE_TOKENS;
        Self { pages: self.pages.share(accepted), accepted, ..Self::default() }
    }

    /// Adds a page of `count` tokens, which must have been reserved, for the caller to fill.
    pub(crate) fn add_page(&mut self, count: usize) -> &mut Held {
        self.advance(count);
        self.pages.last_mut()
    }

    /// Its state, which must have been reserved, for the caller to fill.
    pub(crate) fn set_snapshot(&mut self, hidden: Arc<[f32]>) -> &mut Held {
        self.carry = if hidden.is_empty() { Carry::Nothing } else { Carry::Hidden(hidden) };
        self.state.as_mut().expect("it was reserved")
    }

    /// Makes a sequence that has been built of pages alone fit to go on.
    pub(crate) fn finish_building(&mut self, info: &ModelInfo) {
        if info.has_mtp_head() {
            self.carry = Carry::NextRow;
            self.truncate(self.accepted);
        }
    }

    /// Grows it by copies of its last page, which must be full and not its first. The result means nothing, but
    /// takes as long to attend to as any other, and is made far sooner: it is for benchmarks.
    pub fn repeat_last_page(&mut self, model: &mut dyn Model, times: usize) -> Result<()> {
        assert!(self.accepted > PAGE_TOKENS && self.accepted.is_multiple_of(PAGE_TOKENS));
        let mut bytes = Vec::new();
        self.page(self.accepted / PAGE_TOKENS - 1).write_to(&mut bytes).expect("a vector takes any bytes");
        for _ in 0..times {
            model.reserve(self, PAGE_TOKENS)?;
            self.add_page(PAGE_TOKENS).read_from(&mut &bytes[..]).expect("the pages are of one size");
        }
        Ok(())
    }
}
