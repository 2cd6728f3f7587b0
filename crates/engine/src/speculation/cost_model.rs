//! Converts a round's time into tokens, so that the cost of drafting can be compared with its gain.

use super::step_times::StepTimes;

/// No row is free, even if timing noise makes it look so.
const MIN_ROW_COST: f64 = 0.02;
/// Rows are costed in runs of up to this many. A kernel may take rows in groups, so one row can cost far more than the
/// next.
const ROWS_AHEAD: usize = 8;

/// Exponentially weighted sums of tokens generated, and of time in units of a step without drafts.
#[derive(Default)]
pub struct Throughput {
    tokens: f64,
    steps: f64,
}

impl Throughput {
    pub fn record(&mut self, tokens: usize, steps: f64) {
        const DECAY: f64 = 0.95;
        self.tokens = DECAY * self.tokens + tokens as f64;
        self.steps = DECAY * self.steps + steps;
    }

    /// The speed relative to decoding without drafts. It starts out as `expected`.
    pub fn speedup(&self, expected: f64) -> f64 {
        const EXPECTED_STEPS: f64 = 8.0;
        ((self.tokens + EXPECTED_STEPS * expected) / (self.steps + EXPECTED_STEPS)).max(1.0)
    }
}

pub struct CostModel {
    tokens_per_second: f64,
    /// The total cost of 0, 1, 2… draft rows.
    rows: Vec<f64>,
}

impl CostModel {
    /// Costs for a step whose requests have been running at these `speedups`. With more requests a second is worth more
    /// tokens, so drafts get shorter as the batch fills.
    pub fn new(
        step_times: &StepTimes,
        speedups: impl ExactSizeIterator<Item = f64>,
        spare_rows: usize,
    ) -> Self {
        let requests = speedups.len();
        let plain = step_times.seconds(requests);
        let tokens_per_second = speedups.sum::<f64>() / plain;
        let cost = |rows: usize| {
            tokens_per_second * (step_times.seconds(requests + rows) - plain).max(0.0)
                + MIN_ROW_COST * rows as f64
        };
        Self { tokens_per_second, rows: (0..=spare_rows).map(cost).collect() }
    }

    pub fn of_seconds(&self, seconds: f64) -> f64 {
        self.tokens_per_second * seconds
    }

    /// The lowest cost per row of adding to `rows` draft rows.
    pub fn next_row(&self, rows: usize) -> f64 {
        let Some([paid, more @ ..]) = self.rows.get(rows..) else { return f64::INFINITY };
        let each = more.iter().zip(1..=ROWS_AHEAD).map(|(total, count)| (total - paid) / count as f64);
        each.fold(f64::INFINITY, f64::min).max(MIN_ROW_COST)
    }

    /// How many of the first rows, with these expected gains, give the highest gain net of cost.
    pub fn best_count(&self, values: impl Iterator<Item = f64>) -> usize {
        let mut total = 0.0;
        let mut best = (0, 0.0);
        for ((value, cost), count) in values.zip(&self.rows[1..]).zip(1..) {
            total += value;
            if total - cost > best.1 {
                best = (count, total - cost);
            }
        }
        best.0
    }
}
