//! `draft-simple`: a smaller model with the same tokens.
//!
//! It reads nothing until it is asked for a guess, and then catches up. So a drafter that does not pay
//! costs nothing, not even the prompt.

use super::costs::Costs;
use super::draft::Draft;
use super::odds::{Guess, Odds};
use super::prices::Prices;
use super::shortlist::Shortlist;
use crate::memory::Memory;
use crate::{Clock, Model, ModelInfo, Span, Token};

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

pub struct SmallModel {
    model: Box<dyn Model>,
    /// The ids that both models have.
    vocabulary: usize,
    /// Its bytes and its weights over the target's: its cost, until that is measured.
    size: [f64; 2],
    costs: Costs,
    odds: Odds,
    shortlist: Shortlist,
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

impl SmallModel {
    pub fn new(model: Box<dyn Model>, target: &ModelInfo, clock: Clock) -> Self {
        let own = model.info();
        let chances = |end: f64| [(end - 0.05).min(0.9), (end - 0.05).min(0.9).sqrt()];
        Self {
            vocabulary: own.config.vocabulary.min(target.config.vocabulary),
            size: [
                own.streamed_bytes as f64 / target.streamed_bytes as f64,
                own.parameters as f64 / target.parameters as f64,
            ],
            costs: Costs::default(),
            odds: Odds::new(CONFIDENCES.into_iter().flat_map(chances).collect()),
            shortlist: Shortlist::new(&own.config),
            model,
            clock,
            idle_seconds: 0.0,
            idle_rounds: 0,
            fits: true,
            reported: Vec::new(),
        }
    }

    /// For a round whose requests leave so many bytes beside each page of the target's.
    pub fn set_room(&mut self, spare_bytes_per_page: usize) {
        self.fits = self.model.info().page_bytes() <= spare_bytes_per_page;
    }

    /// Takes one step for the drafts where it may do better than `looked_up`, if together they pay for it.
    pub fn guess_if_worthwhile(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        looked_up: &[Option<Guess>],
        target: (&Costs, &Prices),
        row_price: f64,
        memory: &mut Memory,
    ) -> Vec<Option<Guess>> {
        let (mut guesses, (costs, prices)) = (vec![None; drafts.len()], target);
        if !self.fits {
            return guesses;
        }
        let gains: Vec<_> =
            drafts.iter().zip(looked_up).map(|(draft, guess)| self.gain(draft, *guess, row_price)).collect();
        let mut chosen: Vec<_> = (0..drafts.len()).filter(|&index| gains[index] > 0.0).collect();
        let seconds = self.seconds_for(chosen.iter().map(|&index| &*drafts[index]), costs);
        if gains.iter().sum::<f64>() > prices.of_seconds(seconds) {
            self.idle_rounds = 0;
        } else {
            chosen = Vec::from_iter(self.is_due_a_probe(drafts[0], costs).then_some(0));
        }

        let step_price = prices.of_seconds(self.seconds(1, costs));
        for (index, token, confidence) in self.step(drafts, chosen, step_price, memory) {
            let agrees = looked_up[index].is_some_and(|guess| guess.token == token);
            let class = 2 * CONFIDENCES.partition_point(|&end| end < confidence) + usize::from(agrees);
            guesses[index] = Some(self.odds.guess(token, class, Some(confidence)));
        }
        guesses
    }

    /// The tokens that asking it is expected to add, after paying for the row.
    fn gain(&self, draft: &Draft<'_>, looked_up: Option<Guess>, row_price: f64) -> f64 {
        if draft.is_too_short() {
            return f64::INFINITY;
        }
        let profit = |chance: f64| (draft.reach() * chance - row_price).max(0.0);
        let without = profit(looked_up.map_or(0.0, |guess| guess.chance));
        self.odds.expect(|chance| (profit(chance) - without).max(0.0))
    }

