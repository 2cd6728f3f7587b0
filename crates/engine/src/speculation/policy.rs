//! Decides when a drafter with weights is worth running, and learns how often it is right.

use super::acceptance::{AcceptanceModel, Proposal};
use super::cost_model::CostModel;
use super::draft::{Draft, REQUIRED_VALUE};
use super::proposer::{FreeMemory, Proposer, ProposerProfile, StepContext};
use super::shortlist::Shortlist;
use super::step_times::StepTimes;
use crate::{Clock, Token};

/// The upper bounds of the confidence buckets. Each makes two acceptance classes, by whether the lookup agrees.
const CONFIDENCES: [f64; 9] = [0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95, f64::INFINITY];
/// The share of the time that may go on finding out whether an idle drafter has become useful.
const PROBING_SHARE: f64 = 0.02;
/// The number of rounds over which the cost of catching up is spread, unless the answer must end sooner.
const HORIZON_ROUNDS: usize = 64;
/// The number of proposals after which a drafter that is always wrong is given up.
const TRIAL_PROPOSALS: u64 = 16;
/// The number of rounds without the drafter after which the log says so.
const IDLE_ROUNDS: u32 = 64;

pub struct DrafterPolicy {
    pub proposer: Box<dyn Proposer>,
    profile: ProposerProfile,
    step_times: StepTimes,
    acceptance: AcceptanceModel,
    shortlist: Option<Shortlist>,
    clock: Clock,
    /// The target's running time since the drafter last ran.
    idle_seconds: f64,
    /// The single-request rounds since the drafter was last worth running.
    idle_rounds: u32,
    /// Whether its KV fits beside the target's, for the requests of this round.
    fits: bool,
    reported: Vec<Notice>,
}

/// Conditions that are logged once each.
#[derive(PartialEq)]
enum Notice {
    Failed,
    LowAcceptance,
    TooSlow,
    NoRoom,
}

/// What a round's time and rows cost.
pub struct RoundCosts<'a> {
    /// The target's step times.
    pub step_times: &'a StepTimes,
    pub cost_model: &'a CostModel,
    /// The drafted rows that the step has so far.
    pub rows: usize,
}

/// A candidate step of the drafter.
#[derive(Default)]
struct StepPlan {
    drafts: Vec<usize>,
    /// The number of tokens to prepare for each draft.
    ahead: usize,
    /// The expected tokens gained, net of the step's cost.
    net_gain: f64,
}

