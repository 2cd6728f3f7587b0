//! The self-check. Few of the devices that this runs on have been tried, so each is held to the CPU, and to itself, before it
//! is trusted.

mod exercises;
mod timing;

use shohin_backend::{Error, Result};
use shohin_cpu::Cpu;

use self::exercises::{Results, TOKENS};
pub use self::timing::{measure_sample, time_sample};
use crate::{Gpu, Kernel, Paths};

/// The length of a difference over that of the CPU's result. Rounding to codes may go the other way now and then.
const TOLERANCE: f64 = 0.01;
/// Steps of these lengths reach each kernel for products.
const SHORT_STEPS: [usize; 3] = [1, 3, 8];

/// One part of the check.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What was checked.
    pub subject: &'static str,
    /// What was seen.
    pub outcome: String,
    /// Whether a fast path was given up for it.
    pub is_loss: bool,
}

/// A check that was passed, if only by giving something up.
#[derive(Clone, Debug)]
pub struct Report {
    /// In the order in which they were made.
    pub findings: Vec<Finding>,
    /// Those that can be used.
    pub paths: Paths,
}

impl Report {
    /// Checks the device that `open` opens, and returns it with the paths that passed. It is opened again if trying one loses it.
    pub fn make(open: impl Fn() -> Result<Gpu>) -> Result<(Gpu, Self)> {
        let mut gpu = open()?;
        let offered = gpu.paths();
        let mut report = Self {
            findings: Vec::new(),
            paths: Paths { kernels_by_rows: true, tensor_cores: false, replays: false },
        };
        gpu.queue.lock().compile(&Vec::from_iter(
            Kernel::all().into_iter().filter(|kernel| !kernel.wants_tensor_cores()),
        ))?;

        let mut expected = run(&gpu, report.paths, TOKENS)?;
        report.compare_with_cpu(&expected)?;
        let mut outcome = report.compare_steps(&gpu, &expected);
        if let Err(fault @ Error::Unavailable(_)) = outcome {
            report.paths.kernels_by_rows = false;
            report.note("one row and many", format!("{fault}, so one slower kernel does all products"), true);
            expected = run(&gpu, report.paths, TOKENS)?;
            outcome = report.compare_with_cpu(&expected).and_then(|()| report.compare_steps(&gpu, &expected));
        }
        outcome?;
        report.note("steps of any length", "equal bits".to_owned(), false);

        if offered.tensor_cores && report.paths.kernels_by_rows {
            let paths = Paths { tensor_cores: true, ..report.paths };
            let compiled = gpu.queue.lock().compile(&Kernel::all());
            let outcome = compiled
                .and_then(|()| run(&gpu, paths, TOKENS))
                .and_then(|results| hold_to_bits(&results, &expected));
            gpu = report.try_path("tensor cores", paths, outcome, gpu, &open)?;
        }
        let paths = Paths { replays: true, ..report.paths };
        let outcome = run(&gpu, paths, 1).and_then(|results| hold_to_bits(&results, &expected));
        gpu = report.try_path("replayed steps", paths, outcome, gpu, &open)?;
        gpu.set_paths(report.paths);
        Ok((gpu, report))
    }

    fn note(&mut self, subject: &'static str, outcome: String, is_loss: bool) {
        self.findings.push(Finding { subject, outcome, is_loss });
    }

    fn compare_with_cpu(&mut self, results: &Results) -> Result<()> {
        let mut worst = 0.0;
        for ((name, ours), (_, theirs)) in results.iter().zip(exercises::all(&mut Cpu::reference()?, TOKENS)?)
        {
            let squares = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|value| f64::from(value).powi(2)).sum::<f64>()
            };
            let error = (squares(&mut ours.iter().zip(&theirs).map(|(a, b)| a - b))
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
        SHORT_STEPS.into_iter().try_for_each(|step| hold_to_bits(&run(gpu, self.paths, step)?, expected))
    }

    fn try_path(
        &mut self,
        subject: &'static str,
        paths: Paths,
        outcome: Result<()>,
        gpu: Gpu,
        open: impl Fn() -> Result<Gpu>,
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

fn run(gpu: &Gpu, paths: Paths, step: usize) -> Result<Results> {
    let mut gpu = gpu.sibling();
    gpu.set_paths(paths);
    exercises::all(&mut gpu, step)
}

/// As far as `results` go.
fn hold_to_bits(results: &Results, expected: &Results) -> Result<()> {
    let differs =
        |ours: &[f32], theirs: &[f32]| ours.iter().zip(theirs).any(|(a, b)| a.to_bits() != b.to_bits());
    match results.iter().zip(expected).find(|((_, ours), (_, theirs))| differs(ours, theirs)) {
        Some(((name, _), _)) => Err(Error::Unavailable(format!("the bits of {name} differ"))),
        None => Ok(()),
    }
}
