//! Choosing a GPU, and checking it before its first use.

mod auto;
mod cache;

use shohin_backend::{Backend, Error as BackendError};
use shohin_cpu::Cpu;
use shohin_engine::{Model, ModelLoader};
use shohin_gpu::{Adapter, Api, Gpu, Report};

pub use self::auto::{SpeedComparison, choose_again};
use self::cache::DeviceCache;
use crate::Device;
use crate::error::unusable_device;

type Result<T> = std::result::Result<T, BackendError>;

/// A GPU that has passed its self-check. Clones share the device.
pub(crate) struct SharedGpu(Gpu);

impl Clone for SharedGpu {
    fn clone(&self) -> Self {
        Self(self.0.sibling())
    }
}

impl SharedGpu {
    /// `None` if the CPU is to be used.
    pub fn open(device: &Device, threads: usize) -> Result<Option<Self>> {
        let Device::Gpu(name) = device else { return Ok(auto::choose(threads).map(Self)) };
        let adapter = find(name)?;
        let gpu =
            open_checked(&adapter, threads).map_err(|error| unusable_device(&adapter.to_string(), &error))?;
        Ok(Some(Self(gpu)))
    }

    pub fn name(&self) -> String {
        self.0.name()
    }

    pub fn is_lost(&self) -> bool {
        self.0.health().is_err()
    }

    /// `None` if the driver cannot tell.
    pub fn free_bytes(&self) -> Option<usize> {
        self.0.free_bytes()
    }

    pub fn load(
        &self,
        loader: ModelLoader<'_>,
        context: usize,
        step_rows: usize,
    ) -> shohin_engine::Result<Box<dyn Model>> {
        let rows = step_rows.min(self.0.max_rows(loader.config.vocabulary).max(1));
        if rows < step_rows {
            log::info!(
                "a buffer of {} holds the logits of {rows} tokens, so -ub is lowered to that",
                self.name()
            );
        }
        loader.load(self.0.sibling(), context, rows)
    }
}

/// The GPU that `name` means. If it fits several, the one that is likeliest to be fast.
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

/// Opens a GPU. Its self-check is made once for each device, driver and version of the kernels.
fn open_checked(adapter: &Adapter, threads: usize) -> Result<Gpu> {
    let mut gpu = adapter.open(&cache::folder(), threads)?;
    let verdict = match DeviceCache::read().verdict(&gpu) {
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

/// Runs the self-check now, and saves its result.
pub fn check(adapter: &Adapter, threads: usize) -> Result<(Gpu, Report)> {
    let identity = std::cell::OnceCell::new();
    let open = || adapter.open(&cache::folder(), threads).inspect(|gpu| _ = identity.set(gpu.arithmetic()));
    let outcome = Report::make(open, Cpu::reference()?);
    if let Some(identity) = identity.into_inner() {
        DeviceCache::update(|cache| {
            cache.set_verdict(identity, outcome.as_ref().ok().map(|(_, report)| report.into()))
        });
    }
    outcome
}
