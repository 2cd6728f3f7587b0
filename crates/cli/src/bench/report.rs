//! Benchmark results.

use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use shohin_engine::ModelInfo;

use super::case::{TestCase, Timings};
use super::profile::{OperationTime, Profile, Projection, TABLE_THREADS};
use crate::statistics::Samples;

/// One result. The fields up to `samples_ts` have the names that llama-bench gives them.
#[derive(Serialize)]
pub struct Row {
    model_filename: String,
    model_type: String,
    model_size: usize,
    model_n_params: u64,
    backends: String,
    n_threads: usize,
    n_ubatch: usize,
    type_k: String,
    type_v: String,
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
    avg_ns: u64,
    stddev_ns: u64,
    avg_ts: f64,
    stddev_ts: f64,
    samples_ts: Vec<f64>,
    n_rows: usize,
    /// Gigabytes a second that the machine can read.
    bandwidth_gbs: f64,
    /// Billions of int8 multiply-adds a second that the machine can do with the kernels in use.
    int8_gmacs: f64,
    bandwidth_share: f64,
    int8_share: f64,
    /// Tokens a second at the tighter of the two limits.
    limit_ts: f64,
    limit_share: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Profile>,
}

impl Row {
    pub fn new(
        path: &Path,
        packing: String,
        info: &ModelInfo,
        threads: usize,
        case: TestCase,
        timings: Timings,
    ) -> Self {
        let rates = Samples(timings.seconds.0.iter().map(|seconds| case.tokens() as f64 / seconds).collect());
        let bandwidth = timings.bytes_per_second.mean();
        let int8_rate = timings.multiply_adds_per_second.mean();
        let [by_bandwidth, by_int8] = [case.bytes(info) / bandwidth, case.multiply_adds(info) / int8_rate]
            .map(|seconds| case.tokens() as f64 / seconds);
        let limit_ts = by_bandwidth.min(by_int8);
        Self {
            model_filename: path.display().to_string(),
            model_type: format!(
                "{} {:.2}B {packing}",
                info.config.architecture,
                info.parameters as f64 / 1e9
            ),
            model_size: info.weight_bytes,
            model_n_params: info.parameters,
            backends: info.device.clone(),
            n_threads: threads,
            n_ubatch: info.step_rows,
            type_k: info.config.attention.types.keys.to_string(),
            type_v: info.config.attention.types.values.to_string(),
            n_prompt: case.prompt,
            n_gen: case.steps,
            n_depth: case.depth,
            avg_ns: (timings.seconds.mean() * 1e9) as u64,
            stddev_ns: (timings.seconds.deviation() * 1e9) as u64,
            avg_ts: rates.mean(),
            stddev_ts: rates.deviation(),
            n_rows: case.rows,
            bandwidth_gbs: bandwidth / 1e9,
            int8_gmacs: int8_rate / 1e9,
            bandwidth_share: rates.mean() / by_bandwidth,
            int8_share: rates.mean() / by_int8,
            limit_ts,
            limit_share: rates.mean() / limit_ts,
            samples_ts: rates.0,
            profile: timings.profile,
        }
    }

    fn test(&self) -> String {
        let mut test =
            if self.n_prompt > 0 { format!("pp{}", self.n_prompt) } else { format!("tg{}", self.n_gen) };
        if self.n_rows > 1 {
            test += &format!(" x{} rows", self.n_rows);
        }
        if self.n_depth > 0 {
            test += &format!(" @ d{}", self.n_depth);
        }
        test
    }

    fn cells(&self) -> [String; 6] {
        let limit = if self.bandwidth_share > self.int8_share {
            format!("{:.1} GB/s", self.bandwidth_gbs)
        } else {
            format!("{:.0} G int8 multiply-adds/s", self.int8_gmacs)
        };
        [
            self.model_type.clone(),
            self.n_threads.to_string(),
            self.test(),
            format!("{:.2} ± {:.2}", self.avg_ts, self.stddev_ts),
            format!("{:.1}", self.limit_ts),
            format!("{:.0}% of {limit}", 100.0 * self.limit_share),
        ]
    }
}

pub fn write_tables(out: &mut impl Write, rows: &[Row]) -> io::Result<()> {
    let headings = ["model", "threads", "test", "t/s", "limit t/s", "share of the limit"];
    write_table(out, headings, rows.iter().map(Row::cells))?;
    rows.iter()
        .try_for_each(|row| row.profile.as_ref().map_or(Ok(()), |profile| write_profile(out, row, profile)))
}

fn write_profile(out: &mut impl Write, row: &Row, profile: &Profile) -> io::Result<()> {
    let Profile { one_thread_ms, serial_share, barriers, barrier_us, .. } = profile;
    let unit = if row.n_prompt > 0 { "the prompt" } else { "a step" };
    writeln!(
        out,
        "\n{}: on one thread {unit} takes {one_thread_ms:.2} ms, of which {:.1}% is serial. \
         With {TABLE_THREADS} threads it would be {barriers} parallel jobs, each cut into pieces for them to share. \
         Each job ends in a barrier, which takes {barrier_us:.2} µs between two threads.\n",
        row.test(),
        100.0 * serial_share
    )?;
    let operation = |OperationTime { name, ms, serial_ms, jobs, pieces }: &OperationTime| {
        let pieces = pieces.map_or(String::new(), |[fewest, most]| {
            if fewest == most { fewest.to_string() } else { format!("{fewest} to {most}") }
        });
        let share = format!("{:.1}%", 100.0 * ms / one_thread_ms);
        [name.clone(), format!("{ms:.3}"), share, format!("{serial_ms:.3}"), jobs.to_string(), pieces]
    };
    let headings = ["operation", "ms", "share", "serial ms", "jobs", "pieces in a job"];
    write_table(out, headings, profile.operations.iter().map(operation))?;
    writeln!(out)?;
    let projection = |&Projection { n_threads, projected_ts, limit_ts }: &Projection| {
        let measured = if n_threads == row.n_threads { format!("{:.1}", row.avg_ts) } else { String::new() };
        let share = format!("{:.0}%", 100.0 * projected_ts / limit_ts);
        [n_threads.to_string(), format!("{projected_ts:.1}"), measured, format!("{limit_ts:.1}"), share]
    };
    let headings = ["threads", "projected t/s", "measured t/s", "limit t/s", "share of the limit"];
    write_table(out, headings, profile.projections.iter().map(projection))
}

fn write_table<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut lines = vec![headings.map(str::to_owned)];
    lines.extend(rows);
    let widths = crate::table::widths(&lines);
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    for line in lines {
        let cells: Vec<_> = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "| {} |", cells.join(" | "))?;
    }
    Ok(())
}
