//! Picks out each row's highest logits on all the threads, so that the sampler's one thread need not read them all.
//!
//! The threads find the highest logit in each run of tokens. The 96th highest of those is a threshold that at least 96
//! logits reach, and only the runs that have one are read again.

use std::ops::Range;

use shohin_backend::Candidate;

use crate::buffer::Buffer;
use crate::isa::Tier;
use crate::memory::Shared;
use crate::pool::Pool;
use crate::simd::{Kernel, LANES, Simd};

/// The fewest logits that are picked. It is above the usual top-k, with room for some that penalties lower.
const WANTED: usize = 96;
/// So many logits reach the threshold only if they are tied, and then sorting them would cost more than it saves.
const TOO_MANY: usize = 1024;
const RUN: usize = 64;
/// Fewer runs than this are not worth handing to another thread.
const MIN_CHUNK_RUNS: usize = 128;

/// For each row of `logits`, the highest ones, best first. It is empty for a row that must be read whole.
pub fn select(tier: Tier, pool: &mut Pool, logits: &Buffer) -> Vec<Vec<Candidate>> {
    let (rows, runs) = (logits.rows(), logits.width().div_ceil(RUN));
    let mut selected = vec![Vec::new(); rows];
    if runs < 2 * WANTED {
        return selected;
    }
    let mut maxima = vec![0.0; rows * runs];
    let shared = Shared::new(&mut maxima);
    pool.split(runs, MIN_CHUNK_RUNS.div_ceil(rows.max(1)), |own: Range<usize>| {
        for row in 0..rows {
            // SAFETY: the pool gives each run of every row to one thread.
            let maxima = unsafe { shared.part(row * runs + own.start, own.len()) };
            tier.run(RunMaxima { logits: &logits.row(row)[own.start * RUN..], maxima });
        }
    });
    let shared = Shared::new(&mut selected);
    pool.split(rows, 1, |own| {
        // SAFETY: the pool gives each row to one thread.
        for (out, row) in unsafe { shared.part(own.start, own.len()) }.iter_mut().zip(own) {
            *out = select_row(logits.row(row), &maxima[row * runs..][..runs]).unwrap_or_default();
        }
    });
    selected
}

fn select_row(logits: &[f32], maxima: &[f32]) -> Option<Vec<Candidate>> {
    // The engine takes a first logit that is not finite for an overflow, even if it is negative.
    if !logits[0].is_finite() || maxima.contains(&f32::INFINITY) {
        return None;
    }
    let threshold = *maxima.to_vec().select_nth_unstable_by(WANTED - 1, |a, b| b.total_cmp(a)).1;
    let mut best = Vec::with_capacity(2 * WANTED);
    for (index, run) in logits.chunks(RUN).enumerate().filter(|&(index, _)| maxima[index] >= threshold) {
        let high = run.iter().zip((index * RUN) as u32..).filter(|&(&logit, _)| logit >= threshold);
        best.extend(high.map(|(&logit, token)| Candidate::new(token, logit)));
        if best.len() > TOO_MANY {
            return None;
        }
    }
    best.sort_unstable();
    Some(best)
}

/// The highest logit of each run. A NaN counts as infinity.
struct RunMaxima<'a> {
    logits: &'a [f32],
    maxima: &'a mut [f32],
}

impl Kernel for RunMaxima<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (run, maximum) in self.logits.chunks(RUN).zip(self.maxima) {
            let (vectors, rest) = run.as_chunks::<LANES>();
            let mut highest = s.splat(f32::NEG_INFINITY);
            for vector in vectors {
                // `min` gives its second argument unless the first is less, and a NaN is less than nothing.
                highest = s.max(highest, s.min(s.load(vector), s.splat(f32::INFINITY)));
            }
            *maximum =
                rest.iter().fold(s.max_lane(highest), |high, logit| high.max(logit.min(f32::INFINITY)));
        }
    }
}
