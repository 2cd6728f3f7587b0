//! When to ask a drafter that has weights, and how far to trust what it says.

use super::costs::Costs;
use super::draft::{DEMANDED, Draft};
use super::guesser::{Guesser, Means, Profile, Room};
use super::odds::{Guess, Odds};
use super::prices::Prices;
use super::shortlist::Shortlist;
use crate::{Clock, Token};

/// The confidences at which classes end. Each is two classes, by whether the lookup agrees.
const CONFIDENCES: [f64; 9] = [0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95, f64::INFINITY];
/// The share of the time that may go on finding out whether an idle drafter has become useful.
const PROBING_SHARE: f64 = 0.02;
/// Rounds that catching up is expected to serve, unless the answer must end sooner.
const HORIZON_ROUNDS: usize = 64;
/// Guesses that show whether a drafter is always wrong.
const TRIAL_GUESSES: u64 = 16;
/// Rounds without it after which the log says so.
const IDLE_ROUNDS: u32 = 64;

pub struct Modelled {
    pub guesser: Box<dyn Guesser>,
    profile: Profile,
    costs: Costs,
    odds: Odds,
    shortlist: Option<Shortlist>,
    clock: Clock,
    /// The target's time since it last ran.
    idle_seconds: f64,
    /// A lone request's rounds since it was last worth running.
    idle_rounds: u32,
    /// Whether its KV fits beside the target's, for the requests of this round.
    fits: bool,
    reported: Vec<Trouble>,
}

/// Each is logged once.
#[derive(PartialEq)]
enum Trouble {
    Failed,
    Wrong,
    Dear,
    NoRoom,
}

/// What a round's time and rows cost.
pub struct Market<'a> {
    /// The target's.
    pub costs: &'a Costs,
    pub prices: &'a Prices,
    /// The drafted rows that the step has so far.
    pub rows: usize,
}

/// A step that might be taken.
#[derive(Default)]
struct Offer {
    drafts: Vec<usize>,
    /// The guesses to prepare for each.
    ahead: usize,
    /// In tokens, once it is paid for.
    profit: f64,
}

