//! Measures the two ceilings on inference: reading the weights, and multiplying them.

use std::ops::Range;
use std::time::Instant;

use shohin_backend::Limits;

use crate::Kernel;
use crate::device::Id;
use crate::queue::{Queue, UNUSED, sweep};

/// Work is doubled until it takes this long, which hides the cost of a submission.
const LEAST_SECONDS: f64 = 0.02;
const ROUNDS: usize = 256;
/// Those of `probe.wgsl`.
const CHAINS: usize = 8;

/// `weights` are words of some slabs.
pub fn measure(queue: &mut Queue, mut weights: Vec<(Id, Range<usize>)>, uses_tensor_cores: bool) -> Limits {
    // Neighbours are read as one, as the CPU reads them.
    weights.sort_by_key(|(id, words)| (*id, words.start));
    weights.dedup_by(|(id, next), (same, words)| {
        id == same && next.start == words.end && std::mem::replace(&mut words.end, next.end) > 0
    });
    let bytes_per_second = rate(queue, |queue, times| {
        for (id, words) in weights.iter().cycle().take(times * weights.len()) {
            let (groups, stride) = sweep(Kernel::Probe, words.len().div_ceil(16));
            queue.launch(
                Kernel::Probe,
                [groups, 1, 1],
                &[*id, UNUSED[0]],
                &[words.start / 4, words.len() / 4, stride, 0],
            );
        }
        times * weights.iter().map(|(_, words)| 4 * words.len()).sum::<usize>()
    });
    // An instruction's share for each thread: 16 x 8 x 32 over a warp, or four of four bytes.
    let (kernel, per_round) =
        if uses_tensor_cores { (Kernel::TensorProbe, 128) } else { (Kernel::Probe, 16) };
    let multiply_adds_per_second = rate(queue, |queue, times| {
        queue.launch(
            kernel,
            [times.min(1024), times.div_ceil(1024), 1],
            &[UNUSED[1], UNUSED[0]],
            &[0, 0, 0, ROUNDS],
        );
        times * kernel.threads() * ROUNDS * CHAINS * per_round
    });
    Limits { bytes_per_second, multiply_adds_per_second }
}

/// How much `work` does in a second. It is told how much to queue, and says how much that is.
fn rate(queue: &mut Queue, work: impl Fn(&mut Queue, usize) -> usize) -> f64 {
    let mut time = |times: usize| {
        let (done, start) = (work(queue, times), Instant::now());
        queue.flush().ok().filter(|()| done > 0).map(|()| (done as f64, start.elapsed().as_secs_f64()))
    };
    // The first run compiles the kernel.
    time(1);
    let trials = (0..).map_while(|doublings| time(1 << doublings));
    trials
        .into_iter()
        .find(|&(_, seconds)| seconds >= LEAST_SECONDS)
        .map_or(0.0, |(done, seconds)| done / seconds)
}
