//! How long a model's step takes, by its number of rows.
//!
//! The curve is flat while reading the weights is the limit and then climbs, at a point that varies by
//! machine, so it is measured and not assumed. Where it has not been measured lately, the estimate is the
//! lowest that is plausible. Whatever might pay is therefore tried, and tried again when it is forgotten.

use std::collections::BTreeMap;

/// Steps after which a measurement is forgotten.
const MEMORY_STEPS: u64 = 400;
/// No one step moves an estimate as if it were further out than this factor.
const OUTLIER: f64 = 1.4;

struct Measurement {
    /// Seconds, at a `level` of 1.
    cost: f64,
    count: u32,
    step: u64,
}

pub struct Costs {
    by_rows: BTreeMap<usize, Measurement>,
    /// What all sizes have in common: the load on the machine, and the length of the context.
    level: f64,
    steps: u64,
}

impl Default for Costs {
    fn default() -> Self {
        Self { by_rows: BTreeMap::new(), level: 1.0, steps: 0 }
    }
}

impl Costs {
    /// Longer steps are taken to cost in proportion.
    pub const MAX_ROWS: usize = 64;

    pub fn is_empty(&self) -> bool {
        self.by_rows.is_empty()
    }

    pub fn note(&mut self, rows: usize, seconds: f64) {
        let size = rows.min(Self::MAX_ROWS);
        let cost = seconds.max(1e-9) / self.level * size as f64 / rows as f64;
        self.steps += 1;
        self.by_rows.retain(|_, known| self.steps - known.step < MEMORY_STEPS);
        let known = self.by_rows.entry(size).or_insert(Measurement { cost, count: 0, step: 0 });
        (known.count, known.step) = (known.count.saturating_add(1), self.steps);
        if known.count <= 2 {
            // Interruptions only ever add time.
            known.cost = known.cost.min(cost);
        } else {
            let surprise = (cost / known.cost).clamp(1.0 / OUTLIER, OUTLIER);
            known.cost *= surprise.powf((1.0 / f64::from(known.count)).max(0.05));
            self.level *= surprise.powf(0.2);
        }
    }

    /// 0 if nothing has been measured.
    pub fn seconds(&self, rows: usize) -> f64 {
        let cost = match self.by_rows.get(&rows) {
            None => self.least_plausible(rows).unwrap_or(0.0),
            Some(once @ Measurement { count: 1, .. }) => {
                self.least_plausible(rows).unwrap_or(once.cost).min(once.cost)
            }
            Some(known) => known.cost,
        };
        cost * self.level
    }

    /// From the other sizes: no step is quicker than a smaller one, or quicker by the row than a larger.
    fn least_plausible(&self, rows: usize) -> Option<f64> {
        let point = |(&size, known): (&usize, &Measurement)| (size as f64, known.cost);
        let (mut smaller, larger) =
            (self.by_rows.range(..rows).map(point), self.by_rows.range(rows + 1..).map(point).next());
        let (first, rows) = (smaller.next(), rows as f64);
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

    fn measured(steps: &[(usize, f64)]) -> Costs {
        let mut costs = Costs::default();
        steps.iter().for_each(|&(rows, seconds)| costs.note(rows, seconds));
        costs
    }

    #[test]
    fn a_prompt_and_a_token_give_the_roofline() {
        let costs = measured(&[(256, 64.0), (1, 1.0), (1, 1.0)]);
        assert_eq!([1, 4, 8, 32].map(|rows| costs.seconds(rows)), [1.0, 1.0, 2.0, 8.0]);
    }

    #[test]
    fn an_interrupted_step_is_not_believed() {
        let mut costs = measured(&[(32, 8.0), (1, 1.0), (1, 1.0), (4, 50.0)]);
        assert_eq!(costs.seconds(4), 1.0);
        [1.2, 1.2, 50.0].into_iter().for_each(|seconds| costs.note(4, seconds));
        assert!((1.2..1.5).contains(&costs.seconds(4)));
    }

    #[test]
    fn a_slower_machine_moves_every_size_and_an_unused_size_is_forgotten() {
        let mut costs = measured(&[[(1, 1.0), (2, 1.9)]; 20].concat());
        (0..50).for_each(|_| costs.note(1, 2.0));
        assert!(costs.seconds(2) > 1.6 * costs.seconds(1));
        (0..MEMORY_STEPS).for_each(|_| costs.note(1, 2.0));
        assert!(costs.seconds(2) < 1.1 * costs.seconds(1));
    }
}
