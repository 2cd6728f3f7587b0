//! `shohin doctor` and `--list-devices`.

mod kernels;
mod promise;

use std::env::consts::{ARCH, OS};
use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use shohin_backend::{Backend, Limits};
use shohin_cpu::{Cpu, Isa};
use shohin_gpu::{Adapter, Api, Size, measure_sample};
use shohin_runtime::gpu::{self, SpeedComparison};

use crate::output_file::OutputFile;

#[derive(clap::Args)]
pub struct Args {
    /// Also check that no speed-up changes a result, time each kernel, and write it all to a file. It takes a few minutes
    #[arg(long)]
    full: bool,
    /// That file
    #[arg(short, long, value_name = "PATH", default_value = "shohin-report.txt", requires = "full")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long, requires = "full")]
    overwrite: bool,
}

/// The lines of the report. Each is printed at once, so that a driver that crashes leaves those before it.
#[derive(Default)]
struct Report {
    text: String,
    failures: usize,
}

impl Report {
    fn line(&mut self, line: impl Display) -> io::Result<()> {
        self.text += &format!("{line}\n");
        writeln!(io::stdout(), "{line}")
    }

    fn fail(&mut self, cause: impl Display) -> io::Result<()> {
        self.failures += 1;
        self.line(format!("  FAILED: {cause}"))
    }

    /// Records a device's failure, so that the other devices are still checked.
    fn survive(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if !error.is::<io::Error>() => Ok(self.fail(error)?),
            outcome => outcome,
        }
    }
}

pub fn list_devices() -> Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "CPU: {}", Isa::preferred())?;
    Ok(Adapter::all(&Api::ALL).iter().try_for_each(|adapter| writeln!(out, "{}", heading(adapter)))?)
}

pub fn main(args: &Args) -> Result<()> {
    let file = args.full.then(|| OutputFile::begin(&args.output, args.overwrite)).transpose()?;
    let report = &mut Report::default();
    let threads = shohin_platform::default_threads();
    let memory = shohin_platform::available_memory()
        .map_or("unknown".to_owned(), |bytes| HumanBytes(bytes as u64).to_string());
    report.line(format!("shohin {} on {OS} {ARCH}, available memory {memory}", env!("CARGO_PKG_VERSION")))?;

    let outcome = check_cpu(report, threads, args.full);
    report.survive(outcome)?;
    for adapter in Adapter::all(&Api::ALL) {
        report.line(heading(&adapter))?;
        let outcome = check_gpu(report, &adapter, threads, args.full);
        report.survive(outcome)?;
    }
    for api in Api::ALL.into_iter().filter(|&api| (api == Api::Metal) == cfg!(target_os = "macos")) {
        Adapter::explain_absence(api)
            .map_or(Ok(()), |cause| report.line(format!("No {api} device: {cause}")))?;
    }
    report.line(format!("--device auto takes {}", gpu::choose_again(threads)))?;

    let Some(file) = file else { return Ok(()) };
    file.file().write_all(report.text.as_bytes())?;
    file.finish()?;
    log::info!("the report is in {}", args.output.display());
    ensure!(report.failures == 0, "{} of the checks failed; please send us the report", report.failures);
    Ok(())
}

fn heading(adapter: &Adapter) -> String {
    let kind = if adapter.is_software { " (software, which auto skips)" } else { "" };
    format!("{}: {}, {}{kind}", adapter.id(), adapter.name, adapter.driver)
}

fn check_cpu(report: &mut Report, threads: usize, is_full: bool) -> Result<()> {
    let mut cpu = Cpu::new(None, threads)?;
    report.line(cpu.describe())?;
    report.line(format!(
        "  tiers: {}",
        Vec::from_iter(Isa::available().iter().map(Isa::to_string)).join(", ")
    ))?;
    let limits = measure_limits(report, &mut cpu)?;
    if is_full {
        promise::check_cpu(report, threads)?;
        kernels::time(report, &mut cpu, limits, Size::Full, kernels::Set::All)?;
        // AMX is not chosen by default, so its owners' reports are the way to learn whether it should be.
        if Isa::available().contains(&Isa::Amx) {
            let mut amx = Cpu::new(Some(Isa::Amx), threads)?;
            report.line(amx.describe())?;
            let limits = measure_limits(report, &mut amx)?;
            kernels::time(report, &mut amx, limits, Size::Full, kernels::Set::Ternary)?;
        }
    }
    Ok(())
}

fn check_gpu(report: &mut Report, adapter: &Adapter, threads: usize, is_full: bool) -> Result<()> {
    let (gpu, self_check) = gpu::check(adapter, threads)?;
    report.line(format!("  arithmetic: {}", gpu.arithmetic()))?;
    for finding in &self_check.findings {
        report.line(format!("  self-check, {}: {}", finding.subject, finding.outcome))?;
    }
    if let Some(bytes) = gpu.free_bytes() {
        let sharing = if gpu.shares_memory() { ", shared with the CPU" } else { "" };
        report.line(format!("  free memory: {}{sharing}", HumanBytes(bytes as u64)))?;
    }
    report.line(format!("  largest buffer: {}", HumanBytes(gpu.max_buffer_bytes() as u64)))?;
    let limits = measure_limits(report, &mut gpu.sibling())?;
    // A software renderer is never chosen, and timing one is slow.
    if !adapter.is_software {
        report.line(format!("  on a sample of layers: {}", SpeedComparison::run(&gpu)?))?;
    }
    if is_full {
        let size = if adapter.is_software { Size::Small } else { Size::Full };
        promise::check_gpu(report, &gpu, size)?;
        kernels::time(report, &mut gpu.sibling(), limits, size, kernels::Set::All)?;
        kernels::time(report, &mut gpu.sibling().packing_trits(true), limits, size, kernels::Set::Ternary)?;
    }
    Ok(())
}

fn measure_limits(report: &mut Report, backend: &mut impl Backend) -> Result<Limits> {
    let limits = measure_sample(backend)?;
    let [bandwidth, int8_rate] =
        [limits.bytes_per_second, limits.multiply_adds_per_second].map(|rate| rate / 1e9);
    report.line(format!("  limits: {bandwidth:.1} GB/s, {int8_rate:.1} G int8 multiply-adds/s"))?;
    Ok(limits)
}
