//! One request's guesses.

use shohin_text::Guide;

use super::odds::Guess;
use super::prices::Pace;
use crate::memory::Kv;
use crate::{Error, Result, Sampler, Token};

/// The worth of a guess that the limits demand. It outweighs any price, and still leaves sums to compare.
pub const DEMANDED: f64 = 1e6;

/// Bounds on a request's drafts. Within them, the length is chosen afresh for each step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DraftLimits {
    /// The most tokens in a draft; 0 turns speculation off.
    pub max_tokens: usize,
    /// The fewest. They are drafted whether or not they pay, and dropped if there are not that many.
    pub min_tokens: usize,
    /// A draft ends before a token that its drafter is less sure of.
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

/// What the drafters made of one position.
pub struct Position {
    pub looked_up: Option<Guess>,
    pub modelled: Option<Guess>,
    /// The likelier guess, unless neither was sure enough.
    pub token: Option<Token>,
    /// The chance that this token and all before it are right.
    reach: f64,
}

/// A request's part in speculation, from round to round.
pub struct Drafting {
    limits: DraftLimits,
    positions: Vec<Position>,
    /// How many of them get a row.
    len: usize,
    pub(super) pace: Pace,
}

impl Drafting {
    pub fn new(mut limits: DraftLimits) -> Self {
        limits.min_tokens = limits.min_tokens.min(limits.max_tokens);
        Self { limits, positions: Vec::new(), len: 0, pace: Pace::default() }
    }

    /// The drafted tokens in the step under way.
    pub fn len(&self) -> usize {
        self.len
    }

    pub(super) fn end_round(&mut self) -> Vec<Position> {
        self.len = 0;
        std::mem::take(&mut self.positions)
    }
}

/// A request, lent out to be extended.
pub struct Draft<'a> {
    /// Drafted tokens go on the end of these.
    pub tokens: &'a mut Vec<Token>,
    /// Of some first `tokens`.
    pub kv: &'a mut Kv,
    pub sampler: &'a mut Sampler,
    /// A copy of the request's guide, which goes along with the draft.
    pub scout: Option<Guide>,
    pub state: &'a mut Drafting,
    /// The most tokens that the answer may still have.
    pub remaining: usize,
}

impl Draft<'_> {
    /// A step gives one token more than it accepts.
    pub(super) fn most_tokens(&self) -> usize {
        self.state.limits.max_tokens.min(self.remaining.saturating_sub(1))
    }

    pub(super) fn fewest_tokens(&self) -> usize {
        self.state.limits.min_tokens
    }

    /// Whether it could come to anything, with so many rows to count on.
    pub(super) fn can_begin(&self, rows: usize) -> bool {
        self.most_tokens() > 0 && self.state.limits.min_tokens <= self.most_tokens().min(rows)
    }

    /// The chance that all its tokens are right.
    pub(super) fn reach(&self) -> f64 {
        self.state.positions.last().map_or(1.0, |last| last.reach)
    }

    /// Whether it would be dropped if it stopped here.
    pub(super) fn is_too_short(&self) -> bool {
        self.state.len < self.state.limits.min_tokens
    }

    pub(super) fn is_worth_deepening(&self, row_price: f64) -> bool {
        let is_unbroken = self.state.len == self.state.positions.len();
        is_unbroken
            && self.state.len < self.most_tokens()
            && (self.reach() > row_price || self.is_too_short())
    }

    /// The next token, if its guide leaves no choice.
    pub(super) fn forced(&mut self) -> Option<Token> {
        self.scout.as_mut()?.forced()
    }

    /// Extends it by a `forced` token, or else by the likelier of two guesses that its guide allows.
    pub(super) fn push(
        &mut self,
        forced: Option<Token>,
        looked_up: Option<Guess>,
        modelled: Option<Guess>,
        end_tokens: &[Token],
    ) {
        let sure_enough = |guess: &Guess| guess.confidence >= self.state.limits.min_confidence.into();
        let guesses = looked_up
            .into_iter()
            .chain(modelled)
            .filter(sure_enough)
            .map(|guess| (guess.token, guess.chance));
        let best = forced.map(|token| (token, 1.0)).or(guesses.max_by(|a, b| a.1.total_cmp(&b.1)));
        let best =
            best.filter(|&(token, _)| self.scout.as_mut().is_none_or(|scout| scout.advance(token).is_ok()));
        let (token, reach) = (best.map(|best| best.0), self.reach() * best.map_or(0.0, |best| best.1));
        self.state.positions.push(Position { looked_up, modelled, token, reach });
        // Nothing follows an end token, so it needs no row.
        let token = token.filter(|token| !end_tokens.contains(token));
        self.state.len += usize::from(token.is_some());
        self.tokens.extend(token);
    }

    /// The tokens that each row is expected to add, in falling order.
    pub(super) fn row_values(&self) -> impl Iterator<Item = f64> {
        let rows = self.state.positions[..self.state.len].iter().enumerate();
        rows.map(|(index, row)| if index < self.state.limits.min_tokens { DEMANDED } else { row.reach })
    }

    /// Keeps at most `len` drafted tokens.
    pub fn shorten(&mut self, len: usize) {
        let len = if len < self.state.limits.min_tokens { 0 } else { len.min(self.state.len) };
        self.tokens.truncate(self.tokens.len() - (self.state.len - len));
        self.state.len = len;
    }
}
