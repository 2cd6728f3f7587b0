//! The thread pools, GPUs and memory budgets that models share, and each model's place on them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use shohin_backend::Error as BackendError;
use shohin_cpu::{Cpu, Isa, Threads};
use shohin_engine::{Budget, Error, Model, ModelLoader, Result};

use crate::error::unusable_device;
use crate::gpu::SharedGpu;
use crate::{Device, Options};

/// The part of the available memory that KV may take by default. The rest is for buffers, and for other programs.
const KV_SHARE: f64 = 0.6;
/// The budget where the system does not say what is available.
const FALLBACK_KV_BYTES: usize = 4 << 30;

/// The instruction set and the number of threads that were asked for.
type CpuKey = (Option<Isa>, Threads);

/// Each device is opened when a model first asks for it.
pub struct Devices {
    cpus: Mutex<Vec<(CpuKey, Cpu)>>,
    gpus: Mutex<Vec<(SharedGpu, Budget)>>,
    host_budget: Budget,
}

impl Default for Devices {
    fn default() -> Self {
        Self { cpus: Mutex::default(), gpus: Mutex::default(), host_budget: Budget::new(0) }
    }
}

impl Devices {
    /// The devices that `options` ask for.
    pub fn place(&self, options: &Options) -> Result<Placement> {
        let threads = options.threads.unwrap_or_else(shohin_platform::default_threads);
        let batch = options.batch_threads.unwrap_or(threads);
        let cpu = self.cpu(options.isa, Threads { decoding: threads, batch })?;
        let wants_cpu =
            options.device == Device::Cpu || options.device == Device::Auto && options.isa.is_some();
        Ok(Placement {
            warns_of_slow_cpu: options.isa.is_none() && cpu.isa() == Isa::Portable,
            cpu,
            gpu: if wants_cpu { None } else { self.gpu(&options.device, threads)? },
            is_gpu_named: matches!(options.device, Device::Gpu(_)),
            host_budget: self.host_budget.clone(),
        })
    }

    fn cpu(&self, isa: Option<Isa>, threads: Threads) -> Result<Cpu> {
        let mut cpus = lock(&self.cpus);
        if let Some((_, cpu)) = cpus.iter().find(|(key, _)| *key == (isa, threads)) {
            return Ok(cpu.sibling()?);
        }
        let cpu = Cpu::new(isa, threads)?;
        cpus.push(((isa, threads), cpu.sibling()?));
        Ok(cpu)
    }

    fn gpu(&self, device: &Device, threads: usize) -> Result<Option<(SharedGpu, Budget)>> {
        let mut gpus = lock(&self.gpus);
        gpus.retain(|(gpu, _)| !gpu.is_lost());
        let Some(chosen) = SharedGpu::open(device, threads)? else { return Ok(None) };
        // Two names may mean one card, which must have one budget.
        if let Some(known) = gpus.iter().find(|(gpu, _)| gpu.name() == chosen.name()) {
            return Ok(Some(known.clone()));
        }
        let budget = Budget::new(0);
        gpus.push((chosen, budget));
        Ok(gpus.last().cloned())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What one model and its drafter run on.
pub struct Placement {
    cpu: Cpu,
    gpu: Option<(SharedGpu, Budget)>,
    /// Whether the GPU was asked for by name, and so nothing else will do.
    is_gpu_named: bool,
    warns_of_slow_cpu: bool,
    host_budget: Budget,
}

impl Placement {
    pub fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Whether the CPU is to take over if the GPU is lost.
    pub fn has_standby(&self) -> bool {
        self.has_gpu() && !self.is_gpu_named
    }

    /// The device's shared budget for KV, sized again for what the weights that are now loaded have left.
    pub fn budget(&self) -> Budget {
        let budget = self.gpu.as_ref().map_or(&self.host_budget, |(_, budget)| budget);
        let free = self.gpu.as_ref().and_then(|(gpu, _)| gpu.free_bytes());
        let share = |free: usize| ((free + budget.used()) as f64 * KV_SHARE) as usize;
        budget.set_limit(free.or_else(shohin_platform::available_memory).map_or(FALLBACK_KV_BYTES, share));
        budget.clone()
    }

    /// If the GPU cannot take the model and was not named, the model and its drafter both go to the CPU.
    pub fn load_model(
        &mut self,
        loader: ModelLoader<'_>,
        context: usize,
        step_rows: usize,
    ) -> Result<Box<dyn Model>> {
        let model = self.try_gpu(&loader, context, step_rows, "model")?;
        self.gpu.take_if(|_| model.is_none());
        model.map_or_else(|| self.load_on_cpu(loader, context, step_rows), Ok)
    }

    pub fn load_drafter(
        &self,
        loader: ModelLoader<'_>,
        context: usize,
        step_rows: usize,
    ) -> Result<Box<dyn Model>> {
        self.try_gpu(&loader, context, step_rows, "drafter")?
            .map_or_else(|| self.load_on_cpu(loader, context, step_rows), Ok)
    }

    pub fn load_on_cpu(
        &self,
        loader: ModelLoader<'_>,
        context: usize,
        step_rows: usize,
    ) -> Result<Box<dyn Model>> {
        if self.warns_of_slow_cpu {
            log::warn!(
                "there are no fast kernels for this processor, so the much slower portable ones will run"
            );
        }
        loader.load(self.cpu.sibling()?, context, step_rows)
    }

    /// `None` if the CPU is to be used instead. `what` is being loaded, for the warning.
    fn try_gpu(
        &self,
        loader: &ModelLoader<'_>,
        context: usize,
        step_rows: usize,
        what: &str,
    ) -> Result<Option<Box<dyn Model>>> {
        let Some((gpu, _)) = &self.gpu else { return Ok(None) };
        match gpu.load(loader.clone(), context, step_rows) {
            Err(Error::Backend(error)) if !matches!(error, BackendError::File(_)) => {
                if self.is_gpu_named {
                    return Err(unusable_device(&gpu.name(), &error).into());
                }
                log::warn!("{} cannot take the {what}, so that runs on the CPU: {error}", gpu.name());
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}