impl Modelled {
    pub fn new((guesser, profile): (impl Guesser + 'static, Profile), clock: Clock) -> Self {
        let chances = |end: f64| [(end - 0.05).min(0.9), (end - 0.05).min(0.9).sqrt()];
        Self {
            guesser: Box::new(guesser),
            costs: Costs::default(),
            odds: Odds::new(CONFIDENCES.into_iter().flat_map(chances).collect()),
            shortlist: profile.prunable_head.map(|(rows, share)| Shortlist::new(rows, share)),
            profile,
            clock,
            idle_seconds: 0.0,
            idle_rounds: 0,
            fits: true,
            reported: Vec::new(),
        }
    }

    /// For the round to come.
    pub fn set_room(&mut self, room: &Room) {
        self.fits =
            room.pages * self.profile.page_bytes + room.requests * self.profile.state_bytes <= room.bytes;
    }

    /// Takes one step for the drafts where it may do better than `looked_up`, if together they pay for it.
    /// Guesses that an earlier step prepared are free.
    pub fn guess_if_worthwhile(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        looked_up: &[Option<Guess>],
        market: &Market<'_>,
        means: &mut Means<'_>,
    ) -> Vec<Option<Guess>> {
        let mut guesses = vec![None; drafts.len()];
        if !self.fits {
            return guesses;
        }
        let most_ahead =
            self.profile.foresight.min(drafts.iter().map(|draft| draft.most_tokens()).max().unwrap_or(1));
        // Of equal offers the last wins, which must be the narrowest.
        let offers = (1..=most_ahead).rev().map(|ahead| self.offer(drafts, looked_up, ahead, market));
        let mut offer = offers.max_by(|a, b| a.profit.total_cmp(&b.profit)).unwrap_or_default();
        if offer.profit > 0.0 {
            self.idle_rounds = 0;
        } else {
            offer = Offer {
                drafts: Vec::from_iter(self.is_due_a_probe(drafts[0], market.costs).then_some(0)),
                ahead: 1,
                ..offer
            };
        }
        let is_prepared =
            |&index: &usize| self.guesser.work(drafts[index], 1).is_some_and(|work| work.rows == 0);
        offer.drafts.extend((0..drafts.len()).filter(is_prepared));

        for (index, token, confidence) in self.step(drafts, offer, market, means) {
            let agrees = looked_up[index].is_some_and(|guess| guess.token == token);
            let class = 2 * CONFIDENCES.partition_point(|&end| end < confidence) + usize::from(agrees);
            guesses[index] = Some(self.odds.guess(token, class, Some(confidence)));
        }
        guesses
    }

    /// For the drafts that would gain from so many guesses. Any backlog is spread over the rounds it serves.
    fn offer(
        &self,
        drafts: &[&mut Draft<'_>],
        looked_up: &[Option<Guess>],
        ahead: usize,
        market: &Market<'_>,
    ) -> Offer {
        let row_prices: Vec<_> =
            (0..ahead).map(|depth| market.prices.next_row(market.rows + depth * drafts.len())).collect();
        let (mut offer, mut rows, mut backlog, mut rounds) = (Offer { ahead, ..Offer::default() }, 0, 0, 1);
        for (index, draft) in drafts.iter().enumerate() {
            let gain = self.gain(draft, looked_up[index], &row_prices);
            if let Some(work) = self.guesser.work(draft, ahead).filter(|work| work.rows > 0 && gain > 0.0) {
                offer.drafts.push(index);
                offer.profit += gain;
                (rows, backlog) = (rows + work.rows, backlog + work.backlog);
                rounds = rounds.max((draft.remaining / 2).min(HORIZON_ROUNDS));
            }
        }
        let [usual, first] = [rows, rows + backlog].map(|rows| self.seconds(rows.max(1), market.costs));
        offer.profit -= market.prices.of_seconds(usual + (first - usual).max(0.0) / rounds as f64);
        offer
    }

    /// The tokens that a guess for each of these rows is expected to add, after paying for the rows.
    fn gain(&self, draft: &Draft<'_>, looked_up: Option<Guess>, row_prices: &[f64]) -> f64 {
        let (mut reach, mut rival) = (draft.reach(), looked_up.map_or(0.0, |guess| guess.chance));
        let mut gain = if draft.is_too_short() { DEMANDED } else { 0.0 };
        for price in row_prices.iter().take(draft.most_tokens() - draft.state.len()) {
            let profit = |chance: f64| (reach * chance - price).max(0.0);
            gain += self.odds.expect(|chance| (profit(chance) - profit(rival)).max(0.0));
            reach *= self.odds.expect(|chance| chance.max(rival));
            // Only a lookup that is nearly sure will go on being right.
            rival *= rival;
        }
        gain
    }

    fn seconds(&self, rows: usize, target: &Costs) -> f64 {
        if self.costs.is_empty() {
            (self.profile.size[0] * target.seconds(1)).max(self.profile.size[1] * target.seconds(rows))
        } else {
            self.costs.seconds(rows)
        }
    }

    fn is_due_a_probe(&self, draft: &Draft<'_>, target: &Costs) -> bool {
        let on_trial = (1..TRIAL_GUESSES).contains(&self.odds.guesses) && self.odds.hits == 0;
        let is_affordable = |rows| self.seconds(rows, target) < PROBING_SHARE * self.idle_seconds;
        draft.state.len() == 0
            && self
                .guesser
                .work(draft, 1)
                .is_some_and(|work| on_trial || is_affordable(work.rows + work.backlog))
    }

    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        offer: Offer,
        market: &Market<'_>,
        means: &mut Means<'_>,
    ) -> Vec<(usize, Token, f64)> {
        let chosen = drafts.iter_mut().enumerate().filter(|(index, _)| offer.drafts.contains(index));
        let (indices, mut chosen): (Vec<_>, Vec<_>) =
            chosen.map(|(index, draft)| (index, &mut **draft)).unzip();
        if chosen.is_empty() {
            return Vec::new();
        }
        let (start, step_price) = (self.clock.now(), market.prices.of_seconds(self.seconds(1, market.costs)));
        let contexts = chosen.iter().map(|draft| &draft.tokens[..]);
        let groups = self.shortlist.as_ref().and_then(|shortlist| shortlist.groups(contexts, step_price));
        let outcome =
            self.guesser.step(&mut chosen, offer.ahead, groups.as_deref(), means).unwrap_or_else(|error| {
                if self.is_news(Trouble::Failed) {
                    log::warn!("the drafter failed: {error}");
                }
                Default::default()
            });
        if outcome.rows > 0 {
            self.costs.note(outcome.rows, self.clock.seconds_since(start));
        }
        // A probe is not over until it has caught up.
        if !outcome.predictions.is_empty() {
            self.idle_seconds = 0.0;
        }
        outcome
            .predictions
            .into_iter()
            .map(|(index, token, confidence)| (indices[index], token, confidence))
            .collect()
    }

    /// The target took so long over a round of so many requests, in which drafts were wanted.
    pub fn note_round(&mut self, seconds: f64, requests: usize) {
        self.idle_seconds += seconds;
        self.idle_rounds = self.idle_rounds.saturating_add((self.fits && requests == 1).into());
        if !self.fits && self.is_news(Trouble::NoRoom) {
            log::info!("the drafter rests while its KV does not fit beside the model's; raise --cache-ram");
        } else if self.idle_rounds > IDLE_ROUNDS
            && !self.reported.contains(&Trouble::Wrong)
            && self.is_news(Trouble::Dear)
        {
            log::info!(
                "the drafter would cost more time than it saves just now, so it runs only when it pays"
            );
        }
    }

    pub fn learn(&mut self, guess: Guess, history: &[Token], truth: Token) {
        self.shortlist.iter_mut().for_each(|shortlist| shortlist.learn(history, truth));
        self.odds.learn(guess, truth);
        let Odds { guesses, hits, .. } = self.odds;
        if guesses >= TRIAL_GUESSES && hits * 20 <= guesses && self.is_news(Trouble::Wrong) {
            log::warn!(
                "the drafter's acceptance is near zero ({hits} of {guesses} guesses right), so it will \
                 hardly be used; check that it was made for this model"
            );
        }
    }

    fn is_news(&mut self, trouble: Trouble) -> bool {
        let is_news = !self.reported.contains(&trouble);
        self.reported.extend(is_news.then_some(trouble));
        is_news
    }
}
