//! One request's draft.

use super::acceptance::Proposal;
use super::cost_model::Throughput;
use crate::guide_runner::GuideRunner;
use crate::kv::Kv;
use crate::{Error, Result, Sampler, Scope, Token};

/// The value of a draft token that `min_tokens` requires. It outweighs any cost, and is finite so that sums still
/// compare.
pub const REQUIRED_VALUE: f64 = 1e6;

/// Bounds on a request's drafts. Within them, the length is chosen afresh for each step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DraftLimits {
    /// The most tokens in a draft; 0 turns speculation off.
    pub max_tokens: usize,
    /// The fewest tokens in a draft. They are drafted even at a loss, and a shorter draft is dropped.
    pub min_tokens: usize,
    /// A draft ends before a token whose confidence is below this.
    pub min_confidence: f32,
}

impl Default for DraftLimits {
    fn default() -> Self {
        Self { max_tokens: 31, min_tokens: 0, min_confidence: 0.0 }
    }
}

impl DraftLimits {
    pub(crate) fn check(&self) -> Result<()> {
        match self.min_confidence {
            0.0..=1.0 => Ok(()),
            other => {
                Err(Error::InvalidRequest(format!("the drafts' p_min is {other}, but must be from 0 to 1")))
            }
        }
    }
}

/// The proposals for one position of a draft.
pub struct Position {
    pub from_lookup: Option<Proposal>,
    pub from_model: Option<Proposal>,
    /// The likelier proposal, unless neither was confident enough.
    pub token: Option<Token>,
    /// The chance that this token and all before it are right.
    prefix_probability: f64,
}

/// A request's speculation state, kept from step to step.
pub struct DraftState {
    limits: DraftLimits,
    positions: Vec<Position>,
    /// How many of `positions` get a row in the step.
    len: usize,
    pub(super) throughput: Throughput,
}

impl DraftState {
    pub fn new(mut limits: DraftLimits) -> Self {
        limits.min_tokens = limits.min_tokens.min(limits.max_tokens);
        Self { limits, positions: Vec::new(), len: 0, throughput: Throughput::default() }
    }

    /// The number of draft tokens in the current step.
    pub fn len(&self) -> usize {
        self.len
    }

    pub(super) fn end_round(&mut self) -> Vec<Position> {
        self.len = 0;
        std::mem::take(&mut self.positions)
    }
}

/// The parts of a request that the speculator borrows to extend it.
pub struct Draft<'a> {
    /// The request's tokens. Draft tokens are appended.
    pub tokens: &'a mut Vec<Token>,
    /// KV for a prefix of `tokens`.
    pub kv: &'a mut Kv,
    pub sampler: &'a mut Sampler,
    /// The grammar, which supplies forced tokens and rejects proposals.
    pub guide_runner: Option<&'a mut GuideRunner>,
    /// The lookup may use the history of this scope.
    pub scope: Scope,
    pub state: &'a mut DraftState,
    /// The most tokens that the answer may still have.
    pub remaining: usize,
}

impl Draft<'_> {
    /// The longest useful draft. A step generates one more token than it accepts from the draft.
    pub(super) fn max_tokens(&self) -> usize {
        self.state.limits.max_tokens.min(self.remaining.saturating_sub(1))
    }

    pub(super) fn min_tokens(&self) -> usize {
        self.state.limits.min_tokens
    }

    /// Whether its limits allow any draft that fits in `rows`.
    pub(super) fn can_begin(&self, rows: usize) -> bool {
        self.max_tokens() > 0 && self.state.limits.min_tokens <= self.max_tokens().min(rows)
    }

    /// The chance that all its tokens are right.
    pub(super) fn prefix_probability(&self) -> f64 {
        self.state.positions.last().map_or(1.0, |last| last.prefix_probability)
    }

    /// Whether it would be dropped if it stopped here.
    pub(super) fn is_too_short(&self) -> bool {
        self.state.len < self.state.limits.min_tokens
    }

    pub(super) fn is_worth_extending(&self, row_cost: f64) -> bool {
        let is_unbroken = self.state.len == self.state.positions.len();
        is_unbroken
            && self.state.len < self.max_tokens()
            && (self.prefix_probability() > row_cost || self.is_too_short())
    }

    /// The next token, if its guide leaves no choice.
    pub(super) fn forced(&self) -> Option<Token> {
        self.guide_runner.as_ref()?.forced()
    }

    /// Appends a `forced` token, or else the likelier proposal if the guide allows it.
    pub(super) fn push(
        &mut self,
        forced: Option<Token>,
        from_lookup: Option<Proposal>,
        from_model: Option<Proposal>,
        end_tokens: &[Token],
    ) {
        let sure_enough =
            |proposal: &Proposal| proposal.confidence >= self.state.limits.min_confidence.into();
        let proposals = from_lookup
            .into_iter()
            .chain(from_model)
            .filter(sure_enough)
            .map(|proposal| (proposal.token, proposal.probability));
        let best = forced.map(|token| (token, 1.0)).or(proposals.max_by(|a, b| a.1.total_cmp(&b.1)));
        let best = best.filter(|&(token, _)| {
            self.guide_runner.as_mut().is_none_or(|guide_runner| guide_runner.advance_draft(token))
        });
        let token = best.map(|best| best.0);
        let prefix_probability = self.prefix_probability() * best.map_or(0.0, |best| best.1);
        self.state.positions.push(Position { from_lookup, from_model, token, prefix_probability });
        // Nothing follows an end token, so it needs no row.
        let token = token.filter(|token| !end_tokens.contains(token));
        self.state.len += usize::from(token.is_some());
        self.tokens.extend(token);
    }

    /// The expected number of tokens that each draft row adds, in falling order.
    pub(super) fn row_values(&self) -> impl Iterator<Item = f64> {
        let rows = self.state.positions[..self.state.len].iter().enumerate();
        rows.map(
            |(index, row)| {
                if index < self.state.limits.min_tokens { REQUIRED_VALUE } else { row.prefix_probability }
            },
        )
    }

    /// Keeps at most `len` drafted tokens.
    pub fn shorten(&mut self, len: usize) {
        let len = if len < self.state.limits.min_tokens { 0 } else { len.min(self.state.len) };
        self.tokens.truncate(self.tokens.len() - (self.state.len - len));
        self.state.len = len;
    }
}
