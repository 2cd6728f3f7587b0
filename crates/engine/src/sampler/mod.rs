//! Choosing the next token.
//!
//! The choice is a pure function of the settings, the seed, the logits and the tokens so far. There
//! is no random stream to keep in step, so it does not matter how or how often a position is reached.

mod noise;
mod overrides;
mod ranking;
mod settings;

use std::collections::BTreeMap;

use shohin_backend::Candidate;
use shohin_text::Allowed;

use self::noise::Noise;
pub use self::overrides::Overrides;
pub(crate) use self::ranking::best;
pub use self::ranking::{LogProbabilities, log_sum_exp};
pub use self::settings::Sampling;
use crate::Token;

/// Chooses tokens for one request.
pub struct Sampler {
    settings: Sampling,
    seed: u64,
    choice: usize,
    adjusted: Vec<f32>,
}

impl Sampler {
    /// Draws a seed if the settings have none.
    pub fn new(settings: Sampling) -> Self {
        Self {
            seed: settings.seed.unwrap_or_else(noise::fresh_seed),
            settings,
            choice: 0,
            adjusted: Vec::new(),
        }
    }

    /// For another of several answers under one seed.
    pub fn for_choice(self, choice: usize) -> Self {
        Self { choice, ..self }
    }

    /// The seed in use.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The token to follow `history`, which includes the prompt. The steps are in llama.cpp's order:
    /// bias, penalties, top-k, top-p, min-p, and only then the temperature.
    pub fn sample(&mut self, logits: &[f32], history: &[Token]) -> Token {
        self.sample_among(logits, history, None)
    }

    /// As [`sample`](Self::sample), from the `allowed` tokens alone.
    pub fn sample_among(&mut self, logits: &[f32], history: &[Token], allowed: Option<&Allowed>) -> Token {
        let count = self.top_k();
        let masked = allowed.map(|allowed| {
            let mut masked = self.adjust(logits, history).to_vec();
            allowed.apply(&mut masked);
            // A grammar goes before a bias that bans all it allows.
            if masked.iter().all(|&logit| logit == f32::NEG_INFINITY) {
                masked.copy_from_slice(logits);
                allowed.apply(&mut masked);
            }
            masked
        });
        let logits = masked.as_deref().unwrap_or_else(|| self.adjust(logits, history));
        let candidates = if count == 0 { Candidate::all(logits).collect() } else { best(logits, count) };
        self.draw(candidates, history.len()).token
    }

    /// What [`sample`](Self::sample) would choose, if the `best` of the logits are enough to tell. They are in order, and all
    /// the others are lower.
    pub fn sample_from_best(&self, best: &[Candidate], history: &[Token]) -> Option<Token> {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, ref logit_bias, .. } =
            self.settings;
        let only_lowers = repeat_penalty >= 1.0
            && presence_penalty.min(frequency_penalty) >= 0.0
            && logit_bias.iter().all(|&(_, bias)| bias <= 0.0);
        let (counts, mut candidates) = (self.recent_counts(history), best.to_vec());
        for candidate in &mut candidates {
            let biases = logit_bias.iter().filter(|&&(token, _)| token == candidate.token);
            let biased = biases.fold(candidate.logit, |logit, (_, bias)| logit + bias);
            let logit =
                counts.get(&candidate.token).map_or(biased, |&count| penalise(&self.settings, biased, count));
            *candidate = Candidate::new(candidate.token, logit);
        }
        candidates.sort_unstable();
        let is_enough =
            only_lowers && candidates.get(self.top_k().checked_sub(1)?)?.logit >= best.last()?.logit;
        candidates.truncate(self.top_k());
        is_enough.then(|| self.draw(candidates, history.len()).token)
    }

    /// 0 for all.
    fn top_k(&self) -> usize {
        if self.settings.temperature == 0.0 { 1 } else { self.settings.top_k }
    }

    /// What [`sample`](Self::sample) will choose, going by a drafter's logits under the same settings and
    /// the same noise, and how far that token leads its closest rivals, as a probability. At temperature 0
    /// this is what llama.cpp compares with its p-min.
    pub(crate) fn predict(&mut self, logits: &[f32], history: &[Token]) -> (Token, f64) {
        const RIVALS: usize = 10;
        /// A draw from further down is not going to be predicted anyway.
        const MOST_CANDIDATES: usize = 64;
        let count = match self.top_k() {
            count @ 1..MOST_CANDIDATES => count,
            _ => MOST_CANDIDATES,
        };
        let ranked = best(self.adjust(logits, history), count.max(RIVALS));
        let winner = self.draw(ranked.iter().copied().take(count).collect(), history.len());
        let score = |candidate| self.score(candidate, history.len());
        let rivals = ranked.iter().filter(|&&rival| rival != winner).take(RIVALS - 1);
        let odds_against: f64 = rivals.map(|&rival| libm::exp(score(rival) - score(winner))).sum();
        (winner.token, if odds_against.is_nan() { 0.0 } else { 1.0 / (1.0 + odds_against) })
    }

    /// The highest score among those that survive the cuts is an exact draw from their softmax.
    fn draw(&self, mut candidates: Vec<Candidate>, position: usize) -> Candidate {
        cut(&mut candidates, self.settings.top_p, self.settings.min_p);
        let mut winner: Option<(f64, Candidate)> = None;
        for candidate in candidates {
            let noise = self.noise(candidate, position);
            if winner.is_some_and(|(top, _)| self.noisy(candidate, noise.ceiling()) < top) {
                continue;
            }
            let score = self.noisy(candidate, noise.gumbel());
            if winner.is_none_or(|(top, rival)| {
                score.total_cmp(&top).then(rival.token.cmp(&candidate.token)).is_gt()
            }) {
                winner = Some((score, candidate));
            }
        }
        winner.expect("the best candidate survives every cut").1
    }

    fn score(&self, candidate: Candidate, position: usize) -> f64 {
        self.noisy(candidate, self.noise(candidate, position).gumbel())
    }

    fn noise(&self, candidate: Candidate, position: usize) -> Noise {
        Noise::new(self.seed, self.choice, position, candidate.token)
    }

    /// The logit, plus noise in proportion to the temperature.
    fn noisy(&self, candidate: Candidate, noise: f64) -> f64 {
        f64::from(candidate.logit) + f64::from(self.settings.temperature) * noise
    }

    /// Applies the bias and the penalties. A drafter may have no logit for the last few tokens.
    fn adjust<'a>(&'a mut self, logits: &'a [f32], history: &[Token]) -> &'a [f32] {
        let counts = self.recent_counts(history);
        if counts.is_empty() && self.settings.logit_bias.is_empty() {
            return logits;
        }
        logits.clone_into(&mut self.adjusted);
        for &(token, bias) in &self.settings.logit_bias {
            if let Some(logit) = self.adjusted.get_mut(token as usize) {
                *logit += bias;
            }
        }
        for (token, count) in counts {
            if let Some(logit) = self.adjusted.get_mut(token as usize) {
                *logit = penalise(&self.settings, *logit, count);
            }
        }
        &self.adjusted
    }

    /// How often each token that is to be penalised has occurred.
    fn recent_counts(&self, history: &[Token]) -> BTreeMap<Token, f32> {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, penalty_window, .. } =
            self.settings;
        let penalises = (repeat_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0);
        let mut counts = BTreeMap::new();
        for &token in history.iter().rev().take(if penalises { penalty_window } else { 0 }) {
            *counts.entry(token).or_insert(0.0) += 1.0;
        }
        counts
    }
}

