//! A model, as the rest of the engine sees it: run these tokens, then accept this many.

mod attached;
mod batch;
mod config;
mod encoder;
mod keys;
mod kind;
mod layers;
mod loader;
mod pages;
mod reader;
mod rope;
mod rotation;
mod sequence;
mod shared_kv;
mod taps;
mod transfer;
mod transformer;
mod weights;

use shohin_backend::{AttentionShape, Candidate, Limits, PAGE_TOKENS};

pub use self::attached::{AttachedInfo, DraftQuery, DraftScores, check_lone_drafter};
pub use self::config::Config;
pub use self::encoder::projector::{Projector, ProjectorKind, VisionConfig};
pub use self::encoder::vision::ImageEncoder;
pub use self::kind::{DrafterKind, has_mtp_block, is_attached_drafter};
pub use self::loader::ModelLoader;
pub(crate) use self::rope::PictureGrid;
pub use self::sequence::Sequence;
pub use self::shared_kv::{KvMeter, SharedKv};
use crate::{Error, Heartbeat, Result, Token};

/// Tokens that continue a sequence: a chunk of a prompt, one decoded token, or a draft to verify.
pub struct Span<'a> {
    /// The sequence that they continue.
    pub sequence: &'a mut Sequence,
    /// The tokens.
    pub tokens: &'a [Token],
    /// How many of the last tokens need logits.
    pub logits: usize,
    /// Whether fewer than all may be accepted. That costs a hybrid a second pass over its state.
    pub tentative: bool,
    /// Set if some of the tokens stand for a picture.
    pub image: Option<ImageRows<'a>>,
}

/// Rows of an encoded picture, which take the place of some tokens' embeddings.
#[derive(Clone, Copy)]
pub struct ImageRows<'a> {
    /// The first of those tokens, counted from the start of the span.
    pub offset: usize,
    /// A row for each of them.
    pub values: &'a [f32],
}

/// Facts about a loaded model.
#[derive(Clone, Debug)]
pub struct ModelInfo {
    /// Its shape.
    pub config: Config,
    /// The device that it runs on.
    pub device_name: String,
    /// A description of the device and of the kernels in use.
    pub device: String,
    /// See [`Backend::arithmetic`](shohin_backend::Backend::arithmetic).
    pub arithmetic: String,
    /// The most tokens a sequence may hold.
    pub context: usize,
    /// The most tokens in one step.
    pub step_rows: usize,
    /// The most tokens that get logits in one step, and the most in a step that has a tentative span, for which memory
    /// has been set aside. A step with more allocates what it needs.
    pub logit_rows: usize,
    /// The number of weights in its file.
    pub parameters: u64,
    /// The memory its matrices take.
    pub weight_bytes: usize,
    /// The bytes of weights that one decoding step reads.
    pub streamed_bytes: usize,
    /// The drafter that reads its hidden states, if it has one.
    pub drafter: Option<AttachedInfo>,
    /// The memory its sequences take.
    pub kv_meter: KvMeter,
    /// Tracks its progress, for health checks.
    pub heartbeat: Heartbeat,
}

impl ModelInfo {
    /// The memory that its matrices take, with those of its attached drafter.
    pub fn all_weight_bytes(&self) -> usize {
        self.weight_bytes + self.drafter.as_ref().map_or(0, |drafter| drafter.weight_bytes)
    }

    /// The size of one of its KV pages, with its attached drafter's part.
    pub fn page_bytes(&self) -> usize {
        self.parts().map(|shape| shape.page_bytes()).sum()
    }

    /// The size of a page that is still being written, and so is not compressed yet.
    pub(crate) fn open_page_bytes(&self) -> usize {
        self.parts().map(|shape| shape.open().page_bytes()).sum()
    }

    /// Whether page number `index` is sealed in a sequence of `len` tokens.
    pub(crate) fn seals(&self, index: usize, len: usize) -> bool {
        self.config.attention.types.are_tiled() && (1..len / PAGE_TOKENS).contains(&index)
    }

    /// The most memory that a sequence needs besides its pages: its recurrent state and, with a tiled KV type, the
    /// uncompressed form of its first page and of the pages that one step writes.
    pub fn fixed_bytes(&self) -> usize {
        let exact = (self.step_rows.min(self.context).div_ceil(PAGE_TOKENS) + 2) * self.open_page_bytes()
            - self.page_bytes();
        self.config.state_bytes() + if self.config.attention.types.are_tiled() { exact } else { 0 }
    }

    pub(crate) fn has_mtp_head(&self) -> bool {
        self.drafter.as_ref().is_some_and(|drafter| drafter.kind == DrafterKind::Mtp)
    }

