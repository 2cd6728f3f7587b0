//! One request on its way through the steps.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use shohin_text::Guide;

use super::answer::{Answer, Circumstances, Window};
use super::intake::Job;
use crate::memory::{Kv, Prefix, Reason, common_len};
use crate::speculation::{Draft, Drafting};
use crate::{Clock, Finish, Language, Model, Result, Sampler, Span, Token};

pub struct Task {
    /// The prompt and the answer so far, and during a step the draft.
    pub tokens: Vec<Token>,
    /// Of some first `tokens`, and between steps never of the last: running that gives the next.
    pub kv: Kv,
    pub answer: Answer,
    pub drafting: Drafting,
    pub may_reuse: bool,
    /// The tokens to run in the step under way.
    pub rows: usize,
    /// Set if a snapshot is to be taken after them.
    pub mark: Option<Reason>,
    /// The length of the last snapshot that it took, or started from.
    pub last_snapshot: usize,
    /// Set when it is over.
    pub outcome: Option<Result<Finish>>,
    prompt_len: usize,
    /// If the prompt is being scored, the next of its tokens to report.
    next_scored: Option<usize>,
    /// Likewise, if its states are reported.
    next_recorded: Option<usize>,
    guide: Option<Guide>,
    sampler: Sampler,
    cancelled: Arc<AtomicBool>,
}

impl Task {
    pub fn new(job: Job, language: &Language, window: Window, clock: Clock) -> Self {
        let Job { request, cancelled, listener, place } = job;
        let mut sampling = request.sampling.clone();
        if request.ignore_end {
            sampling.logit_bias.extend(language.end_tokens().iter().map(|&end| (end, f32::NEG_INFINITY)));
        }
        let sampler = Sampler::new(sampling).for_choice(request.choice);
        Self {
            answer: Answer::new(&request, sampler.seed(), window, listener, place, clock),
            kv: Kv::default(),
            drafting: Drafting::new(request.drafts),
            may_reuse: request.reuse_prefix && !request.scores_prompt && !request.reports_states,
            rows: 0,
            mark: None,
            last_snapshot: 0,
            outcome: None,
            prompt_len: request.prompt.len(),
            next_scored: request.scores_prompt.then_some(1),
            next_recorded: request.reports_states.then_some(0),
            guide: request.guide,
            tokens: request.prompt,
            sampler,
            cancelled,
        }
    }

    pub fn notice_cancellation(&mut self) {
        if self.cancelled.load(Ordering::Relaxed) {
            self.outcome.get_or_insert(Ok(Finish::Cancelled));
        }
    }

    /// The tokens that have not been run.
    pub fn unread(&self) -> usize {
        self.tokens.len() - self.kv.target.len()
    }

    /// Whether it has begun its answer, and is not reading it again after being set aside.
    pub fn is_decoding(&self) -> bool {
        self.unread() == 1 && self.answer.summary.generated_tokens > 0
    }

