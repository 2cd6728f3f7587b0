//! Choosing the next token.
//!
//! The choice is a pure function of the settings, the seed, the logits and the tokens so far. There
//! is no random stream to keep in step, so it does not matter how or how often a position is reached.

mod cuts;
mod dry;
mod kind;
mod noise;
mod overrides;
mod params;
mod plan;
mod ranking;

use std::collections::BTreeMap;

use shohin_backend::Candidate;
use shohin_text::Allowed;

use self::dry::Breakers;
pub use self::kind::SamplerKind;
use self::noise::Noise;
pub use self::overrides::Overrides;
pub use self::params::Sampling;
use self::plan::{Penalty, Plan, Step};
pub(crate) use self::ranking::best;
pub use self::ranking::{LogProbabilities, log_sum_exp};
use crate::{Token, Vocabulary};

/// The candidates among which a prediction's probability is taken.
const RIVALS: usize = 10;

/// Chooses tokens for one request.
pub struct Sampler {
    settings: Sampling,
    plan: Plan,
    breakers: Option<Breakers>,
    seed: u64,
    choice: usize,
    adjusted: Vec<f32>,
}

impl Sampler {
    /// Draws a seed if the settings have none.
    pub fn new(settings: Sampling) -> Self {
        Self {
            seed: settings.seed.unwrap_or_else(noise::fresh_seed),
            plan: Plan::new(&settings),
            settings,
            breakers: None,
            choice: 0,
            adjusted: Vec::new(),
        }
    }

    /// Lets DRY read the text of tokens. Without that, it sees no sequence breakers.
    pub fn with_vocabulary(self, vocabulary: &Vocabulary) -> Self {
        let tokenizer = vocabulary.tokenizer().ok().filter(|_| self.settings.dry_multiplier > 0.0);
        let texts = &self.settings.dry_sequence_breakers;
        Self { breakers: tokenizer.map(|tokenizer| Breakers::new(texts, tokenizer.clone())), ..self }
    }

    /// Makes it sample choice number `choice` of several under one seed.
    pub fn for_choice(self, choice: usize) -> Self {
        Self { choice, ..self }
    }

    /// The seed in use.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The token to follow `history`, which includes the prompt. The bias comes first, then
    /// [the samplers](Sampling::samplers), then the draw.
    pub fn sample(&mut self, logits: &[f32], history: &[Token]) -> Token {
        self.sample_among(logits, history, None)
    }

    /// As [`sample`](Self::sample), from the `allowed` tokens alone.
    pub fn sample_among(&mut self, logits: &[f32], history: &[Token], allowed: Option<&Allowed>) -> Token {
        let top_k = self.plan.top_k;
        let masked = allowed.map(|allowed| {
            let mut masked = self.adjust(logits, history).to_vec();
            allowed.apply(&mut masked);
            // If the bias bans every token that the grammar allows, the grammar wins.
            if masked.iter().all(|&logit| logit == f32::NEG_INFINITY) {
                masked.copy_from_slice(logits);
                allowed.apply(&mut masked);
            }
            masked
        });
        let logits = masked.as_deref().unwrap_or_else(|| self.adjust(logits, history));
        let candidates = top_k.map_or_else(|| Candidate::all(logits).collect(), |count| best(logits, count));
        self.choose(candidates, history)
    }

    /// What [`sample`](Self::sample) would choose, if the top logits are enough to tell. `best` must be sorted, best
    /// first.
    pub fn sample_from_best(&self, best: &[Candidate], history: &[Token]) -> Option<Token> {
        let top_k = self.plan.top_k?;
        let mut candidates = self.adjust_best(best.to_vec(), history)?;
        let is_enough = candidates.get(top_k - 1)? <= best.last()?;
        candidates.truncate(top_k);
        is_enough.then(|| self.choose(candidates, history))
    }

