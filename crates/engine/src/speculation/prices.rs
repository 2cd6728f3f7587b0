//! What time costs in one round, in tokens.

use super::costs::Costs;

/// No row is quite free, whatever noise makes of its time.
const LEAST_ROW_PRICE: f64 = 0.02;
/// A row may look dear and the next few cheap, where a kernel takes rows in fixed numbers.
const ROWS_AHEAD: usize = 8;

/// Tokens got, and time spent in units of a plain step, each fading with every round.
#[derive(Default)]
pub struct Pace {
    tokens: f64,
    steps: f64,
}

impl Pace {
    pub fn note(&mut self, tokens: usize, steps: f64) {
        const FADE: f64 = 0.95;
        (self.tokens, self.steps) = (FADE * self.tokens + tokens as f64, FADE * self.steps + steps);
    }

    /// Over plain decoding. It starts out as `expected`.
    pub fn speedup(&self, expected: f64) -> f64 {
        const EXPECTED_STEPS: f64 = 8.0;
        ((self.tokens + EXPECTED_STEPS * expected) / (self.steps + EXPECTED_STEPS)).max(1.0)
    }
}

pub struct Prices {
    tokens_per_second: f64,
    /// Of 0, 1, 2… drafted rows together.
    rows: Vec<f64>,
}

impl Prices {
    /// For a step of requests that have been running at these `speedups`. The more there are, the more
    /// tokens a second is worth, which is how drafts give way as the batch fills.
    pub fn new(costs: &Costs, speedups: impl ExactSizeIterator<Item = f64>, spare_rows: usize) -> Self {
        let requests = speedups.len();
        let plain = costs.seconds(requests);
        let tokens_per_second = speedups.sum::<f64>() / plain;
        let price = |rows: usize| {
            tokens_per_second * (costs.seconds(requests + rows) - plain).max(0.0)
                + LEAST_ROW_PRICE * rows as f64
        };
        Self { tokens_per_second, rows: (0..=spare_rows).map(price).collect() }
    }

    pub fn of_seconds(&self, seconds: f64) -> f64 {
        self.tokens_per_second * seconds
    }

    /// The least that one more row can be had for, after so many.
    pub fn next_row(&self, rows: usize) -> f64 {
        let Some([paid, more @ ..]) = self.rows.get(rows..) else { return f64::INFINITY };
        let each = more.iter().zip(1..=ROWS_AHEAD).map(|(total, count)| (total - paid) / count as f64);
        each.fold(f64::INFINITY, f64::min).max(LEAST_ROW_PRICE)
    }

    /// How many of the first rows, with these values, leave the most once they are paid for.
    pub fn best_count(&self, values: impl Iterator<Item = f64>) -> usize {
        let (mut total, mut best) = (0.0, (0, 0.0));
        for ((value, price), count) in values.zip(&self.rows[1..]).zip(1..) {
            total += value;
            if total - price > best.1 {
                best = (count, total - price);
            }
        }
        best.0
    }
}
