//! How long a model's step takes, by its number of rows.
//!
//! The curve is flat while memory bandwidth is the limit, and then climbs. That point varies by machine, so it is
//! measured. For a size with no recent measurement the estimate is the lowest plausible one, so any size that might pay
//! off is tried, and tried again once its measurement expires.

use std::collections::BTreeMap;

/// The number of steps after which a measurement expires.
const EXPIRY_STEPS: u64 = 400;
/// A step's time is clamped to within this factor of the estimate before it is learnt from.
const OUTLIER: f64 = 1.4;

struct Measurement {
    /// Seconds, at a `level` of 1.
    cost: f64,
    count: u32,
    step: u64,
}

pub struct StepTimes {
    by_rows: BTreeMap<usize, Measurement>,
    /// A factor common to all sizes, which follows the machine's load and the context length.
    level: f64,
    steps: u64,
}

impl Default for StepTimes {
    fn default() -> Self {
        Self { by_rows: BTreeMap::new(), level: 1.0, steps: 0 }
    }
}

impl StepTimes {
    /// Longer steps are taken to cost in proportion.
    pub const MAX_ROWS: usize = 64;

    pub fn is_empty(&self) -> bool {
        self.by_rows.is_empty()
    }

    pub fn record(&mut self, rows: usize, seconds: f64) {
        let size = rows.min(Self::MAX_ROWS);
        let cost = seconds.max(1e-9) / self.level * size as f64 / rows as f64;
        self.steps += 1;
        self.by_rows.retain(|_, known| self.steps - known.step < EXPIRY_STEPS);
        let known = self.by_rows.entry(size).or_insert(Measurement { cost, count: 0, step: 0 });
        known.count = known.count.saturating_add(1);
        known.step = self.steps;
        if known.count <= 2 {
            // Interruptions only ever add time.
            known.cost = known.cost.min(cost);
        } else {
            let surprise = (cost / known.cost).clamp(1.0 / OUTLIER, OUTLIER);
            known.cost *= surprise.powf((1.0 / f64::from(known.count)).max(0.05));
            self.level *= surprise.powf(0.2);
        }
    }

    /// The estimated time of a step; 0 if nothing has been measured.
    pub fn seconds(&self, rows: usize) -> f64 {
        let cost = match self.by_rows.get(&rows) {
            None => self.lower_bound(rows).unwrap_or(0.0),
            Some(once @ Measurement { count: 1, .. }) => {
                self.lower_bound(rows).unwrap_or(once.cost).min(once.cost)
            }
            Some(known) => known.cost,
        };
        cost * self.level
    }

    /// A lower bound from the other sizes: no step is quicker than a smaller one, or quicker per row than a larger one.
    fn lower_bound(&self, rows: usize) -> Option<f64> {
        let point = |(&size, known): (&usize, &Measurement)| (size as f64, known.cost);
        let mut smaller = self.by_rows.range(..rows).map(point);
        let larger = self.by_rows.range(rows + 1..).map(point).next();
        let first = smaller.next();
        let rows = rows as f64;
        if let Some((size, cost)) = larger {
            return Some(first.map_or(0.0, |first| first.1).max(cost * rows / size));
        }
        // The curve bends upwards, so beyond the largest it is at least as steep as it was on average.
        let (first, last) = (first?, smaller.next_back().or(first)?);
        let slope = ((last.1 - first.1) / (last.0 - first.0).max(1.0)).max(0.05 * first.1 / first.0);
        Some(last.1 + slope * (rows - last.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(steps: &[(usize, f64)]) -> StepTimes {
        let mut step_times = StepTimes::default();
        steps.iter().for_each(|&(rows, seconds)| step_times.record(rows, seconds));
        step_times
    }

    #[test]
    fn prefill_and_decode_times_give_a_roofline_estimate() {
        let step_times = measured(&[(256, 64.0), (1, 1.0), (1, 1.0)]);
        assert_eq!([1, 4, 8, 32].map(|rows| step_times.seconds(rows)), [1.0, 1.0, 2.0, 8.0]);
    }

    #[test]
    fn outlier_step_time_is_ignored() {
        let mut step_times = measured(&[(32, 8.0), (1, 1.0), (1, 1.0), (4, 50.0)]);
        assert_eq!(step_times.seconds(4), 1.0);
        [1.2, 1.2, 50.0].into_iter().for_each(|seconds| step_times.record(4, seconds));
        assert!((1.2..1.5).contains(&step_times.seconds(4)));
    }

    #[test]
    fn a_slower_machine_moves_every_size_and_an_unused_size_is_forgotten() {
        let mut step_times = measured(&[[(1, 1.0), (2, 1.9)]; 20].concat());
        (0..50).for_each(|_| step_times.record(1, 2.0));
        assert!(step_times.seconds(2) > 1.6 * step_times.seconds(1));
        (0..EXPIRY_STEPS).for_each(|_| step_times.record(1, 2.0));
        assert!(step_times.seconds(2) < 1.1 * step_times.seconds(1));
    }
}
