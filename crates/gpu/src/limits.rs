//! Measures memory bandwidth and int8 throughput, which bound the speed of inference.

use std::ops::Range;
use std::time::Instant;

use shohin_backend::Limits;

use crate::Kernel;
use crate::device::Id;
use crate::queue::{Queue, UNUSED, grid_stride};

/// Work is doubled until it takes this long, which hides the cost of a submission.
const MIN_SECONDS: f64 = 0.02;
const ROUNDS: usize = 256;
/// The independent sums in each thread of `probe.wgsl`.
const CHAINS: usize = 8;

/// `weights` are the regions to stream for the bandwidth test.
pub fn measure(queue: &mut Queue, mut weights: Vec<(Id, Range<usize>)>, uses_tensor_cores: bool) -> Limits {
    // Merge adjacent regions, so that the reads are long streams as on the CPU.
    weights.sort_by_key(|(id, words)| (*id, words.start));
    weights.dedup_by(|(id, next), (same, words)| {
        id == same && next.start == words.end && std::mem::replace(&mut words.end, next.end) > 0
    });
    let bytes_per_second = rate(queue, |queue, times| {
        for (id, words) in weights.iter().cycle().take(times * weights.len()) {
            let (groups, stride) = grid_stride(Kernel::Probe, words.len().div_ceil(16));
            queue.launch(
                Kernel::Probe,
                [groups, 1, 1],
                &[*id, UNUSED[0]],
                &[words.start / 4, words.len() / 4, stride, 0],
            );
        }
        times * weights.iter().map(|(_, words)| 4 * words.len()).sum::<usize>()
    });
    // Multiply-adds per thread and round: a 16 x 8 x 32 product over a warp, or four 4-byte dot products.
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

/// Units of work per second. `work` queues the given number of repetitions, and returns the units that makes.
fn rate(queue: &mut Queue, work: impl Fn(&mut Queue, usize) -> usize) -> f64 {
    let mut time = |times: usize| {
        let done = work(queue, times);
        let start = Instant::now();
        queue.flush().ok().filter(|()| done > 0).map(|()| (done as f64, start.elapsed().as_secs_f64()))
    };
    // The first run compiles the kernel.
    time(1);
    let trials = (0..).map_while(|doublings| time(1 << doublings));
    trials
        .into_iter()
        .find(|&(_, seconds)| seconds >= MIN_SECONDS)
        .map_or(0.0, |(done, seconds)| done / seconds)
}
