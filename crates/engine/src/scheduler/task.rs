//! The scheduler's state for one request.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::generator::{Generator, TokenLimit};
use super::handle::Submission;
use super::reporter::Reporter;
use crate::cache_key::{CacheKey, ExtraKey};
use crate::guide_runner::GuideRunner;
use crate::kv::Kv;
use crate::memory::{Prefix, RestoreJob, SnapshotReason};
use crate::model::PictureGrid;
use crate::speculation::{Draft, DraftState};
use crate::{
    Clock, Config, Event, Finish, ImageRows, LogProbabilities, Model, Output, Picture, PlacedPicture, Result,
    Scope, Span, Token, Vocabulary,
};

/// The progress of a request's lookup in the disk cache.
pub enum Restore {
    /// Not started yet.
    Due,
    InProgress(Box<RestoreJob>),
    Done,
}

pub struct Task {
    /// The prompt and the answer so far, and during a step the draft.
    pub tokens: Vec<Token>,
    /// KV for a prefix of `tokens`. Between steps, the last token is still to run.
    pub kv: Kv,
    pub reporter: Reporter,
    pub draft_state: DraftState,
    pub scope: Scope,
    pub pictures: Vec<PlacedPicture>,
    /// See [`Sequence::pictures`](crate::Sequence).
    picture_grids: Option<Arc<[PictureGrid]>>,
    /// The encoded rows of the picture that it is reading, and that picture's tokens.
    picture_rows: Option<(Range<usize>, Arc<[f32]>)>,
    /// The scope's salt and the pictures' hashes, sorted by index.
    extra_keys: Vec<ExtraKey>,
    pub may_reuse: bool,
    pub restore: Restore,
    /// Whether it skips the current step, to wait for its guide, the disk or memory.
    pub is_blocked: bool,
    /// The number of its tokens in the current step.
    pub rows: usize,
    /// Set if a snapshot is to be taken after the current step.
    pub snapshot_due: Option<SnapshotReason>,
    /// The length of the last snapshot that it took, or started from.
    pub last_snapshot: usize,
    /// The most tokens that had KV when it was preempted.
    pub kv_len_before_preemption: usize,
    /// Set when the request has finished or failed.
    pub outcome: Option<Result<Finish>>,
    prompt_len: usize,
    /// If the prompt is being scored, the next of its tokens to report.
    next_scored: Option<usize>,
    /// How many of the likeliest tokens to report with each of the prompt's.
    top_prompt_tokens: usize,
    /// If hidden states are reported, the next token to report them for.
    next_recorded: Option<usize>,
    /// `None` if no tokens are wanted.
    generator: Option<Generator>,
    cancelled: Arc<AtomicBool>,
}

impl Task {
    /// No other task has the same `number`.
    pub fn new(
        submission: Submission,
        number: u64,
        vocabulary: &Vocabulary,
        limit: TokenLimit,
        clock: Clock,
    ) -> Self {
        let Submission { request, cancelled, listener, slot } = submission;
        let Output { generation, prompt_scores, states } = request.output;
        let drafts = generation.as_ref().map(|generation| generation.drafts).unwrap_or_default();
        let generator = generation.map(|generation| Generator::new(generation, limit, vocabulary, &clock));
        let seed = generator.as_ref().map_or(0, |generator| generator.sampler.seed());
        let salt = request.scope.salt_hash().map(|hash| ExtraKey { index: 0, hash });
        Self {
            reporter: Reporter::new(seed, listener, slot, clock),
            kv: Kv::default(),
            draft_state: DraftState::new(drafts),
            // A request that opts out of the cache gets a private scope, which keeps its KV while it is preempted.
            scope: if request.uses_cache { request.scope } else { request.scope.private(number) },
            pictures: request.input.pictures,
            picture_grids: None,
            picture_rows: None,
            extra_keys: salt.into_iter().collect(),
            restore: Restore::Done,
            is_blocked: false,
            may_reuse: prompt_scores.is_none() && !states,
            rows: 0,
            snapshot_due: None,
            last_snapshot: 0,
            kv_len_before_preemption: 0,
            outcome: None,
            prompt_len: request.input.tokens.len(),
            next_scored: prompt_scores.map(|_| 1),
            top_prompt_tokens: prompt_scores.unwrap_or(0),
            next_recorded: states.then_some(0),
            tokens: request.input.tokens,
            generator,
            cancelled,
        }
    }

    /// Adds its pictures to its cache key and its positions, for an encoder with this `arithmetic`.
    pub fn describe_pictures(&mut self, arithmetic: &str, model: &Config) {
        let key = |placed: &PlacedPicture| ExtraKey {
            index: placed.index,
            hash: placed.picture.cache_key(arithmetic),
        };
        let grid = |placed: &PlacedPicture| PictureGrid { index: placed.index, grid: placed.picture.grid };
        self.extra_keys.extend(self.pictures.iter().map(key));
        self.picture_grids = model.has_multimodal_rope().then(|| self.pictures.iter().map(grid).collect());
    }

