//! Speculative decoding: proposes draft tokens for the model to verify, and decides how many are worth verifying.
//!
//! Time is converted to tokens at the rate that the requests have been getting. A drafter's step or a draft row is run
//! only if it is expected to add more tokens than its measured time costs. Drafts never affect the output, so a bad
//! decision costs only time.

mod acceptance;
mod attached;
mod cost_model;
mod draft;
mod draft_model;
mod lookup;
mod policy;
mod proposer;
mod shortlist;
mod step_times;
mod vocabulary_check;

use std::time::Duration;

use self::attached::AttachedProposer;
use self::cost_model::{CostModel, Throughput};
use self::draft::Position;
pub use self::draft::{Draft, DraftLimits, DraftState};
use self::draft_model::DraftModelProposer;
use self::lookup::NgramLookup;
use self::policy::{DrafterPolicy, RoundCosts};
pub use self::proposer::{FreeMemory, StepContext};
use self::step_times::StepTimes;
pub use self::vocabulary_check::check_drafter_vocabulary;
use crate::{Clock, Model, ModelInfo, Scope, Token};

/// The sources of draft tokens, besides any drafter [attached](ModelInfo::drafter) to the model.
#[derive(Default)]
pub struct Drafters {
    /// Whether to look for the latest tokens earlier in the request, and propose what followed.
    pub lookup: bool,
    /// How many tokens of earlier requests the lookup keeps and searches, for each owner.
    pub lookup_history: usize,
    /// A smaller model with [the same tokens](check_drafter_vocabulary) and the same context. It takes the
    /// place of an attached one.
    pub model: Option<Box<dyn Model>>,
    /// What the front end calls the limit on KV memory. The log names it if that model's KV does not fit.
    pub memory_setting: Option<&'static str>,
}