    /// The most memory that a sequence of this length takes.
    pub fn bytes_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(PAGE_TOKENS).saturating_mul(self.page_bytes()).saturating_add(self.fixed_bytes())
    }

    /// The length of the longest sequence that fits in `bytes`.
    pub fn tokens_in(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.fixed_bytes()) / self.page_bytes() * PAGE_TOKENS
    }

    /// The shape of each part of a page: the model's, then any attached drafter's.
    pub fn parts(&self) -> impl Iterator<Item = AttentionShape> {
        [self.config.attention].into_iter().chain(self.drafter.as_ref().map(|drafter| drafter.attention))
    }

    /// Checks tokens that would bring a sequence to `total` tokens.
    pub(crate) fn check_tokens(&self, tokens: &[Token], total: usize) -> Result<()> {
        let vocabulary = self.config.vocabulary;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::InvalidRequest(format!(
                "token {token} is not in the vocabulary of {vocabulary}"
            )));
        }
        if total > self.context {
            return Err(Error::ContextExceeded { tokens: total, context: self.context });
        }
        Ok(())
    }
}

/// A loaded model. A token's logits are the same bits however the tokens before it were cut into
/// steps, whatever else was in those steps, and whatever was run and not accepted.
pub trait Model: Send {
    /// Facts about the model.
    fn info(&self) -> &ModelInfo;

    /// One step: runs every span's tokens, at most [`ModelInfo::step_rows`] in all. They do not join
    /// their sequences until they are [accepted](Self::accept), which must come before the next step.
    fn run(&mut self, spans: &mut [Span<'_>]) -> Result<()> {
        self.run_pruned(spans, None)
    }

    /// As [`run`](Self::run), but with `groups`, only those groups of [`GROUP_ROWS`](shohin_backend::GROUP_ROWS) token
    /// ids get logits, and the rest negative infinity. `groups` must be sorted and start with 0.
    fn run_pruned(&mut self, spans: &mut [Span<'_>], groups: Option<&[usize]>) -> Result<()>;

    /// Allocates KV for `count` more tokens now, rather than when they are run.
    fn reserve(&mut self, sequence: &mut Sequence, count: usize) -> Result<()>;

    /// One row of the last step's logits, unless its arithmetic overflowed. Rows are numbered through
    /// the spans, in order.
    fn logits(&self, row: usize) -> Result<&[f32]>;

    /// The [top logits](shohin_backend::Backend::top_logits) of a row, if the device has selected them and they are all
    /// finite.
    fn best_logits(&self, _row: usize) -> Option<&[Candidate]> {
        None
    }

    /// The [hidden states](ModelLoader::record_states) after one of the tokens last run for `sequence`, until they are accepted.
    fn states(&self, _sequence: &Sequence, _offset: usize) -> &[f32] {
        &[]
    }

    /// An error once its device is lost.
    fn health(&self) -> Result<()> {
        Ok(())
    }

    /// Keeps the first `count` of the tokens last run for `sequence`, and forgets the rest.
    fn accept(&mut self, sequence: &mut Sequence, count: usize);

    /// The attached drafter's scores for the token after each of `queries`, with `groups` as in
    /// [`run_pruned`](Self::run_pruned). Their [rows](AttachedInfo::rows) must be within [`ModelInfo::logit_rows`].
    fn draft(
        &mut self,
        queries: &mut [DraftQuery<'_>],
        groups: Option<&[usize]>,
    ) -> Result<Vec<Option<DraftScores>>>;

    /// Times the device on this model's weights.
    fn measure_limits(&mut self) -> Limits;

    /// See [`Backend::start_profile`](shohin_backend::Backend::start_profile).
    fn start_profile(&mut self, _threads: usize) {}

    /// See [`Backend::take_profile`](shohin_backend::Backend::take_profile).
    fn take_profile(&mut self) -> Vec<shohin_backend::TimedOperation> {
        Vec::new()
    }

    /// Runs and accepts any number of tokens, in as many steps as that takes. Row 0 of the logits is
    /// then the last token's.
    fn extend(&mut self, sequence: &mut Sequence, tokens: &[Token]) -> Result<()> {
        let mut chunks = tokens.chunks(self.info().step_rows).peekable();
        while let Some(tokens) = chunks.next() {
            self.run(&mut [Span {
                sequence,
                tokens,
                logits: chunks.peek().is_none().into(),
                tentative: false,
                image: None,
            }])?;
            self.accept(sequence, tokens.len());
        }
        Ok(())
    }
}

/// Negative infinity does not count, since pruned logits have it.
fn has_overflowed(logits: &[f32]) -> bool {
    logits.iter().fold(false, |found, logit| found | logit.is_nan() | (*logit == f32::INFINITY))
}