    /// The first picture that is still to be read and has not been encoded.
    fn next_picture(&self) -> Option<&PlacedPicture> {
        let is_encoded = |placed: &PlacedPicture| {
            self.picture_rows.as_ref().is_some_and(|(range, _)| *range == placed.range())
        };
        self.pictures.iter().find(|placed| placed.range().end > self.kv.target.len() && !is_encoded(placed))
    }

    /// The picture that must be encoded before any more of the prompt can run.
    pub fn awaited_picture(&self) -> Option<&Arc<Picture>> {
        self.next_picture().filter(|_| self.runnable() == 0).map(|placed| &placed.picture)
    }

    /// Takes the rows of the [awaited picture](Self::awaited_picture).
    pub fn set_picture_rows(&mut self, rows: Arc<[f32]>) {
        self.picture_rows = self.next_picture().map(|placed| (placed.range(), rows));
    }

    /// The number of [unprocessed](Self::unprocessed) tokens before the first picture that has not been encoded.
    pub fn runnable(&self) -> usize {
        self.next_picture()
            .map_or(self.tokens.len(), |placed| placed.index)
            .saturating_sub(self.kv.target.len())
    }

    /// Whether only the hidden states of its prompt are wanted.
    pub fn is_embedding(&self) -> bool {
        self.generator.is_none() && self.next_recorded.is_some() && self.next_scored.is_none()
    }

    /// See [`GuideRunner::start`].
    pub fn start_guide(&mut self, timeout: Option<Duration>) {
        if let Some(Err(error)) = self.generator.as_mut().map(|generator| generator.start_guide(timeout)) {
            self.outcome = Some(Err(error));
        }
    }

    /// Whether it can be scheduled in the current step.
    pub fn is_ready(&self) -> bool {
        !self.is_blocked && self.outcome.is_none()
    }

    pub fn is_guide_ready(&mut self) -> bool {
        self.guide_runner().is_none_or(GuideRunner::is_ready)
    }

    pub fn guide_runner(&mut self) -> Option<&mut GuideRunner> {
        self.generator.as_mut()?.guide_runner.as_mut()
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }

    /// The number of tokens that have no KV yet.
    pub fn unprocessed(&self) -> usize {
        self.tokens.len() - self.kv.target.len()
    }

    /// Whether it is generating. A preempted request is not, until it has recomputed its KV.
    pub fn is_decoding(&self) -> bool {
        self.unprocessed() == 1 && self.reporter.summary.generated_tokens > 0
    }