    pub fn prefix(&self) -> Prefix<'_> {
        Prefix { tokens: &self.tokens, kv: &self.kv }
    }

    /// The longest KV that any of `sources` has of these tokens, for each model.
    pub fn best_start<'a>(&self, sources: impl Iterator<Item = Prefix<'a>>) -> Kv {
        let mut best = Kv::default();
        for Prefix { tokens, kv } in sources {
            let common = common_len(tokens, &self.tokens[..self.tokens.len() - 1]);
            for (best, found) in [(&mut best.target, &kv.target), (&mut best.drafter, &kv.drafter)] {
                if found.len_of_fork(common) > best.len() {
                    *best = found.fork(common);
                }
            }
        }
        best
    }

    /// Takes `kv`, which has at least what this has, in place of its own.
    pub fn skip_to(&mut self, kv: Kv) {
        let before = std::mem::replace(&mut self.kv, kv).target.len();
        if self.kv.target.len() != before {
            self.last_snapshot = self.kv.target.len();
        }
        self.answer.summary.reused_tokens += self.newly_covered(before);
    }

    /// The prompt's tokens past `before` that have KV for the first time. A request that was set aside
    /// goes over some twice, and they count once.
    fn newly_covered(&self, before: usize) -> usize {
        let counted = self.answer.summary.prompt_tokens().max(before);
        self.kv.target.len().min(self.prompt_len).saturating_sub(counted)
    }

    pub fn as_draft(&mut self) -> Draft<'_> {
        let Self { tokens, kv, answer, drafting, sampler, guide, .. } = self;
        Draft { tokens, kv, sampler, scout: guide.clone(), state: drafting, remaining: answer.remaining() }
    }

    /// The rows of the step under way that are sampled: those of the last token and of the draft.
    fn sampled_rows(&self) -> usize {
        if self.rows == self.unread() { 1 + self.drafting.len() } else { 0 }
    }

    /// Those that get logits.
    pub fn logit_rows(&self) -> usize {
        if self.next_scored.is_some_and(|next| next < self.prompt_len) {
            self.rows
        } else {
            self.sampled_rows()
        }
    }

    pub fn span(&mut self) -> Span<'_> {
        let (logits, tokens) = (self.logit_rows(), &self.tokens[self.kv.target.len()..][..self.rows]);
        Span { sequence: &mut self.kv.target, tokens, logits, tentative: self.drafting.len() > 0 }
    }

    /// Takes its part of the step that has run, whose logits start at `first_row`. Tokens are sampled as
    /// if there were no draft; the draft only decides how many rows of logits are the true ones.
    pub fn take_step(&mut self, model: &mut dyn Model, first_row: usize, language: &Language) {
        let (before, sampled_rows) = (self.kv.target.len(), self.sampled_rows());
        let scored_rows = self.logit_rows() - sampled_rows;
        self.outcome = self.score_prompt(model, first_row..first_row + scored_rows).err().map(Err);
        let draft = self.tokens.split_off(self.tokens.len() - self.drafting.len());
        let mut right = 0;
        while right < sampled_rows && self.outcome.is_none() {
            let guess = draft.get(right).copied();
            self.outcome = self.emit(model, first_row + scored_rows + right, guess, language).transpose();
            if self.outcome.is_some() || guess != self.tokens.last().copied() {
                break;
            }
            right += 1;
        }
        let kept = self.rows - draft.len() + right;
        while let Some(next) = self.next_recorded.as_mut().filter(|next| **next < before + kept) {
            self.answer.report_states(model.states(&self.kv.target, *next - before));
            *next += 1;
        }
        model.accept(&mut self.kv.target, kept);
        self.kv.drafter.truncate(before + kept);

        self.answer.summary.read_tokens += self.newly_covered(before);
        self.answer.summary.drafted_tokens += draft.len();
        self.answer.summary.accepted_tokens += right;
        if self.outcome.is_none() {
            self.answer.report_progress();
        }
    }

    /// A request that was set aside goes over some tokens twice, and reports them once.
    fn score_prompt(&mut self, model: &dyn Model, rows: Range<usize>) -> Result<()> {
        for (row, position) in rows.zip(self.kv.target.len() + 1..self.prompt_len) {
            if self.next_scored == Some(position) {
                self.answer.report_scores(self.tokens[position], model.logits(row)?);
                self.next_scored = Some(position + 1);
            }
        }
        Ok(())
    }

    /// Tells the listener how it ended.
    pub fn close(self) {
        self.answer.close(self.outcome.unwrap_or(Ok(Finish::Cancelled)));
    }

    fn emit(
        &mut self,
        model: &dyn Model,
        row: usize,
        guess: Option<Token>,
        language: &Language,
    ) -> Result<Option<Finish>> {
        // A request may be for no tokens at all, only to fill the cache.
        if let Some(finish) = self.answer.limit_reached() {
            return Ok(Some(finish));
        }
        let allowed = self.guide.as_mut().map(Guide::allowed).transpose()?.flatten();
        let best =
            model.best_logits(row).filter(|_| allowed.is_none() && !self.answer.wants_log_probabilities());
        let (token, logits) = match best.and_then(|best| self.sampler.sample_from_best(best, &self.tokens)) {
            Some(token) => (token, &[][..]),
            None => model
                .logits(row)
                .map(|logits| (self.sampler.sample_among(logits, &self.tokens, allowed.as_ref()), logits))?,
        };
        let may_stop = self.guide.as_ref().is_none_or(Guide::admits_stops);
        self.guide.iter_mut().try_for_each(|guide| guide.advance(token))?;
        self.tokens.push(token);
        Ok(self.answer.push(
            token,
            Circumstances { drafted: guess == Some(token), may_stop },
            logits,
            language,
        ))
    }
}