pub struct Speculator {
    lookup: Option<NgramLookup>,
    policy: Option<DrafterPolicy>,
    step_times: StepTimes,
    /// Averaged over all requests, as the starting estimate for a new one.
    throughput: Throughput,
    step_rows: usize,
    memory_setting: &'static str,
    end_tokens: Vec<Token>,
    clock: Clock,
    round: Option<Round>,
    /// The last step's time, drafting included, relative to a step without drafts. `None` if it drafted nothing.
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
        let small = drafters
            .model
            .map(|model| DrafterPolicy::new(DraftModelProposer::new(model, target), clock.clone()));
        let attached = || {
            Some(DrafterPolicy::new(AttachedProposer::new(target.drafter.as_ref()?, target), clock.clone()))
        };
        Self {
            lookup: drafters.lookup.then(|| NgramLookup::new(drafters.lookup_history)),
            policy: small.or_else(attached),
            step_times: StepTimes::default(),
            throughput: Throughput::default(),
            step_rows: target.logit_rows.min(StepTimes::MAX_ROWS),
            memory_setting: drafters.memory_setting.unwrap_or("the limit on KV memory"),
            end_tokens: end_tokens.to_vec(),
            clock,
            round: None,
            slowdown: None,
        }
    }

    pub fn draft_model(&mut self) -> Option<&mut dyn Model> {
        self.policy.as_mut()?.proposer.model()
    }

    pub fn has_drafters(&self) -> bool {
        self.lookup.is_some() || self.policy.is_some()
    }

    /// Extends each draft by the tokens that are worth verifying.
    pub fn draft(&mut self, drafts: &mut [Draft<'_>], mut context: StepContext<'_>, free_memory: FreeMemory) {
        let spare_rows = self.step_rows.saturating_sub(drafts.len());
        let share = spare_rows / drafts.len();
        let can_draft = |draft: &Draft<'_>| spare_rows > 0 && draft.can_begin(share);
        if !self.has_drafters() || self.step_times.is_empty() || !drafts.iter().any(can_draft) {
            return;
        }
        if let Some(policy) = &mut self.policy {
            policy.set_free_memory(&free_memory);
        }
        let speedups =
            drafts.iter().map(|draft| draft.state.throughput.speedup(self.throughput.speedup(1.0)));
        let cost_model = CostModel::new(&self.step_times, speedups, spare_rows);
        let start = self.clock.now();
        let requests = drafts.len();
        self.round = Some(Round { start, requests, plain_seconds: self.step_times.seconds(requests) });

        let mut open: Vec<_> = drafts.iter_mut().filter(|draft| can_draft(draft)).collect();
        let mut rows = 0;
        while !open.is_empty() && rows < spare_rows {
            rows += open.len();
            self.extend_drafts(&mut open, &cost_model, rows, &mut context);
            let next_row = cost_model.next_row(rows);
            open.retain(|draft| draft.is_worth_extending(next_row));
        }
        keep_best_rows(drafts, &cost_model);
    }

    /// Adds a position to each draft, which would bring the step to `rows` drafted rows.
    fn extend_drafts(
        &mut self,
        drafts: &mut [&mut Draft<'_>],
        cost_model: &CostModel,
        rows: usize,
        context: &mut StepContext<'_>,
    ) {
        let mut free = Vec::new();
        for draft in drafts {
            match draft.forced() {
                None => free.push(&mut **draft),
                forced => draft.push(forced, None, None, &self.end_tokens),
            }
        }
        let paid_rows = rows - free.len();
        let drafts = &mut free[..];
        let look_up = |draft: &&mut Draft<'_>| self.lookup.as_ref()?.propose(draft.scope, draft.tokens);
        let from_lookup: Vec<_> = drafts.iter().map(look_up).collect();
        let from_model = match &mut self.policy {
            Some(policy) if !drafts.is_empty() => {
                let round = RoundCosts { step_times: &self.step_times, cost_model, rows: paid_rows };
                policy.propose_if_worthwhile(drafts, &from_lookup, &round, context)
            }
            _ => vec![None; drafts.len()],
        };
        for ((draft, from_lookup), from_model) in drafts.iter_mut().zip(from_lookup).zip(from_model) {
            draft.push(None, from_lookup, from_model, &self.end_tokens);
        }
    }

    /// Records a finished request. `cached` is the number of its tokens that came from the cache.
    pub fn record_request(&mut self, scope: Scope, tokens: &[Token], cached: usize) {
        if let Some(lookup) = &mut self.lookup {
            lookup.add_to_history(scope, tokens, cached);
        }
    }

    /// Records the time of a step of the model, with or without drafts.
    pub fn record_step(&mut self, rows: usize, seconds: f64) {
        self.step_times.record(rows, seconds);
        let round = self.round.take();
        self.slowdown =
            round.as_ref().map(|round| self.clock.seconds_since(round.start) / round.plain_seconds);
        if let Some((policy, round)) = self.policy.as_mut().zip(round) {
            policy.record_round(seconds, round.requests, self.memory_setting);
        }
    }

    /// Scores a request's proposals against the last `new` of its `tokens`. Those are the accepted drafts and the sampled token, so a
    /// drafter's acceptance is learnt even while none of its proposals gets a row.
    pub fn learn(&mut self, state: &mut DraftState, tokens: &[Token], new: usize) {
        let positions = state.end_round();
        if let Some(steps) = self.slowdown.filter(|_| !positions.is_empty()) {
            state.throughput.record(new, steps);
            self.throughput.record(new, steps);
        }
        for (Position { from_lookup, from_model, token, .. }, at) in
            positions.into_iter().zip(tokens.len() - new..tokens.len())
        {
            let history = &tokens[..at];
            let actual = tokens[at];
            if let Some((lookup, proposal)) = self.lookup.as_mut().zip(from_lookup) {
                lookup.acceptance.learn(proposal, actual);
            }
            if let Some((policy, proposal)) = self.policy.as_mut().zip(from_model) {
                policy.learn(proposal, history, actual);
            }
            // The later proposals assumed that this one was right.
            if token != Some(actual) {
                break;
            }
        }
    }
}

/// Truncates the drafts to the set of rows with the highest expected gain net of cost.
fn keep_best_rows(drafts: &mut [Draft<'_>], cost_model: &CostModel) {
    let mut rows: Vec<(f64, usize)> = Vec::new();
    for (index, draft) in drafts.iter().enumerate().filter(|(_, draft)| !draft.is_too_short()) {
        rows.extend(draft.row_values().map(|value| (value, index)));
    }
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut lengths = vec![0; drafts.len()];
    for &(_, index) in &rows[..cost_model.best_count(rows.iter().map(|row| row.0))] {
        lengths[index] += 1;
    }
    drafts.iter_mut().zip(lengths).for_each(|(draft, len)| draft.shorten(len));
}
