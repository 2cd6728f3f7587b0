//! Guessing tokens for the model to check, and deciding how many are worth checking.
//!
//! Time and tokens are traded at one rate: the tokens a second that the requests have been getting. A
//! drafter's step or a row of the model's is taken only if the tokens it is expected to add are worth more
//! than its measured time. No guess reaches the output, so a bad decision costs only time.

mod attached;
mod costs;
mod draft;
mod guesser;
mod lookup;
mod modelled;
mod odds;
mod pairing;
mod prices;
mod shortlist;
mod small_model;

use std::time::Duration;

use self::attached::AttachedGuesser;
use self::costs::Costs;
use self::draft::Position;
pub use self::draft::{Draft, DraftLimits, Drafting};
pub use self::guesser::{Means, Room};
use self::lookup::Lookup;
use self::modelled::{Market, Modelled};
pub use self::pairing::check_drafter_vocabulary;
use self::prices::{Pace, Prices};
use self::small_model::SmallModel;
use crate::{Clock, Model, ModelInfo, Token};

/// Where guesses come from, besides any drafter [attached](ModelInfo::drafter) to the model.
#[derive(Default)]
pub struct Drafters {
    /// Whether to look for the latest tokens earlier in the request, and propose what followed.
    pub lookup: bool,
    /// How many of the latest tokens of earlier requests it looks through too.
    pub lookup_history: usize,
    /// A smaller model with [the same tokens](check_drafter_vocabulary) and the same context. It takes the
    /// place of an attached one.
    pub model: Option<Box<dyn Model>>,
}

pub struct Speculator {
    lookup: Option<Lookup>,
    modelled: Option<Modelled>,
    costs: Costs,
    /// Of all requests: what to expect of a new one.
    pace: Pace,
    step_rows: usize,
    end_tokens: Vec<Token>,
    clock: Clock,
    round: Option<Round>,
    /// The last step's time with its drafting, over that of a plain one; `None` if it drafted nothing.
    slowdown: Option<f64>,
}

/// A step, and the drafting before it.
struct Round {
    start: Duration,
    requests: usize,
    plain_seconds: f64,
}

impl Speculator {
    pub fn new(drafters: Drafters, target: &ModelInfo, end_tokens: &[Token], clock: Clock) -> Self {
        let small = drafters.model.map(|model| Modelled::new(SmallModel::new(model, target), clock.clone()));
        let attached =
            || Some(Modelled::new(AttachedGuesser::new(target.drafter.as_ref()?, target), clock.clone()));
        Self {
            lookup: drafters.lookup.then(|| Lookup::new(drafters.lookup_history)),
            modelled: small.or_else(attached),
            costs: Costs::default(),
            pace: Pace::default(),
            step_rows: target.step_rows.min(Costs::MAX_ROWS),
            end_tokens: end_tokens.to_vec(),
            clock,
            round: None,
            slowdown: None,
        }
    }

    pub fn small_model(&mut self) -> Option<&mut dyn Model> {
        self.modelled.as_mut()?.guesser.model()
    }

    pub fn has_drafters(&self) -> bool {
        self.lookup.is_some() || self.modelled.is_some()
    }

