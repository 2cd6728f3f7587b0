//! `bench --profile`: where one thread's time goes, and what that projects for more threads.

use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;
use shohin_backend::{Operation, TimedJob, TimedOperation};
use shohin_engine::{Model, Sampler, Sampling, Sequence, Token};

use super::case::{TestCase, Timings};

/// The numbers of threads to project for, besides the one that is measured.
const PROJECTED_THREADS: [usize; 3] = [8, 16, 64];
/// Jobs are cut differently for each number of threads. The table of operations is of those for this one.
pub const TABLE_THREADS: usize = 16;

/// What a projection takes the machine to be.
#[derive(Clone, Copy)]
pub struct Machine {
    /// The threads on which the limits were measured.
    pub threads: usize,
    /// The cost of a barrier between two threads.
    pub barrier_seconds: f64,
    /// The bytes a second that more threads can read together. Without it, that grows with the threads.
    pub bandwidth: Option<f64>,
}

/// One test's profile. Times and counts are for one decoding step, or for the whole prompt.
#[derive(Serialize)]
pub struct Profile {
    pub one_thread_ms: f64,
    /// The share of that time that threads cannot divide.
    pub serial_share: f64,
    pub barriers: usize,
    pub barrier_us: f64,
    /// The longest first.
    pub operations: Vec<OperationTime>,
    pub projections: Vec<Projection>,
}

#[derive(Serialize)]
pub struct OperationTime {
    pub name: String,
    pub ms: f64,
    pub serial_ms: f64,
    pub jobs: usize,
    /// The fewest pieces that any of its jobs has, and the most.
    pub pieces: Option<[usize; 2]>,
}

#[derive(Serialize)]
pub struct Projection {
    pub n_threads: usize,
    pub projected_ts: f64,
    /// Tokens a second at the tighter of that machine's two limits.
    pub limit_ts: f64,
}

/// Runs `case` on one thread, once for each number of threads to project for.
pub fn profile(
    model: &mut dyn Model,
    (case, timings): (TestCase, &Timings),
    (context, tokens): (&Sequence, &[Token]),
    machine: Machine,
) -> Result<Profile> {
    let mut counts = [&PROJECTED_THREADS[..], &[machine.threads]].concat();
    counts.sort_unstable();
    counts.dedup();
    let (mut projections, mut for_table) = (Vec::new(), Vec::new());
    for threads in counts {
        let operations = record(model, case, context, tokens, threads)?;
        let growth = threads as f64 / machine.threads as f64;
        let given = machine.bandwidth.filter(|_| threads != machine.threads);
        let bandwidth = given.unwrap_or(growth * timings.bytes_per_second.mean());
        let int8_rate = growth * timings.multiply_adds_per_second.mean();
        let limit = (case.bytes(model.info()) / bandwidth).max(case.multiply_adds(model.info()) / int8_rate);
        let seconds = project(&operations, threads, bandwidth, machine.barrier_seconds).max(limit);
        let [projected_ts, limit_ts] = [seconds, limit].map(|seconds| case.tokens() as f64 / seconds);
        projections.push(Projection { n_threads: threads, projected_ts, limit_ts });
        if threads == TABLE_THREADS {
            for_table = operations;
        }
    }
    let operations = summarise(&for_table, case.steps.max(1));
    let one_thread_ms = operations.iter().map(|operation| operation.ms).sum();
    Ok(Profile {
        one_thread_ms,
        serial_share: operations.iter().map(|operation| operation.serial_ms).sum::<f64>() / one_thread_ms,
        barriers: operations.iter().map(|operation| operation.jobs).sum(),
        barrier_us: 1e6 * machine.barrier_seconds,
        operations,
        projections,
    })
}

