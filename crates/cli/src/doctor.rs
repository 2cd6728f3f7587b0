//! `shohin doctor` and `--list-devices`.

use std::env::consts::{ARCH, OS};
use std::io::{self, Write};

use anyhow::Result;
use indicatif::HumanBytes;
use shohin_backend::{Backend, Limits};
use shohin_cpu::{Cpu, Isa};
use shohin_gpu::{Adapter, Api, measure_sample};
use shohin_runtime::gpu::{self, SpeedComparison};

pub fn list_devices() -> Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "CPU: {}", Isa::preferred())?;
    Ok(Adapter::all(&Api::ALL).iter().try_for_each(|adapter| writeln!(out, "{}", heading(adapter)))?)
}

pub fn main() -> Result<()> {
    let mut out = io::stdout().lock();
    let threads = shohin_platform::default_threads();
    let memory = shohin_platform::available_memory()
        .map_or("unknown".to_owned(), |bytes| HumanBytes(bytes as u64).to_string());
    writeln!(out, "shohin {} on {OS} {ARCH}, available memory {memory}", env!("CARGO_PKG_VERSION"))?;

    let mut cpu = Cpu::new(None, threads)?;
    writeln!(out, "{}", cpu.describe())?;
    writeln!(out, "  tiers: {}", Vec::from_iter(Isa::available().iter().map(Isa::to_string)).join(", "))?;
    writeln!(out, "  limits: {}", limits(measure_sample(&mut cpu)?))?;
    drop(cpu);

    for adapter in Adapter::all(&Api::ALL) {
        writeln!(out, "{}", heading(&adapter))?;
        let mut lines = Vec::new();
        if let Err(error) = check_gpu(&adapter, threads, &mut lines) {
            lines.push(format!("FAILED: {error}"));
        }
        lines.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(writeln!(out, "--device auto takes {}", gpu::choose_again(threads))?)
}

fn heading(adapter: &Adapter) -> String {
    let kind = if adapter.is_software { " (software, which auto skips)" } else { "" };
    format!("{}: {}, {}{kind}", adapter.id(), adapter.name, adapter.driver)
}

fn check_gpu(adapter: &Adapter, threads: usize, lines: &mut Vec<String>) -> shohin_backend::Result<()> {
    let (gpu, report) = gpu::check(adapter, threads)?;
    lines.push(format!("arithmetic: {}", gpu.arithmetic()));
    lines.extend(
        report.findings.iter().map(|finding| format!("self-check, {}: {}", finding.subject, finding.outcome)),
    );
    lines.extend(gpu.free_bytes().map(|bytes| format!("free memory: {}", HumanBytes(bytes as u64))));
    lines.push(format!("largest buffer: {}", HumanBytes(gpu.max_buffer_bytes() as u64)));
    lines.push(format!("limits: {}", limits(measure_sample(&mut gpu.sibling())?)));
    // A software renderer is never chosen, and timing one is slow.
    if !adapter.is_software {
        let comparison = SpeedComparison::run(&gpu)?;
        lines.push(format!(
            "a sample of decoding: {:.2?}, and {:.2?} on the CPU",
            comparison.gpu, comparison.cpu
        ));
    }
    Ok(())
}

fn limits(limits: Limits) -> String {
    format!(
        "{:.1} GB/s, {:.1} G int8 multiply-adds/s",
        limits.bytes_per_second / 1e9,
        limits.multiply_adds_per_second / 1e9
    )
}
