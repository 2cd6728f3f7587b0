//! Choosing the device, and loading a model onto it.

mod auto;
mod notes;

use shohin_backend::{Backend, Error as BackendError};
use shohin_cpu::{Cpu, Isa};
use shohin_engine::{Blueprint, Error as EngineError, Model};
use shohin_gpu::{Adapter, Api, Gpu, Report};

pub use self::auto::{Race, choose_afresh};
use self::notes::Notes;
use crate::{Device, Options};

type Result<T> = std::result::Result<T, BackendError>;

/// What a model and its drafter run on.
pub struct Devices {
    cpu: Cpu,
    gpu: Option<Gpu>,
    /// Whether the GPU was asked for, and so nothing else will do.
    is_named: bool,
    warns_of_slow_cpu: bool,
}

impl Devices {
    pub fn open(options: &Options) -> Result<Self> {
        let threads = options.threads.unwrap_or_else(shohin_platform::default_threads);
        let cpu = Cpu::new(options.isa, threads)?;
        let gpu = match &options.device {
            Device::Cpu => None,
            Device::Auto if options.isa.is_some() => None,
            Device::Auto => auto::choose(threads),
            Device::Gpu(name) => {
                let adapter = find(name)?;
                Some(
                    open_checked(&adapter, threads)
                        .map_err(|error| unusable(&adapter.to_string(), &error))?,
                )
            }
        };
        let warns_of_slow_cpu = options.isa.is_none() && cpu.isa() == Isa::Portable;
        Ok(Self { cpu, gpu, is_named: matches!(options.device, Device::Gpu(_)), warns_of_slow_cpu })
    }

    /// Whether the CPU is to take over if the GPU is lost.
    pub fn has_standby(&self) -> bool {
        self.gpu.is_some() && !self.is_named
    }

    pub fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// That of the GPU, if there is one and it can tell.
    pub fn free_bytes(&self) -> Option<usize> {
        self.gpu.as_ref()?.free_bytes()
    }

    /// If the GPU cannot take it and was not named, everything from here on goes to the CPU.
    pub fn load_model(
        &mut self,
        blueprint: Blueprint<'_>,
        context: usize,
        step_rows: usize,
    ) -> shohin_engine::Result<Box<dyn Model>> {
        let model = self.try_gpu(&blueprint, context, step_rows, "model")?;
        self.gpu.take_if(|_| model.is_none());
        model.map_or_else(|| self.load_on_cpu(blueprint, context, step_rows), Ok)
    }

    pub fn load_drafter(
        &self,
        blueprint: Blueprint<'_>,
        context: usize,
        step_rows: usize,
    ) -> shohin_engine::Result<Box<dyn Model>> {
        self.try_gpu(&blueprint, context, step_rows, "drafter")?
            .map_or_else(|| self.load_on_cpu(blueprint, context, step_rows), Ok)
    }

    pub fn load_on_cpu(
        &self,
        blueprint: Blueprint<'_>,
        context: usize,
        step_rows: usize,
    ) -> shohin_engine::Result<Box<dyn Model>> {
        if self.warns_of_slow_cpu {
            log::warn!(
                "there are no fast kernels for this processor, so the much slower portable ones will run"
            );
        }
        blueprint.load(self.cpu.sibling()?, context, step_rows)
    }

    fn try_gpu(
        &self,
        blueprint: &Blueprint<'_>,
        context: usize,
        step_rows: usize,
        what: &str,
    ) -> shohin_engine::Result<Option<Box<dyn Model>>> {
        let Some(gpu) = self.gpu.as_ref().map(Gpu::sibling) else { return Ok(None) };
        let (name, rows) = (gpu.name(), step_rows.min(gpu.most_rows(blueprint.config.vocabulary).max(1)));
        if rows < step_rows {
            log::info!("a buffer of {name} holds the logits of {rows} tokens, so -ub is lowered to that");
        }
        match blueprint.clone().load(gpu, context, rows) {
            Err(EngineError::Backend(error)) if !matches!(error, BackendError::File(_)) => {
                if self.is_named {
                    return Err(unusable(&name, &error).into());
                }
                log::warn!("{name} cannot take the {what}, so that runs on the CPU: {error}");
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

fn unusable(name: &str, error: &BackendError) -> BackendError {
    BackendError::Unavailable(format!("cannot use {name}: {error}; --device cpu does without it"))
}

/// The likeliest to be fast among those that `name` fits.
fn find(name: &str) -> Result<Adapter> {
    let name = name.to_lowercase();
    let is_api = |api: &Api| {
        name.trim_end_matches(|letter: char| letter.is_ascii_digit()) == api.to_string().to_lowercase()
    };
    let api = Api::ALL.into_iter().find(is_api);
    let fits = |adapter: &Adapter| match api {
        Some(api) => [api.to_string(), adapter.id()].iter().any(|known| known.to_lowercase() == name),
        None => !name.is_empty() && adapter.name.to_lowercase().contains(&name),
    };
    Adapter::all(if api.is_some() { api.as_slice() } else { &Api::ALL }).into_iter().find(fits).ok_or_else(
        || {
            let others = Adapter::all(&Api::ALL).into_iter().map(|adapter| format!(", {adapter}"));
            BackendError::Unavailable(format!(
                "there is no device {name:?}; --device can be auto, cpu{}",
                String::from_iter(others)
            ))
        },
    )
}

/// The check is made once for each device, driver and version of the kernels.
fn open_checked(adapter: &Adapter, threads: usize) -> Result<Gpu> {
    let mut gpu = adapter.open(&notes::folder(), threads)?;
    let verdict = match Notes::read().verdict(&gpu) {
        Some(verdict) => verdict,
        None => {
            drop(gpu);
            log::info!("checking {adapter} against the CPU, which is done only once");
            let report;
            (gpu, report) = check(adapter, threads)?;
            (&report).into()
        }
    };
    gpu.set_paths(verdict.paths());
    verdict.losses.iter().for_each(|loss| log::warn!("{adapter}: {loss}"));
    Ok(gpu)
}

/// Makes the self-check now, and remembers how it went.
pub fn check(adapter: &Adapter, threads: usize) -> Result<(Gpu, Report)> {
    let identity = std::cell::OnceCell::new();
    let open = || adapter.open(&notes::folder(), threads).inspect(|gpu| _ = identity.set(gpu.arithmetic()));
    let outcome = Report::make(open);
    if let Some(identity) = identity.into_inner() {
        Notes::update(|notes| {
            notes.set_verdict(identity, outcome.as_ref().ok().map(|(_, report)| report.into()))
        });
    }
    outcome
}
