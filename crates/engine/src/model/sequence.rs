//! A sequence's KV pages, and its recurrent state if the model is a hybrid. Both are shared between sequences, and
//! copied on write.

use std::ops::Range;
use std::sync::Arc;

use shohin_backend::{Backend, RecurrentSegment, Result, Segment};

use super::ModelInfo;
use super::pages::{PagePart, Pages};
use super::rope::PictureGrid;
use super::shared_kv::SharedKv;

/// The state of one run of tokens in one [`Model`](super::Model).
#[derive(Default)]
pub struct Sequence {
    pub(super) pages: Pages,
    /// The recurrent state after the accepted tokens.
    pub(super) state: Option<SharedKv>,
    pub(super) accepted: usize,
    /// What was run in the last step, and has not been accepted.
    pub(super) pending: Option<Pending>,
    pub(super) carry: MtpCarry,
    /// An attached drafter's output for each draft position since the last step.
    pub(super) draft_positions: Vec<DraftPosition>,
    /// The pictures among its tokens, past and to come, if they change the model's rotary positions. A fork has none,
    /// since it may be continued with others.
    pub(crate) pictures: Option<Arc<[PictureGrid]>>,
}

#[derive(Clone, Debug)]
pub(super) struct Pending {
    pub rows: Range<usize>,
    pub tentative: bool,
}

/// What an MTP head needs to continue. Its row for a token is computed from the previous token's hidden state.
#[derive(Clone, Debug, Default)]
pub(super) enum MtpCarry {
    /// The sequence is empty, or there is no such head.
    #[default]
    Nothing,
    /// The hidden state of the last accepted token.
    Hidden(Arc<[f32]>),
    /// The sequence was truncated where no hidden state was kept. It ends one token early, and the head's row for that
    /// token is still in the page.
    NextRow,
}

pub(super) struct DraftPosition {
    pub hidden: Vec<f32>,
    pub logits: Vec<f32>,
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

    /// Whether it has a recurrent state, and so cannot be truncated.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.state.is_some()
    }

    /// The length of [`fork(len)`](Self::fork).
    pub(crate) fn len_of_fork(&self, len: usize) -> usize {
        match self.carry {
            _ if len >= self.written() => self.accepted,
            _ if self.is_recurrent() => 0,
            MtpCarry::Nothing => self.pages.resumable(len),
            MtpCarry::Hidden(_) | MtpCarry::NextRow => self.pages.resumable(len.saturating_sub(1)),
        }
    }

    /// The longest prefix of at most `len` tokens that can be continued, sharing its memory with this sequence. If it
    /// is shorter than `len`, it must be continued with the same tokens up to `len`.
    pub fn fork(&self, len: usize) -> Self {
        let accepted = self.len_of_fork(len);
        let carry = match &self.carry {
            _ if accepted == 0 => return Self::default(),
            MtpCarry::Hidden(_) if accepted < self.accepted => MtpCarry::NextRow,
            carry => carry.clone(),
        };
        let mut fork = Self { state: self.state.clone(), accepted, carry, ..Self::default() };
        fork.pages = self.pages.share(fork.written());
        fork
    }

    /// Replaces it with its own [`fork`](Self::fork), which releases the remaining pages.
    pub fn truncate(&mut self, len: usize) {
        *self = self.fork(len);
    }

    /// The number of tokens that its pages depend on.
    fn written(&self) -> usize {
        self.accepted + usize::from(matches!(self.carry, MtpCarry::NextRow))
    }

    /// The tokens in pages that no other sequence holds. They are always the last ones.
    pub(crate) fn unshared_len(&self) -> usize {
        self.accepted.saturating_sub(self.pages.shared_tokens())
    }

    /// The host memory that its page table takes.
    pub(crate) fn page_table_bytes(&self) -> usize {
        self.pages.page_table_bytes()
    }

    /// The bytes to allocate before `count` more tokens can run.
    pub(crate) fn bytes_to_allocate(&self, info: &ModelInfo, count: usize) -> usize {
        self.pages.bytes_to_allocate(info, self.accepted..self.accepted + count)
            + usize::from(self.wants_state(count)) * info.config.state_bytes()
    }

    /// Allocates for `count` more tokens: new pages, and copies of the last page and the state if they are shared.
    pub(super) fn reserve<B: Backend>(
        &mut self,
        backend: &mut B,
        info: &ModelInfo,
        count: usize,
    ) -> Result<()> {
        self.pages.reserve(backend, info, self.accepted..self.accepted + count)?;
        if let Some(shape) = info.config.recurrence.filter(|_| self.wants_state(count)) {
            let state = backend.new_state(shape, self.state.as_ref().map(|state| state.get(0)))?;
            self.state = Some(SharedKv::new([state], shape.state_bytes(), &info.kv_meter));
        }
        Ok(())
    }

    /// The attention and recurrent segments of the [pending](Self::pending) rows, which must have been
    /// [reserved](Self::reserve).
    pub(super) fn segment<B: Backend>(&mut self) -> (Segment<'_, B>, Option<RecurrentSegment<'_, B>>) {
        let Pending { rows, tentative } = self.pending.clone().expect("the step was laid out");
        let state = self.state.as_mut().filter(|_| !rows.is_empty());
        let run =
            state.map(|state| RecurrentSegment { rows: rows.clone(), state: state.get_mut(0), tentative });
        (self.pages.segment(PagePart::Model, self.accepted, rows), run)
    }

    /// The attached drafter's segment for `rows`, which start `offset` past the accepted tokens.
    pub(super) fn drafter_segment<B: Backend>(
        &mut self,
        offset: usize,
        rows: Range<usize>,
    ) -> Segment<'_, B> {
        self.pages.segment(PagePart::Drafter, self.accepted + offset, rows)
    }

    pub(super) fn state_mut<B: Backend>(&mut self) -> Option<&mut B::State> {
        self.state.as_mut().map(|state| state.get_mut(0))
    }

    /// Accepts `count` more tokens. KV that was written past them stays, unread, until it is overwritten.
    pub(crate) fn advance(&mut self, count: usize) {
        self.pages.accept(self.accepted..self.accepted + count);
        self.accepted += count;
    }

    fn wants_state(&self, count: usize) -> bool {
        count > 0 && self.state.as_ref().is_none_or(SharedKv::is_shared)
    }
}