    /// Applies the bias and the plan's first penalties to a row's top logits, and sorts them again. `None` if one of the
    /// other logits could rise above them.
    fn adjust_best(&self, mut candidates: Vec<Candidate>, history: &[Token]) -> Option<Vec<Candidate>> {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, ref logit_bias, .. } =
            self.settings;
        // Each candidate is looked for among the biases, so with many the whole row is quicker.
        const MAX_BIASES: usize = 1024;
        // DRY only ever lowers a logit.
        let recent_only_lowers = repeat_penalty >= 1.0 && presence_penalty.min(frequency_penalty) >= 0.0;
        let only_lowers = (recent_only_lowers || !self.plan.penalties.contains(&Penalty::Recent))
            && logit_bias.iter().all(|&(_, bias)| bias <= 0.0);
        if logit_bias.len() > MAX_BIASES || !only_lowers {
            return None;
        }
        for candidate in &mut candidates {
            let biases = logit_bias.iter().filter(|&&(token, _)| token == candidate.token);
            *candidate = Candidate::new(
                candidate.token,
                biases.fold(candidate.logit, |logit, (_, bias)| logit + bias),
            );
        }
        for &penalty in &self.plan.penalties {
            self.penalise_candidates(penalty, &mut candidates, history);
        }
        candidates.sort_unstable();
        Some(candidates)
    }

    /// Predicts what [`sample`](Self::sample) will choose, from a drafter's logits with the same settings and noise.
    /// Also returns that token's probability among its closest rivals, which at temperature 0 is what llama.cpp
    /// compares with its p-min.
    pub(crate) fn predict(&mut self, logits: &[f32], history: &[Token]) -> (Token, f64) {
        let (count, needs_row) = (self.predicted_candidates(), self.prediction_needs_row());
        let logits = self.adjust(logits, history);
        let ranked = best(logits, count.max(RIVALS));
        let candidates = if needs_row {
            Candidate::all(logits).collect()
        } else {
            ranked.iter().copied().take(count).collect()
        };
        self.with_confidence(self.choose(candidates, history), &ranked, history.len())
    }

    /// As [`predict`](Self::predict), from the drafter's top logits, if they are enough.
    pub(crate) fn predict_from_best(&self, best: Vec<Candidate>, history: &[Token]) -> Option<(Token, f64)> {
        let ranked = self.adjust_best(best, history).filter(|_| !self.prediction_needs_row())?;
        let token = self.choose(ranked.get(..self.predicted_candidates())?.to_vec(), history);
        Some(self.with_confidence(token, &ranked, history.len()))
    }

    fn predicted_candidates(&self) -> usize {
        /// A draw from further down is not going to be predicted anyway.
        const MAX_CANDIDATES: usize = 64;
        self.plan.top_k.map_or(MAX_CANDIDATES, |count| count.min(MAX_CANDIDATES))
    }

    /// The deviation of the best few logits says nothing about that of the row.
    fn prediction_needs_row(&self) -> bool {
        self.plan.top_k.is_none() && self.plan.steps.first() == Some(&Step::TopNSigma)
    }

    fn with_confidence(&self, token: Token, ranked: &[Candidate], position: usize) -> (Token, f64) {
        let Some(&winner) = ranked.iter().find(|candidate| candidate.token == token) else {
            return (token, 0.0);
        };
        let score = |candidate| self.score(candidate, position);
        let rivals = ranked.iter().filter(|&&rival| rival != winner).take(RIVALS - 1);
        let odds_against: f64 = rivals.map(|&rival| libm::exp(score(rival) - score(winner))).sum();
        (token, if odds_against.is_nan() { 0.0 } else { 1.0 / (1.0 + odds_against) })
    }

    /// Runs the plan's steps on the candidates that its top-k left, and draws one.
    fn choose(&self, mut candidates: Vec<Candidate>, history: &[Token]) -> Token {
        /// Dividing by less could overflow, and would choose no differently.
        const MIN_TEMPERATURE: f32 = 1e-6;
        let Sampling { top_n_sigma, typical_p, xtc_probability, xtc_threshold, min_keep, .. } = self.settings;
        for &step in &self.plan.steps {
            match step {
                Step::Penalty(penalty) => self.penalise_candidates(penalty, &mut candidates, history),
                Step::TopNSigma => cuts::top_n_sigma(&mut candidates, top_n_sigma),
                Step::TopK(count) => cuts::top_k(&mut candidates, count),
                Step::Typical => cuts::typical(&mut candidates, typical_p, min_keep),
                Step::TopPMinP { top_p, min_p } => cuts::top_p_min_p(&mut candidates, top_p, min_p, min_keep),
                Step::Xtc => {
                    if Noise::coin(self.seed, self.choice, history.len()).uniform() < xtc_probability.into() {
                        cuts::exclude_top_choices(&mut candidates, xtc_threshold, min_keep);
                    }
                }
                Step::Temperature => {
                    cuts::drop_banned(&mut candidates);
                    let temperature = self.plan.temperature.max(MIN_TEMPERATURE);
                    for candidate in &mut candidates {
                        *candidate = Candidate::new(candidate.token, candidate.logit / temperature);
                    }
                }
            }
        }
        self.draw(candidates, history.len())
    }

    /// Gumbel-max sampling: the highest noisy score among the candidates is an exact draw from their softmax.
    fn draw(&self, candidates: Vec<Candidate>, position: usize) -> Token {
        let scale = self.plan.noise_scale;
        let mut winner: Option<(f64, Token)> = None;
        for candidate in candidates {
            let noise = self.noise(candidate, position);
            if winner.is_some_and(|(top, _)| noisy(candidate, scale, noise.upper_bound()) < top) {
                continue;
            }
            let score = noisy(candidate, scale, noise.gumbel());
            if winner
                .is_none_or(|(top, rival)| score.total_cmp(&top).then(rival.cmp(&candidate.token)).is_gt())
            {
                winner = Some((score, candidate.token));
            }
        }
        winner.expect("every cut leaves a candidate").1
    }

    /// The noisy score of a candidate whose logit has not been divided by the temperature.
    fn score(&self, candidate: Candidate, position: usize) -> f64 {
        noisy(candidate, self.plan.temperature, self.noise(candidate, position).gumbel())
    }

    fn noise(&self, candidate: Candidate, position: usize) -> Noise {
        Noise::new(self.seed, self.choice, position, candidate.token)
    }

    /// Applies the bias and the plan's first penalties. A drafter may have no logit for the last few tokens.
    fn adjust<'a>(&'a mut self, logits: &'a [f32], history: &[Token]) -> &'a [f32] {
        if self.plan.penalties.is_empty() && self.settings.logit_bias.is_empty() {
            return logits;
        }
        logits.clone_into(&mut self.adjusted);
        for &(token, bias) in &self.settings.logit_bias {
            if let Some(logit) = self.adjusted.get_mut(token as usize) {
                *logit += bias;
            }
        }
        for &penalty in &self.plan.penalties {
            for (token, amount) in self.amounts(penalty, history) {
                if let Some(logit) = self.adjusted.get_mut(token as usize) {
                    *logit = penalise(&self.settings, penalty, *logit, amount);
                }
            }
        }
        &self.adjusted
    }

    fn penalise_candidates(&self, penalty: Penalty, candidates: &mut [Candidate], history: &[Token]) {
        let amounts = self.amounts(penalty, history);
        for candidate in candidates {
            if let Some(&amount) = amounts.get(&candidate.token) {
                *candidate = Candidate::new(
                    candidate.token,
                    penalise(&self.settings, penalty, candidate.logit, amount),
                );
            }
        }
    }

    /// The tokens that `penalty` applies to, each with its count of recent uses or with what DRY subtracts.
    fn amounts(&self, penalty: Penalty, history: &[Token]) -> BTreeMap<Token, f32> {
        if penalty == Penalty::Dry {
            return dry::penalties(&self.settings, self.breakers.as_ref(), history);
        }
        let mut counts = BTreeMap::new();
        for &token in history.iter().rev().take(self.settings.penalty_window) {
            *counts.entry(token).or_insert(0.0) += 1.0;
        }
        counts
    }
}

