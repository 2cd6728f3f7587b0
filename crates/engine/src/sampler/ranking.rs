//! The likeliest tokens of a row of logits, and their probabilities.

use std::collections::BinaryHeap;

use shohin_backend::Candidate;

use crate::Token;

/// The `count` best candidates, best first.
pub fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    let mut candidates = Candidate::all(logits);
    let mut kept: BinaryHeap<_> = candidates.by_ref().take(count).collect();
    while let Some(mut worst) = kept.peek_mut() {
        let bar = worst.logit;
        let Some(better) = candidates.find(|candidate| candidate.logit > bar) else { break };
        *worst = better;
    }
    kept.into_sorted_vec()
}

/// What to subtract from a logit to make it a log-probability.
pub fn log_sum_exp(logits: &[f32]) -> f64 {
    let top = logits.iter().fold(f32::NEG_INFINITY, |top, &logit| if logit > top { logit } else { top });
    f64::from(top) + libm::log(logits.iter().map(|logit| f64::from(libm::expf(logit - top))).sum())
}

/// The model's own log-probabilities at one position, before any sampling setting.
#[derive(Clone, Debug, PartialEq)]
pub struct LogProbabilities {
    /// That of the token which was chosen.
    pub chosen: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(Token, f32)>,
}

impl LogProbabilities {
    pub(crate) fn new(logits: &[f32], chosen: Token, top_count: usize) -> Self {
        let normaliser = log_sum_exp(logits);
        let of = |token: Token| (f64::from(logits[token as usize]) - normaliser) as f32;
        Self {
            chosen: of(chosen),
            top: best(logits, top_count).iter().map(|top| (top.token, of(top.token))).collect(),
        }
    }
}