fn penalise(settings: &Sampling, logit: f32, count: f32) -> f32 {
    let scaled = if logit > 0.0 { logit / settings.repeat_penalty } else { logit * settings.repeat_penalty };
    scaled - (count * settings.frequency_penalty + settings.presence_penalty)
}

/// Top-p and min-p. Each keeps some number of the best candidates, so min-p can go first and spare
/// the sort, as long as top-p still measures against the mass of them all.
fn cut(candidates: &mut Vec<Candidate>, top_p: f32, min_p: f32) {
    const FIRST_SORTED: usize = 256;
    let Some(&top) = candidates.iter().min() else { return };
    let weight = |candidate: &Candidate| f64::from(libm::expf(candidate.logit - top.logit));
    let wanted_mass = (top_p < 1.0).then(|| f64::from(top_p) * candidates.iter().map(weight).sum::<f64>());

    let floor = top.logit + libm::logf(min_p);
    candidates.retain(|candidate| candidate.logit >= floor || candidate.token == top.token);
    let Some(wanted_mass) = wanted_mass else { return };
    // The mass is most often in the first few, so they are sorted in runs of growing length.
    let (mut sorted, mut mass) = (0, 0.0);
    while sorted < candidates.len() {
        let rest = &mut candidates[sorted..];
        let len = rest.len().min(FIRST_SORTED + 8 * sorted);
        rest.select_nth_unstable(len - 1);
        rest[..len].sort_unstable();
        let last = rest[..len].iter().position(|candidate| {
            mass += weight(candidate);
            mass >= wanted_mass
        });
        if let Some(last) = last {
            return candidates.truncate(sorted + last + 1);
        }
        sorted += len;
    }
}

#[cfg(test)]
mod tests {
    use shohin_testkit::Random;

    use super::*;

    /// Sorts every candidate, and scores every one that is left.
    fn plain_sample(sampler: &Sampler, logits: &[f32], position: usize) -> Token {
        let (Sampling { top_k, top_p, min_p, .. }, mut left) =
            (&sampler.settings, Vec::from_iter(Candidate::all(logits)));
        if *top_k > 0 {
            left.sort();
            left.truncate(*top_k);
        }
        let top = left.iter().min().unwrap().logit;
        let weight = |candidate: &Candidate| f64::from(libm::expf(candidate.logit - top));
        let (wanted, mut mass) = (f64::from(*top_p) * left.iter().map(weight).sum::<f64>(), 0.0);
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
    fn the_short_cuts_change_no_draw() {
        let (mut random, history) = (Random::new(1), [0; 300]);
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
                plain_sample(&sampler, &logits, position)
            );
        }
    }
}