fn noisy(candidate: Candidate, scale: f32, noise: f64) -> f64 {
    f64::from(candidate.logit) + f64::from(scale) * noise
}

fn penalise(settings: &Sampling, penalty: Penalty, logit: f32, amount: f32) -> f32 {
    if penalty == Penalty::Dry {
        return logit - amount;
    }
    let scaled = if logit > 0.0 { logit / settings.repeat_penalty } else { logit * settings.repeat_penalty };
    scaled - (amount * settings.frequency_penalty + settings.presence_penalty)
}

#[cfg(test)]
mod tests {
    use shohin_testkit::Random;

    use super::*;

    /// Sorts every candidate, and scores every one that is left.
    fn reference_sample(sampler: &Sampler, logits: &[f32], position: usize) -> Token {
        let Sampling { top_k, top_p, min_p, .. } = &sampler.settings;
        let mut left = Vec::from_iter(Candidate::all(logits));
        if *top_k > 0 {
            left.sort();
            left.truncate(*top_k);
        }
        let top = left.iter().min().unwrap().logit;
        let weight = |candidate: &Candidate| f64::from(libm::expf(candidate.logit - top));
        let wanted = f64::from(*top_p) * left.iter().map(weight).sum::<f64>();
        let mut mass = 0.0;
        left.sort();
        left.retain(|candidate| {
            let is_needed = *top_p == 1.0 || mass < wanted;
            mass += weight(candidate);
            is_needed && candidate.logit >= top + libm::logf(*min_p)
        });
        let scores = left.iter().map(|&candidate| (sampler.score(candidate, position), candidate.token));
        scores.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1))).unwrap().1
    }

    #[test]
    fn sampler_matches_the_full_sort_reference() {
        let mut random = Random::new(1);
        let history = [0; 300];
        for position in 0..history.len() {
            let settings = Sampling {
                temperature: random.between(0.1, 3.0),
                top_k: [0, 0, 40, 700][random.below(4)],
                top_p: [1.0, 0.5, 0.99][random.below(3)],
                min_p: [0.0, 0.0, 0.05][random.below(3)],
                seed: Some(2),
                ..Sampling::default()
            };
            // Coarse, so that there are ties.
            let spread = [1.0, 4.0, 20.0][random.below(3)];
            let mut logits =
                Vec::from_iter(random.floats(5000, -spread, spread).iter().map(|x| (x * 8.0).round() / 8.0));
            logits[..random.below(4900)].fill(f32::NEG_INFINITY);
            let mut sampler = Sampler::new(settings);
            assert_eq!(
                sampler.sample(&logits, &history[..position]),
                reference_sample(&sampler, &logits, position)
            );
        }
    }
}
