//! Benchmark results.

use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use shohin_engine::ModelInfo;

use super::case::{TestCase, Timings};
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
        }
    }

    fn cells(&self) -> [String; 6] {
        let mut test =
            if self.n_prompt > 0 { format!("pp{}", self.n_prompt) } else { format!("tg{}", self.n_gen) };
        if self.n_rows > 1 {
            test += &format!(" x{} rows", self.n_rows);
        }
        if self.n_depth > 0 {
            test += &format!(" @ d{}", self.n_depth);
        }
        let limit = if self.bandwidth_share > self.int8_share {
            format!("{:.1} GB/s", self.bandwidth_gbs)
        } else {
            format!("{:.0} G int8 multiply-adds/s", self.int8_gmacs)
        };
        [
            self.model_type.clone(),
            self.n_threads.to_string(),
            test,
            format!("{:.2} ± {:.2}", self.avg_ts, self.stddev_ts),
            format!("{:.1}", self.limit_ts),
            format!("{:.0}% of {limit}", 100.0 * self.limit_share),
        ]
    }
}

pub fn write_table(out: &mut impl Write, rows: &[Row]) -> io::Result<()> {
    let mut lines =
        vec![["model", "threads", "test", "t/s", "limit t/s", "share of the limit"].map(str::to_owned)];
    lines.extend(rows.iter().map(Row::cells));
    let widths: [usize; 6] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).fold(0, usize::max)
    });
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    for line in lines {
        let cells: Vec<_> = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "| {} |", cells.join(" | "))?;
    }
    Ok(())
}