    pub fn key(&self) -> CacheKey<'_> {
        CacheKey { scope: self.scope, tokens: &self.tokens, extra_keys: &self.extra_keys }
    }

    /// The part of the key that a cache can supply. The last token must run, to give logits.
    pub fn reusable_key(&self) -> CacheKey<'_> {
        self.key().prefix(self.tokens.len() - 1)
    }

    pub fn prefix(&self) -> Prefix<'_> {
        Prefix { key: self.key(), kv: &self.kv }
    }

    /// The longest reusable KV among `sources`, chosen separately for the target and the draft model.
    pub fn longest_reusable_kv<'a>(&self, sources: impl Iterator<Item = Prefix<'a>>) -> Kv {
        let mut best = Kv::default();
        for Prefix { key, kv } in sources {
            let common = key.common_len(self.reusable_key());
            for (best, found) in [(&mut best.target, &kv.target), (&mut best.drafter, &kv.drafter)] {
                if found.len_of_fork(common) > best.len() {
                    *best = found.fork(common);
                }
            }
        }
        best
    }

    /// Replaces its KV with `kv`, which must be at least as long.
    pub fn skip_to(&mut self, kv: Kv) {
        let before = std::mem::replace(&mut self.kv, kv).target.len();
        if self.kv.target.len() != before {
            self.last_snapshot = self.kv.target.len();
        }
        self.reporter.summary.reused_tokens += self.newly_covered(before);
    }

    /// The prompt tokens past `before` that have KV for the first time. A preempted request recomputes some, which must
    /// not count twice.
    fn newly_covered(&self, before: usize) -> usize {
        let counted = self.reporter.summary.prompt_tokens().max(before);
        self.kv.target.len().min(self.prompt_len).saturating_sub(counted)
    }

    /// What the speculator needs to add a draft. The task must be [decoding](Self::is_decoding).
    pub fn as_draft(&mut self) -> Draft<'_> {
        let Self { tokens, kv, draft_state, generator, scope, .. } = self;
        let Generator { sampler, guide_runner, remaining, .. } = generator.as_mut().expect("it is decoding");
        Draft {
            tokens,
            kv,
            sampler,
            guide_runner: guide_runner.as_mut(),
            scope: scope.shared(),
            state: draft_state,
            remaining: *remaining,
        }
    }

    /// The rows of the current step to sample from: the last token's and the draft's.
    fn sampled_rows(&self) -> usize {
        if self.rows == self.unprocessed() { 1 + self.draft_state.len() } else { 0 }
    }

    /// Whether some of its prompt is still to be scored, which takes logits for every row.
    pub fn is_scoring(&self) -> bool {
        self.next_scored.is_some_and(|next| next < self.prompt_len)
    }

    /// The rows of the current step that need logits.
    pub fn logit_rows(&self) -> usize {
        if self.is_embedding() {
            0
        } else if self.is_scoring() {
            self.rows
        } else {
            self.sampled_rows()
        }
    }

    pub fn span(&mut self) -> Span<'_> {
        let logits = self.logit_rows();
        let start = self.kv.target.len();
        let tokens = &self.tokens[start..][..self.rows];
        let image = self.picture_rows.as_ref().and_then(|(range, rows)| {
            let width = rows.len() / range.len();
            let [first, end] =
                [start, start + tokens.len()].map(|index| index.clamp(range.start, range.end) - range.start);
            (first < end).then(|| ImageRows {
                offset: range.start + first - start,
                values: &rows[first * width..end * width],
            })
        });
        self.kv.target.pictures.clone_from(&self.picture_grids);
        Span { sequence: &mut self.kv.target, tokens, logits, tentative: self.draft_state.len() > 0, image }
    }

    /// Samples from the step that has just run, whose logits for this task start at `first_row`, and accepts the
    /// verified tokens. Sampling ignores the draft, which only decides how many rows of logits are valid.
    pub fn process_step(&mut self, model: &mut dyn Model, first_row: usize, vocabulary: &Vocabulary) {
        let before = self.kv.target.len();
        let sampled_rows = self.sampled_rows();
        let scored_rows = self.logit_rows().saturating_sub(sampled_rows);
        self.outcome = self.score_prompt(model, first_row..first_row + scored_rows).err().map(Err);
        let summary = &mut self.reporter.summary;
        // Report the end of the prompt before the first token, or a progress bar would stop a chunk short.
        if sampled_rows > 0 && summary.generated_tokens == 0 && self.outcome.is_none() {
            summary.read_tokens = self.prompt_len - summary.reused_tokens;
            self.reporter.report_progress();
        }
        let draft = self.tokens.split_off(self.tokens.len() - self.draft_state.len());
        let mut accepted = 0;
        while accepted < sampled_rows && self.outcome.is_none() {
            let draft_token = draft.get(accepted).copied();
            self.outcome =
                self.emit(model, first_row + scored_rows + accepted, draft_token, vocabulary).transpose();
            if self.outcome.is_some() || draft_token != self.tokens.last().copied() || !self.is_guide_ready()
            {
                break;
            }
            accepted += 1;
        }
        let kept = self.rows - draft.len() + accepted;
        while let Some(next) = self.next_recorded.as_mut().filter(|next| **next < before + kept) {
            self.reporter.report(Event::States(model.states(&self.kv.target, *next - before).to_vec()));
            *next += 1;
        }
        model.accept(&mut self.kv.target, kept);
        self.kv.drafter.truncate(before + kept);
        self.picture_rows.take_if(|(range, _)| range.end <= before + kept);

        self.reporter.summary.read_tokens += self.newly_covered(before);
        self.reporter.recomputed_tokens += self.kv_len_before_preemption.saturating_sub(before).min(kept);
        self.reporter.summary.drafted_tokens += draft.len();
        self.reporter.summary.accepted_tokens += accepted;
        if self.outcome.is_none() {
            self.reporter.report_progress();
        }
    }

    /// Reports each prompt token's score once, even if a preemption makes the request compute it twice.
    fn score_prompt(&mut self, model: &dyn Model, rows: Range<usize>) -> Result<()> {
        for (row, position) in rows.zip(self.kv.target.len() + 1..self.prompt_len) {
            if self.next_scored == Some(position) {
                let scores =
                    LogProbabilities::new(model.logits(row)?, self.tokens[position], self.top_prompt_tokens);
                self.reporter.report(Event::PromptScores(scores));
                self.next_scored = Some(position + 1);
            }
        }
        Ok(())
    }

    /// Tells the listener how it ended.
    pub fn close(self) {
        self.reporter.close(self.outcome.unwrap_or(Ok(Finish::Cancelled)));
    }

    fn emit(
        &mut self,
        model: &dyn Model,
        row: usize,
        draft_token: Option<Token>,
        vocabulary: &Vocabulary,
    ) -> Result<Option<Finish>> {
        let Some(generator) = &mut self.generator else { return Ok(Some(Finish::Length)) };
        // The prompt alone may have filled the context.
        if generator.remaining == 0 {
            return Ok(Some(generator.at_limit.clone()));
        }
        let (token, finish) = generator.next_token(model, row, &self.tokens, draft_token, vocabulary)?;
        self.tokens.push(token.id);
        self.reporter.report_token(token);
        Ok(finish)
    }
}