/// The operations of one run of `case`, with the sampling of each step's rows.
fn record(
    model: &mut dyn Model,
    case: TestCase,
    context: &Sequence,
    tokens: &[Token],
    threads: usize,
) -> Result<Vec<TimedOperation>> {
    let mut sampler = Sampler::new(Sampling::default());
    let mut sampling_seconds = 0.0;
    let mut sequence = context.fork(context.len());
    model.reserve(&mut sequence, 1)?;

    model.start_profile(threads);
    case.run(model, &mut sequence, tokens, |model| {
        let start = Instant::now();
        for row in 0..case.rows {
            if model.best_logits(row).and_then(|best| sampler.sample_from_best(best, tokens)).is_none() {
                sampler.sample(model.logits(row)?, tokens);
            }
        }
        sampling_seconds += start.elapsed().as_secs_f64();
        Ok(())
    })?;
    let mut operations = model.take_profile();
    let between = operations.last_mut().context("--profile times only the CPU; add --device cpu")?;
    if case.steps > 0 {
        between.seconds -= sampling_seconds;
        operations.push(TimedOperation {
            operation: "sampling".into(),
            seconds: sampling_seconds,
            jobs: Vec::new(),
        });
    }
    Ok(operations)
}

fn serial_seconds(operation: &TimedOperation) -> f64 {
    operation.seconds - operation.jobs.iter().map(|job| job.seconds).sum::<f64>()
}

/// The time of `operations` on `threads` threads. A job lasts as long as the thread with the most pieces takes, and a
/// product at least as long as its weights take to arrive. A barrier costs more with each doubling of the threads.
fn project(operations: &[TimedOperation], threads: usize, bandwidth: f64, barrier_seconds: f64) -> f64 {
    let busiest = |job: &TimedJob| job.seconds * job.pieces.div_ceil(threads) as f64 / job.pieces as f64;
    let barrier = |job: &TimedJob| barrier_seconds * (threads.min(job.pieces) as f64).log2();
    let time = |timed: &TimedOperation| {
        let bytes = if let Operation::Product { bytes, .. } = timed.operation { bytes } else { 0 };
        let work = serial_seconds(timed) + timed.jobs.iter().map(busiest).sum::<f64>();
        work.max(bytes as f64 / bandwidth) + timed.jobs.iter().map(barrier).sum::<f64>()
    };
    operations.iter().map(time).sum()
}

/// Adds up the operations of each name, for one of `steps` steps.
fn summarise(operations: &[TimedOperation], steps: usize) -> Vec<OperationTime> {
    let mut by_name = std::collections::BTreeMap::<String, Vec<&TimedOperation>>::new();
    for timed in operations {
        by_name.entry(timed.operation.to_string()).or_default().push(timed);
    }
    let ms = |seconds: f64| 1e3 * seconds / steps as f64;
    let total = |(name, all): (String, Vec<&TimedOperation>)| {
        let pieces = || all.iter().flat_map(|timed| &timed.jobs).map(|job| job.pieces);
        OperationTime {
            name,
            ms: ms(all.iter().map(|timed| timed.seconds).sum()),
            serial_ms: ms(all.iter().map(|timed| serial_seconds(timed)).sum()),
            jobs: pieces().count().div_ceil(steps),
            pieces: pieces().min().zip(pieces().max()).map(Into::into),
        }
    };
    let mut totals: Vec<_> = by_name.into_iter().map(total).collect();
    totals.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    totals
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_projection_counts_serial_time_uneven_pieces_barriers_and_bandwidth() {
        let product = Operation::Product { rows: 1, columns: 1, bytes: 100 };
        let operations = [
            TimedOperation { operation: "norm".into(), seconds: 3.0, jobs: vec![] },
            TimedOperation {
                operation: "heads".into(),
                seconds: 9.0,
                jobs: vec![TimedJob { seconds: 8.0, pieces: 2 }],
            },
            TimedOperation {
                operation: product,
                seconds: 60.0,
                jobs: vec![TimedJob { seconds: 60.0, pieces: 6 }],
            },
        ];
        assert_eq!(project(&operations, 1, 100.0, 0.5), 72.0);
        assert_eq!(project(&operations, 4, 100.0, 0.5), 3.0 + (1.0 + 4.0 + 0.5) + (20.0 + 1.0));
        assert_eq!(project(&operations, 4, 4.0, 0.5), 3.0 + (1.0 + 4.0 + 0.5) + (25.0 + 1.0));
    }
}
