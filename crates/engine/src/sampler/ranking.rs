//! The likeliest tokens of a row of logits, and their probabilities.

use std::array::from_fn;
use std::collections::BinaryHeap;

use shohin_backend::Candidate;

use crate::Token;

/// The `count` best candidates, best first.
pub fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    /// Most chunks of this size have no logit above the worst one kept, which a vectorised comparison finds quickly.
    const RUN: usize = 32;
    let (first, rest) = logits.split_at(count.min(logits.len()));
    let mut kept: BinaryHeap<_> = Candidate::all(first).collect();
    for (run, start) in rest.chunks(RUN).zip((first.len() as Token..).step_by(RUN)) {
        let Some(&Candidate { logit: threshold, .. }) = kept.peek() else { break };
        if run.iter().fold(false, |found, &logit| found | (logit > threshold)) {
            for (&logit, token) in run.iter().zip(start..) {
                if let Some(mut worst) = kept.peek_mut().filter(|worst| logit > worst.logit) {
                    *worst = Candidate::new(token, logit);
                }
            }
        }
    }
    kept.into_sorted_vec()
}

/// What to subtract from a logit to make it a log-probability. The sum has one order, whatever a compiler makes of the lanes.
pub fn log_sum_exp(logits: &[f32]) -> f64 {
    const LANES: usize = 16;
    /// The number of terms summed in f32 before widening to f64.
    const RUN: usize = 16;
    let (whole, rest) = logits.as_chunks::<LANES>();
    let larger = |top: f32, logit: f32| if logit > top { logit } else { top };
    let tops = whole
        .iter()
        .fold([f32::NEG_INFINITY; LANES], |tops, lanes| from_fn(|lane| larger(tops[lane], lanes[lane])));
    let top = tops.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger);
    let add = |sums: [f32; LANES], lanes: &[f32; LANES]| {
        from_fn(|lane| sums[lane] + exp_nonpositive(lanes[lane] - top))
    };
    let sums = whole.chunks(RUN).flat_map(|run| run.iter().fold([0.0; LANES], add));
    f64::from(top)
        + libm::log(sums.chain(rest.iter().map(|logit| exp_nonpositive(logit - top))).map(f64::from).sum())
}

/// `exp` of a number that is at most 0, with no branch, so that it is vectorised. It bottoms out near 1e-35.
#[inline(always)]
fn exp_nonpositive(exponent: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// `ln 2` in two parts. The first has few enough digits to be multiplied exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let exponent = if exponent < -80.0 { -80.0 } else { exponent };
    let shifted = exponent * std::f32::consts::LOG2_E + ROUNDER;
    let rest = exponent - (shifted - ROUNDER) * LN_2[0] - (shifted - ROUNDER) * LN_2[1];
    let series = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .into_iter()
        .fold(1.0 / 720.0, |sum, factorial: f32| sum * rest + 1.0 / factorial);
    series * f32::from_bits((shifted.to_bits() << 23).wrapping_add(1f32.to_bits()))
}

/// The model's own log-probabilities at one position, before any sampling setting.
#[derive(Clone, Debug, PartialEq)]
pub struct LogProbabilities {
    /// The log-probability of the chosen token.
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
