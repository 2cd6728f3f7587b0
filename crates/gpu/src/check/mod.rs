//! The self-check. Few GPUs have been tested, so before its first use each is compared with the CPU, within a
//! tolerance, and with itself, bit for bit.

mod cases;
mod kernel_times;
mod timing;

use shohin_backend::{Backend, Error, Result};

use self::cases::{Results, TOKENS};
pub use self::kernel_times::{KernelTime, Size, time_kernels};
pub use self::timing::{SampleTimes, measure_sample, time_sample};
use crate::{FastPaths, Gpu, Kernel};

/// The largest relative L2 error against the CPU. It allows for activations that round to a neighbouring code.
const TOLERANCE: f64 = 0.01;
/// Step lengths that together reach every variant of the decoding kernel.
const SHORT_STEPS: [usize; 3] = [1, 3, 8];

/// One part of the check.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What was checked.
    pub subject: &'static str,
    /// What was seen.
    pub outcome: String,
    /// Whether the outcome turned a fast path off.
    pub disabled_fast_path: bool,
}

/// The result of a self-check that passed, perhaps with some fast paths turned off.
#[derive(Clone, Debug)]
pub struct Report {
    /// The findings, in the order of the checks.
    pub findings: Vec<Finding>,
    /// The fast paths that passed.
    pub paths: FastPaths,
}

impl Report {
    /// Checks the GPU that `open` opens against `cpu`, and returns it with the fast paths that passed. It is reopened
    /// after a fast path fails, since the failure may have lost the device.
    pub fn make(open: impl Fn() -> Result<Gpu>, mut cpu: impl Backend) -> Result<(Gpu, Self)> {
        Self::run_against(&open, &cases::all(&mut cpu, TOKENS)?)
    }

    /// This is not generic, so that the GPU's side of the check is compiled once, in this crate.
    fn run_against(open: &dyn Fn() -> Result<Gpu>, reference: &Results) -> Result<(Gpu, Self)> {
        let mut gpu = open()?;
        let offered = gpu.paths();
        let mut report = Self {
            findings: Vec::new(),
            paths: FastPaths {
                kernels_by_rows: true,
                tensor_cores: false,
                replays: false,
                float_sums: false,
            },
        };
        gpu.queue.lock().compile(&Vec::from_iter(
            Kernel::for_cuda().into_iter().filter(|kernel| !kernel.wants_tensor_cores()),
        ))?;

        let mut expected = run(&gpu, report.paths, TOKENS)?;
        report.compare_with_cpu(&expected, reference)?;
        let mut outcome = report.compare_steps(&gpu, &expected);
        if let Err(fault @ Error::Unavailable(_)) = outcome {
            report.paths.kernels_by_rows = false;
            report.note("one row and many", format!("{fault}, so one slower kernel does all products"), true);
            expected = run(&gpu, report.paths, TOKENS)?;
            outcome = report
                .compare_with_cpu(&expected, reference)
                .and_then(|()| report.compare_steps(&gpu, &expected));
        }
        outcome?;
        report.note("steps of any length", "equal bits".to_owned(), false);

        if offered.tensor_cores && report.paths.kernels_by_rows {
            let paths = FastPaths { tensor_cores: true, ..report.paths };
            let compiled = gpu.queue.lock().compile(&Kernel::for_cuda());
            let outcome = compiled
                .and_then(|()| run(&gpu, paths, TOKENS))
                .and_then(|results| require_equal_bits(&results, &expected));
            gpu = report.try_path("tensor cores", paths, outcome, gpu, open)?;
        }
        if !gpu.device_info.has_byte_products {
            gpu = report.try_float_sums(gpu, &expected, open)?;
        }
        let paths = FastPaths { replays: true, ..report.paths };
        let outcome = run(&gpu, paths, 1).and_then(|results| require_equal_bits(&results, &expected));
        gpu = report.try_path("replayed steps", paths, outcome, gpu, open)?;
        gpu.set_paths(report.paths);
        Ok((gpu, report))
    }