    /// Extends each of a step's sequences by the guesses that are worth a row.
    pub fn draft(&mut self, drafts: &mut [Draft<'_>], mut means: Means<'_>, room: Room) {
        let spare_rows = self.step_rows.saturating_sub(drafts.len());
        let share = spare_rows / drafts.len();
        let can_draft = |draft: &Draft<'_>| spare_rows > 0 && draft.can_begin(share);
        if !self.has_drafters() || self.costs.is_empty() || !drafts.iter().any(can_draft) {
            return;
        }
        self.modelled.iter_mut().for_each(|model| model.set_room(&room));
        let speedups = drafts.iter().map(|draft| draft.state.pace.speedup(self.pace.speedup(1.0)));
        let prices = Prices::new(&self.costs, speedups, spare_rows);
        let (start, requests) = (self.clock.now(), drafts.len());
        self.round = Some(Round { start, requests, plain_seconds: self.costs.seconds(requests) });

        let mut open: Vec<_> = drafts.iter_mut().filter(|draft| can_draft(draft)).collect();
        let mut rows = 0;
        while !open.is_empty() && rows < spare_rows {
            rows += open.len();
            self.deepen(&mut open, &prices, rows, &mut means);
            let next_row = prices.next_row(rows);
            open.retain(|draft| draft.is_worth_deepening(next_row));
        }
        keep_the_best(drafts, &prices);
    }

    /// Adds a position to each draft, which would bring the step to `rows` drafted rows.
    fn deepen(&mut self, drafts: &mut [&mut Draft<'_>], prices: &Prices, rows: usize, means: &mut Means<'_>) {
        let mut free = Vec::new();
        for draft in drafts {
            match draft.forced() {
                None => free.push(&mut **draft),
                forced => draft.push(forced, None, None, &self.end_tokens),
            }
        }
        let (paid_rows, drafts) = (rows - free.len(), &mut free[..]);
        let look_up = |draft: &&mut Draft<'_>| self.lookup.as_ref()?.guess(draft.tokens);
        let looked_up: Vec<_> = drafts.iter().map(look_up).collect();
        let modelled = match &mut self.modelled {
            Some(model) if !drafts.is_empty() => {
                let market = Market { costs: &self.costs, prices, rows: paid_rows };
                model.guess_if_worthwhile(drafts, &looked_up, &market, means)
            }
            _ => vec![None; drafts.len()],
        };
        for ((draft, looked_up), modelled) in drafts.iter_mut().zip(looked_up).zip(modelled) {
            draft.push(None, looked_up, modelled, &self.end_tokens);
        }
    }

    /// To be told of every request that has ended, with the number of its tokens that came from the cache.
    pub fn note_request(&mut self, tokens: &[Token], cached: usize) {
        self.lookup.iter_mut().for_each(|lookup| lookup.remember(tokens, cached));
    }

    /// To be told of every step of the model, drafted or not.
    pub fn note_step(&mut self, rows: usize, seconds: f64) {
        self.costs.note(rows, seconds);
        let round = self.round.take();
        self.slowdown =
            round.as_ref().map(|round| self.clock.seconds_since(round.start) / round.plain_seconds);
        if let Some((model, round)) = self.modelled.as_mut().zip(round) {
            model.note_round(seconds, round.requests);
        }
    }

    /// Scores a request's guesses against the `new` last of its `tokens`. That is one more than was
    /// accepted, so a drafter is learnt about even while none of its guesses gets a row.
    pub fn learn(&mut self, state: &mut Drafting, tokens: &[Token], new: usize) {
        let positions = state.end_round();
        if let Some(steps) = self.slowdown.filter(|_| !positions.is_empty()) {
            state.pace.note(new, steps);
            self.pace.note(new, steps);
        }
        for (Position { looked_up, modelled, token, .. }, at) in
            positions.into_iter().zip(tokens.len() - new..tokens.len())
        {
            let (history, truth) = (&tokens[..at], tokens[at]);
            if let Some((lookup, guess)) = self.lookup.as_mut().zip(looked_up) {
                lookup.odds.learn(guess, truth);
            }
            if let Some((model, guess)) = self.modelled.as_mut().zip(modelled) {
                model.learn(guess, history, truth);
            }
            // The later guesses rested on this one.
            if token != Some(truth) {
                break;
            }
        }
    }
}

/// Cuts the drafts down to the rows that leave the most, once they are paid for.
fn keep_the_best(drafts: &mut [Draft<'_>], prices: &Prices) {
    let mut rows: Vec<(f64, usize)> = Vec::new();
    for (index, draft) in drafts.iter().enumerate().filter(|(_, draft)| !draft.is_too_short()) {
        rows.extend(draft.row_values().map(|value| (value, index)));
    }
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut lengths = vec![0; drafts.len()];
    for &(_, index) in &rows[..prices.best_count(rows.iter().map(|row| row.0))] {
        lengths[index] += 1;
    }
    drafts.iter_mut().zip(lengths).for_each(|(draft, len)| draft.shorten(len));
}
