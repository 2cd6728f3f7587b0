//! Each kernel's time, against the limits of its device.

use anyhow::Result;
use shohin_backend::{Backend, Limits};
use shohin_formats::BlockType::*;
use shohin_gpu::{KernelTime, Size, time_kernels};

use super::Report;

/// Which kernels to time.
#[derive(Clone, Copy)]
pub enum Set {
    All,
    /// Only the ternary products, for a back end that differs from the one before in those alone.
    Ternary,
}

pub(super) fn time(
    report: &mut Report,
    backend: &mut impl Backend,
    limits: Limits,
    size: Size,
    set: Set,
) -> Result<()> {
    let times = match set {
        Set::All => {
            report
                .line(format!("  {:44} {:>5} {:>12}  share of the tighter limit", "kernel", "rows", "µs"))?;
            time_kernels(backend, size, &[PTQ1_0, Q1_0, Q4_0, Q8_0, BF16], true)?
        }
        Set::Ternary => time_kernels(backend, size, &[PTQ1_0], false)?,
    };
    for KernelTime { name, rows, seconds, bytes, multiply_adds } in times {
        let reading = bytes as f64 / limits.bytes_per_second;
        let multiplying = multiply_adds as f64 / limits.multiply_adds_per_second;
        let limit = if reading >= multiplying { "bandwidth" } else { "int8 rate" };
        let share = 100.0 * reading.max(multiplying) / seconds;
        report.line(format!("  {name:44} {rows:5} {:12.1}  {share:3.0}% of the {limit}", 1e6 * seconds))?;
    }
    Ok(())
}
