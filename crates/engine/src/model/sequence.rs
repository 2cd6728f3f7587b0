//! What a model remembers of some tokens: KV pages, and a recurrent state if it is a hybrid. Sequences
//! share both, and copy them before writing.

use std::ops::Range;
use std::sync::Arc;

use shohin_backend::{Backend, Result, Run, Segment};

use super::ModelInfo;
use super::held::Held;
use super::pages::{Pages, Plane};

/// The state of one run of tokens in one [`Model`](super::Model).
#[derive(Default)]
pub struct Sequence {
    pub(super) pages: Pages,
    /// After all the accepted tokens.
    pub(super) state: Option<Held>,
    pub(super) accepted: usize,
    /// What was run in the last step, and has not been accepted.
    pub(super) pending: Option<Pending>,
    pub(super) carry: Carry,
    /// What an attached drafter has worked out since the last step, for each guess.
    pub(super) sketch: Vec<Sketch>,
}

#[derive(Clone, Debug)]
pub(super) struct Pending {
    pub rows: Range<usize>,
    pub tentative: bool,
}

/// An MTP head's row for a token is made from the hidden state of the token before.
#[derive(Clone, Debug, Default)]
pub(super) enum Carry {
    /// The sequence is empty, or there is no such head.
    #[default]
    Nothing,
    /// That of the last accepted token.
    Hidden(Arc<[f32]>),
    /// The sequence was cut where no hidden state was kept. It stops a token short of the cut, and the
    /// head's row for that token is still in the page.
    NextRow,
}

pub(super) struct Sketch {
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

    /// Whether it has a recurrent state, and so is of use only whole.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.state.is_some()
    }

    /// The length of [`fork(len)`](Self::fork).
    pub(crate) fn len_of_fork(&self, len: usize) -> usize {
        match self.carry {
            _ if len >= self.written() => self.accepted,
            _ if self.is_recurrent() => 0,
            Carry::Nothing => self.pages.resumable(len),
            Carry::Hidden(_) | Carry::NextRow => self.pages.resumable(len.saturating_sub(1)),
        }
    }

    /// The longest sequence that can be had of the first `len` tokens, sharing its memory with this one.
    /// It must go on with the rest of those tokens.
    pub fn fork(&self, len: usize) -> Self {
        let accepted = self.len_of_fork(len);
        let carry = match &self.carry {
            _ if accepted == 0 => return Self::default(),
            Carry::Hidden(_) if accepted < self.accepted => Carry::NextRow,
            carry => carry.clone(),
        };
        let mut fork = Self { state: self.state.clone(), accepted, carry, ..Self::default() };
        fork.pages = self.pages.share(fork.written());
        fork
    }

    /// Becomes its own [`fork`](Self::fork), and so lets go of the memory that that does not need.
    pub fn truncate(&mut self, len: usize) {
        *self = self.fork(len);
    }

    /// The tokens that its pages depend on.
    fn written(&self) -> usize {
        self.accepted + usize::from(matches!(self.carry, Carry::NextRow))
    }

    /// The tokens in pages that no other sequence holds. They are always the last ones.
    pub(crate) fn unshared_len(&self) -> usize {
        self.accepted.saturating_sub(self.pages.shared_tokens())
    }

    /// The memory that must be taken before `count` more tokens can run.
    pub(crate) fn bytes_wanted(&self, info: &ModelInfo, count: usize) -> usize {
        self.pages.bytes_wanted(info, self.accepted..self.accepted + count)
            + usize::from(self.wants_state(count)) * info.config.state_bytes()
    }

    /// Takes that memory: new pages, and copies of the last page and the state if they are shared.
    pub(super) fn reserve<B: Backend>(
        &mut self,
        backend: &mut B,
        info: &ModelInfo,
        count: usize,
    ) -> Result<()> {
        self.pages.reserve(backend, info, self.accepted..self.accepted + count)?;
        if let Some(shape) = info.config.recurrence.filter(|_| self.wants_state(count)) {
            let state = backend.new_state(shape, self.state.as_ref().map(|state| state.get(0)))?;
            self.state = Some(Held::new([state], shape.state_bytes(), &info.kv_meter));
        }
        Ok(())
    }

    /// Lends the pages and the state to the [pending](Self::pending) rows, which must have been
    /// [reserved](Self::reserve).
    pub(super) fn lend<B: Backend>(&mut self) -> (Segment<'_, B>, Option<Run<'_, B>>) {
        let Pending { rows, tentative } = self.pending.clone().expect("the step was laid out");
        let state = self.state.as_mut().filter(|_| !rows.is_empty());
        let run = state.map(|state| Run { rows: rows.clone(), state: state.get_mut(0), tentative });
        (self.pages.lend(Plane::Model, self.accepted, rows), run)
    }

    /// Lends the drafter's pages to `rows`, which start `offset` past the accepted tokens.
    pub(super) fn lend_to_drafter<B: Backend>(
        &mut self,
        offset: usize,
        rows: Range<usize>,
    ) -> Segment<'_, B> {
        self.pages.lend(Plane::Drafter, self.accepted + offset, rows)
    }

    pub(super) fn state_mut<B: Backend>(&mut self) -> Option<&mut B::State> {
        self.state.as_mut().map(|state| state.get_mut(0))
    }

    /// Counts so many more tokens as its own. What was written past them stays, unread, until it is overwritten.
    pub(crate) fn advance(&mut self, count: usize) {
        self.pages.accept(self.accepted..self.accepted + count);
        self.accepted += count;
    }

    fn wants_state(&self, count: usize) -> bool {
        count > 0 && self.state.as_ref().is_none_or(Held::is_shared)
    }
}
