//! Measures memory bandwidth, int8 throughput and the cost of a barrier, which bound the speed of inference.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shohin_backend::Limits;

use crate::isa::Tier;
use crate::kernels::probes::{MultiplyAdd, Read};
use crate::matrix::Matrix;
use crate::pool::Pool;

/// Reports the best of several access patterns, and of several runs of multiply-adds.
pub fn measure(tier: Tier, pool: &mut Pool, matrices: &[&Matrix]) -> Limits {
    let reads = [(1, false), (4, false), (8, false), (1, true), (2, true), (4, true), (8, true)];
    Limits {
        bytes_per_second: reads
            .map(|(streams, prefetch)| read_rate(tier, pool, matrices, streams, prefetch))
            .into_iter()
            .fold(0.0, f64::max),
        multiply_adds_per_second: (0..5).map(|_| multiply_rate(tier, pool)).fold(0.0, f64::max),
    }
}

/// Bytes read per second. Unlike in a real step, threads do not synchronise between matrices.
fn read_rate(tier: Tier, pool: &mut Pool, matrices: &[&Matrix], streams: usize, prefetch: bool) -> f64 {
    const PIECE_BYTES: usize = 4 << 20;
    let pieces: Vec<&[u8]> =
        matrices.iter().flat_map(|matrix| matrix.tiles.as_slice().chunks(PIECE_BYTES)).collect();
    rate(pool, pieces.len(), |piece| {
        tier.run(Read { bytes: pieces[piece], streams, prefetch });
        pieces[piece].len()
    })
}

fn multiply_rate(tier: Tier, pool: &mut Pool) -> f64 {
    let deadline = Instant::now() + Duration::from_millis(40);
    let burst = || (Instant::now() < deadline).then(|| tier.run_int8(MultiplyAdd { rounds: 1 << 12 }));
    rate(pool, pool.threads(), |_| std::iter::from_fn(burst).sum())
}

/// Runs `work` on all threads, and returns the sum of its results per second.
fn rate(pool: &mut Pool, units: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let done = AtomicUsize::new(0);
    let start = Instant::now();
    pool.split(units, 1, |range| _ = done.fetch_add(range.map(&work).sum(), Relaxed));
    done.into_inner() as f64 / start.elapsed().as_secs_f64()
}

/// The median time that it takes to hand a job to a second thread and to learn that it is done.
pub fn barrier_seconds() -> std::io::Result<f64> {
    /// Long enough that the second thread takes its unit before the first is free to.
    const UNIT: Duration = Duration::from_micros(3);
    let mut pool = Pool::new(2.into())?;
    let mut time_job = |units: usize| {
        let start = Instant::now();
        pool.split(units, 1, |_| {
            let start = Instant::now();
            while start.elapsed() < UNIT {}
        });
        start.elapsed().as_secs_f64()
    };
    let median = |_| {
        let mut extras: Vec<f64> = (0..501).map(|_| time_job(2) - time_job(1)).collect();
        extras.sort_by(f64::total_cmp);
        extras[extras.len() / 2].max(0.0)
    };
    // A new thread may share the first one's core for a while.
    Ok((0..40).map(median).fold(f64::INFINITY, f64::min))
}