    /// The time of a step, with any backlog spread over the rounds that it will serve.
    fn seconds_for<'a>(&self, drafts: impl Iterator<Item = &'a Draft<'a>>, target: &Costs) -> f64 {
        let (mut usual_rows, mut rows, mut rounds) = (0, 0, 1);
        for draft in drafts {
            usual_rows += unread(draft).min(2);
            rows += unread(draft);
            rounds = rounds.max((draft.remaining / 2).min(HORIZON_ROUNDS));
        }
        let usual = self.seconds(usual_rows.max(1), target);
        usual + (self.seconds(rows.max(1), target) - usual).max(0.0) / rounds as f64
    }

    fn seconds(&self, rows: usize, target: &Costs) -> f64 {
        if self.costs.is_empty() {
            (self.size[0] * target.seconds(1)).max(self.size[1] * target.seconds(rows))
        } else {
            self.costs.seconds(rows)
        }
    }

    fn is_due_a_probe(&self, draft: &Draft<'_>, target: &Costs) -> bool {
        let on_trial = (1..TRIAL_GUESSES).contains(&self.odds.guesses) && self.odds.hits == 0;
        let affordable = self.seconds(unread(draft), target) < PROBING_SHARE * self.idle_seconds;
        draft.state.len() == 0 && (on_trial || affordable)
    }

    /// Runs the `chosen` drafts' unread tokens, as far as a step holds them. Those that are then caught up
    /// get a token and a confidence.
    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        mut chosen: Vec<usize>,
        step_price: f64,
        memory: &mut Memory,
    ) -> Vec<(usize, Token, f64)> {
        let share = self.model.info().step_rows / chosen.len().max(1);
        chosen.retain(|&index| {
            let rows = unread(drafts[index]).min(share);
            memory.reserve(&mut *self.model, drafts[index].sequence, rows).is_ok()
        });
        if chosen.is_empty() {
            return Vec::new();
        }
        let start = self.clock.now();
        let groups = self.shortlist.groups(chosen.iter().map(|&index| &drafts[index].tokens[..]), step_price);
        // The target may have padding that the drafter lacks. Any token will do in its place.
        let known = |&token: &Token| if (token as usize) < self.vocabulary { token } else { 0 };
        let unread_tokens =
            |draft: &Draft<'_>| draft.tokens[draft.sequence.len()..].iter().take(share).map(known).collect();
        let inputs: Vec<Vec<Token>> = chosen.iter().map(|&index| unread_tokens(drafts[index])).collect();

        let drafts = drafts.iter_mut().enumerate().filter(|(index, _)| chosen.contains(index));
        let mut members: Vec<_> = drafts.zip(&inputs).collect();
        let mut spans: Vec<_> = (members.iter_mut())
            .map(|((_, draft), tokens)| Span {
                logits: (unread(draft) <= share).into(),
                sequence: draft.sequence,
                tokens,
            })
            .collect();
        if let Err(error) = self.model.run_pruned(&mut spans, groups.as_deref()) {
            if self.is_news(Trouble::Failed) {
                log::warn!("the drafter failed: {error}");
            }
            return Vec::new();
        }
        members.iter_mut().for_each(|((_, draft), tokens)| self.model.accept(draft.sequence, tokens.len()));
        members.retain(|((_, draft), _)| unread(draft) == 0);

        let mut predictions = Vec::new();
        for (row, ((index, draft), _)) in members.into_iter().enumerate() {
            // An overflow is a wrong guess like any other.
            let predict = |logits: &[f32]| draft.sampler.predict(&logits[..self.vocabulary], draft.tokens);
            let (token, confidence) = self.model.logits(row).map_or((0, 0.0), predict);
            predictions.push((index, token, confidence));
        }
        self.costs.note(inputs.iter().map(Vec::len).sum(), self.clock.seconds_since(start));
        // A probe is not over until it has caught up.
        if !predictions.is_empty() {
            self.idle_seconds = 0.0;
        }
        predictions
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
        self.shortlist.learn(history, truth);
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

fn unread(draft: &Draft<'_>) -> usize {
    draft.tokens.len() - draft.sequence.len()
}