    fn note(&mut self, subject: &'static str, outcome: String, disabled_fast_path: bool) {
        self.findings.push(Finding { subject, outcome, disabled_fast_path });
    }

    fn compare_with_cpu(&mut self, results: &Results, reference: &Results) -> Result<()> {
        let mut worst = 0.0;
        for ((name, ours), (_, theirs)) in results.iter().zip(reference) {
            let squares = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|value| f64::from(value).powi(2)).sum::<f64>()
            };
            let error = (squares(&mut ours.iter().zip(theirs).map(|(a, b)| a - b))
                / squares(&mut theirs.iter().copied()))
            .sqrt();
            if error.is_nan() || error > TOLERANCE || ours.len() != theirs.len() {
                return Err(Error::Unavailable(format!(
                    "its result for {name} is off the CPU's by {:.1}%",
                    100.0 * error
                )));
            }
            worst = error.max(worst);
        }
        self.note("against the CPU", format!("{} results, off by at most {worst:.1e}", results.len()), false);
        Ok(())
    }

    fn compare_steps(&self, gpu: &Gpu, expected: &Results) -> Result<()> {
        SHORT_STEPS
            .into_iter()
            .try_for_each(|step| require_equal_bits(&run(gpu, self.paths, step)?, expected))
    }

    /// Sums in floats give the same bits, so the timing alone chooses. They must win clearly, since the timing is noisy.
    fn try_float_sums(
        &mut self,
        gpu: Gpu,
        expected: &Results,
        open: &dyn Fn() -> Result<Gpu>,
    ) -> Result<Gpu> {
        const SUBJECT: &str = "sums in floats";
        const MARGIN: f64 = 1.05;
        let paths = FastPaths { float_sums: true, ..self.paths };
        let compare = |step| {
            require_equal_bits(&cases::low_bit_products(&mut with_paths(&gpu, paths), step)?, expected)
        };
        if let outcome @ Err(_) = SHORT_STEPS.into_iter().chain([TOKENS]).try_for_each(compare) {
            return self.try_path(SUBJECT, paths, outcome, gpu, open);
        }
        let [integers, floats] =
            [self.paths, paths].map(|paths| kernel_times::time_products(&mut with_paths(&gpu, paths)));
        let speed_up = integers? / floats?;
        self.paths.float_sums = speed_up > MARGIN;
        let verdict = if self.paths.float_sums { "used" } else { "not used" };
        self.note(
            SUBJECT,
            format!("equal bits, at {speed_up:.2} times the speed of integers, so they are {verdict}"),
            false,
        );
        Ok(gpu)
    }

    fn try_path(
        &mut self,
        subject: &'static str,
        paths: FastPaths,
        outcome: Result<()>,
        gpu: Gpu,
        open: &dyn Fn() -> Result<Gpu>,
    ) -> Result<Gpu> {
        let Err(fault) = outcome else {
            self.paths = paths;
            self.note(subject, "equal bits".to_owned(), false);
            return Ok(gpu);
        };
        self.note(subject, format!("{fault}, so they are not used"), true);
        drop(gpu);
        open()
    }
}

fn run(gpu: &Gpu, paths: FastPaths, step: usize) -> Result<Results> {
    cases::all(&mut with_paths(gpu, paths), step)
}

fn with_paths(gpu: &Gpu, paths: FastPaths) -> Gpu {
    let mut gpu = gpu.sibling().packing_trits(true);
    gpu.set_paths(paths);
    gpu
}

/// Compares bit for bit. Each of `results` may be a prefix of what is expected.
fn require_equal_bits(results: &Results, expected: &Results) -> Result<()> {
    let differs =
        |ours: &[f32], theirs: &[f32]| ours.iter().zip(theirs).any(|(a, b)| a.to_bits() != b.to_bits());
    match results.iter().zip(expected).find(|((_, ours), (_, theirs))| differs(ours, theirs)) {
        Some(((name, _), _)) => Err(Error::Unavailable(format!("the bits of {name} differ"))),
        None => Ok(()),
    }
}