impl DrafterPolicy {
    pub fn new((proposer, profile): (impl Proposer + 'static, ProposerProfile), clock: Clock) -> Self {
        let probabilities = |end: f64| [(end - 0.05).min(0.9), (end - 0.05).min(0.9).sqrt()];
        Self {
            proposer: Box::new(proposer),
            step_times: StepTimes::default(),
            acceptance: AcceptanceModel::new(CONFIDENCES.into_iter().flat_map(probabilities).collect()),
            shortlist: profile.prunable_head.map(|(rows, share)| Shortlist::new(rows, share)),
            profile,
            clock,
            idle_seconds: 0.0,
            idle_rounds: 0,
            fits: true,
            reported: Vec::new(),
        }
    }

    /// Records whether the drafter's KV fits in the coming round.
    pub fn set_free_memory(&mut self, free_memory: &FreeMemory) {
        self.fits = free_memory.pages * self.profile.page_bytes
            + free_memory.requests * self.profile.state_bytes
            <= free_memory.bytes;
    }

    /// Runs one drafter step for the drafts where it may beat `from_lookup`, if the expected gain covers the cost.
    /// Proposals that an earlier step prepared are free.
    pub fn propose_if_worthwhile(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        from_lookup: &[Option<Proposal>],
        round: &RoundCosts<'_>,
        context: &mut StepContext<'_>,
    ) -> Vec<Option<Proposal>> {
        let mut proposals = vec![None; drafts.len()];
        if !self.fits {
            return proposals;
        }
        let most_ahead =
            self.profile.max_lookahead.min(drafts.iter().map(|draft| draft.max_tokens()).max().unwrap_or(1));
        // `max_by` takes the last of equal plans, which must be the narrowest.
        let plans = (1..=most_ahead).rev().map(|ahead| self.plan(drafts, from_lookup, ahead, round));
        let mut plan = plans.max_by(|a, b| a.net_gain.total_cmp(&b.net_gain)).unwrap_or_default();
        if plan.net_gain > 0.0 {
            self.idle_rounds = 0;
        } else {
            plan = StepPlan {
                drafts: Vec::from_iter(self.should_probe(drafts[0], round.step_times).then_some(0)),
                ahead: 1,
                ..plan
            };
        }
        let is_prepared =
            |&index: &usize| self.proposer.work(drafts[index], 1).is_some_and(|work| work.rows == 0);
        plan.drafts.extend((0..drafts.len()).filter(is_prepared));

        for (index, token, confidence) in self.step(drafts, plan, round, context) {
            let agrees = from_lookup[index].is_some_and(|proposal| proposal.token == token);
            let class = 2 * CONFIDENCES.partition_point(|&end| end < confidence) + usize::from(agrees);
            proposals[index] = Some(self.acceptance.propose(token, class, Some(confidence)));
        }
        proposals
    }

    /// Plans a step for the drafts that would gain from `ahead` more tokens. Any catch-up cost is spread over later
    /// rounds.
    fn plan(
        &self,
        drafts: &[&mut Draft<'_>],
        from_lookup: &[Option<Proposal>],
        ahead: usize,
        round: &RoundCosts<'_>,
    ) -> StepPlan {
        let row_costs: Vec<_> =
            (0..ahead).map(|depth| round.cost_model.next_row(round.rows + depth * drafts.len())).collect();
        let mut plan = StepPlan { ahead, ..StepPlan::default() };
        let mut rows = 0;
        let mut backlog = 0;
        let mut rounds = 1;
        for (index, draft) in drafts.iter().enumerate() {
            let gain = self.gain(draft, from_lookup[index], &row_costs);
            if let Some(work) = self.proposer.work(draft, ahead).filter(|work| work.rows > 0 && gain > 0.0) {
                plan.drafts.push(index);
                plan.net_gain += gain;
                rows += work.rows;
                backlog += work.backlog;
                rounds = rounds.max((draft.remaining / 2).min(HORIZON_ROUNDS));
            }
        }
        let [usual, first] = [rows, rows + backlog].map(|rows| self.seconds(rows.max(1), round.step_times));
        plan.net_gain -= round.cost_model.of_seconds(usual + (first - usual).max(0.0) / rounds as f64);
        plan
    }

    /// The expected tokens gained by proposing one token for each of `row_costs`, net of those costs.
    fn gain(&self, draft: &Draft<'_>, from_lookup: Option<Proposal>, row_costs: &[f64]) -> f64 {
        let mut prefix_probability = draft.prefix_probability();
        let mut lookup_probability = from_lookup.map_or(0.0, |proposal| proposal.probability);
        let mut gain = if draft.is_too_short() { REQUIRED_VALUE } else { 0.0 };
        for cost in row_costs.iter().take(draft.max_tokens() - draft.state.len()) {
            let net_gain = |probability: f64| (prefix_probability * probability - cost).max(0.0);
            gain += self
                .acceptance
                .expect(|probability| (net_gain(probability) - net_gain(lookup_probability)).max(0.0));
            prefix_probability *= self.acceptance.expect(|probability| probability.max(lookup_probability));
            // Only a lookup that is nearly sure will go on being right.
            lookup_probability *= lookup_probability;
        }
        gain
    }

    fn seconds(&self, rows: usize, target: &StepTimes) -> f64 {
        if self.step_times.is_empty() {
            (self.profile.size[0] * target.seconds(1)).max(self.profile.size[1] * target.seconds(rows))
        } else {
            self.step_times.seconds(rows)
        }
    }

    fn should_probe(&self, draft: &Draft<'_>, target: &StepTimes) -> bool {
        let on_trial = (1..TRIAL_PROPOSALS).contains(&self.acceptance.proposals) && self.acceptance.hits == 0;
        let is_affordable = |rows| self.seconds(rows, target) < PROBING_SHARE * self.idle_seconds;
        draft.state.len() == 0
            && self
                .proposer
                .work(draft, 1)
                .is_some_and(|work| on_trial || is_affordable(work.rows + work.backlog))
    }

    fn step(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        plan: StepPlan,
        round: &RoundCosts<'_>,
        context: &mut StepContext<'_>,
    ) -> Vec<(usize, Token, f64)> {
        let chosen = drafts.iter_mut().enumerate().filter(|(index, _)| plan.drafts.contains(index));
        let (indices, mut chosen): (Vec<_>, Vec<_>) =
            chosen.map(|(index, draft)| (index, &mut **draft)).unzip();
        if chosen.is_empty() {
            return Vec::new();
        }
        let start = self.clock.now();
        let step_cost = round.cost_model.of_seconds(self.seconds(1, round.step_times));
        let contexts = chosen.iter().map(|draft| &draft.tokens[..]);
        // A step has one shortlist. With mixed scopes, a client's drafts would reveal which rare tokens other clients
        // have.
        let has_one_scope = chosen.iter().all(|draft| draft.scope == chosen[0].scope);
        let groups = self
            .shortlist
            .as_ref()
            .filter(|_| has_one_scope)
            .and_then(|shortlist| shortlist.groups(contexts, step_cost));
        let outcome =
            self.proposer.step(&mut chosen, plan.ahead, groups.as_deref(), context).unwrap_or_else(|error| {
                if self.is_first_report(Notice::Failed) {
                    log::warn!("the drafter failed: {error}");
                }
                Default::default()
            });
        if outcome.rows > 0 {
            self.step_times.record(outcome.rows, self.clock.seconds_since(start));
        }
        // A probe continues until the drafter has caught up and proposed something.
        if !outcome.predictions.is_empty() {
            self.idle_seconds = 0.0;
        }
        outcome
            .predictions
            .into_iter()
            .map(|(index, token, confidence)| (indices[index], token, confidence))
            .collect()
    }

    /// Records a speculative round of `requests` requests, in which the target took `seconds`.
    pub fn record_round(&mut self, seconds: f64, requests: usize, memory_setting: &str) {
        self.idle_seconds += seconds;
        self.idle_rounds = self.idle_rounds.saturating_add((self.fits && requests == 1).into());
        if !self.fits && self.is_first_report(Notice::NoRoom) {
            log::info!(
                "the drafter rests while its KV does not fit beside the model's; raise {memory_setting}"
            );
        } else if self.idle_rounds > IDLE_ROUNDS
            && !self.reported.contains(&Notice::LowAcceptance)
            && self.is_first_report(Notice::TooSlow)
        {
            log::info!(
                "the drafter would cost more time than it saves just now, so it runs only when it pays"
            );
        }
    }

    pub fn learn(&mut self, proposal: Proposal, history: &[Token], actual: Token) {
        if let Some(shortlist) = &mut self.shortlist {
            shortlist.learn(history, actual);
        }
        self.acceptance.learn(proposal, actual);
        let AcceptanceModel { proposals, hits, .. } = self.acceptance;
        if proposals >= TRIAL_PROPOSALS
            && hits * 20 <= proposals
            && self.is_first_report(Notice::LowAcceptance)
        {
            log::warn!(
                "the drafter's acceptance is near zero ({hits} of {proposals} guesses right), so it will \
                 hardly be used; check that it was made for this model"
            );
        }
    }

    fn is_first_report(&mut self, notice: Notice) -> bool {
        let is_first_report = !self.reported.contains(&notice);
        self.reported.extend(is_first_report.then_some(notice));
        is_first_report
    }
}
