//! The thread pools, GPUs and memory budgets that models share, and each model's place on them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use shohin_backend::Error as BackendError;
use shohin_cpu::{Cpu, Isa, Threads};
use shohin_engine::{Budget, Error, Model, ModelLoader, Result};

use crate::error::unusable_device;
use crate::gpu::SharedGpu;
use crate::workload::in_drafter;
use crate::{Device, Options, Workload};

/// The part of the host's available memory that KV may take by default. The rest is for buffers, and for other programs.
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
            drafter_on_cpu: options.drafter_on_cpu,
            cache_bytes: options.cache_bytes,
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

/// What one model and its drafter may run on.
pub struct Placement {
    cpu: Cpu,
    gpu: Option<(SharedGpu, Budget)>,
    /// Whether the GPU was asked for by name, and so nothing else will do.
    is_gpu_named: bool,
    drafter_on_cpu: bool,
    warns_of_slow_cpu: bool,
    cache_bytes: Option<usize>,
    host_budget: Budget,
}

/// A loaded model, and any smaller one that drafts for it.
pub struct Weights {
    /// The model.
    pub model: Box<dyn Model>,
    /// The drafter.
    pub small_model: Option<Box<dyn Model>>,
}

/// What a GPU has loaded.
pub struct GpuLoad {
    /// The model and its drafter.
    pub weights: Weights,
    /// What all the models on the GPU may now take for KV.
    pub kv_bytes: usize,
}

/// A workload on its device.
pub struct Placed {
    pub weights: Weights,
    pub budget: Budget,
    pub is_on_gpu: bool,
}

impl Placement {
    /// If a GPU that was not named cannot take everything, first a small drafter and then the model go to the CPU.
    pub fn load(&self, workload: &Workload<'_>) -> Result<Placed> {
        if let Some((gpu, budget)) = &self.gpu {
            let model_alone = Workload { small_model: None, ..workload.clone() };
            let with_drafter = workload.small_model.is_some() && !self.drafter_on_cpu;
            let attempts =
                with_drafter.then_some((workload, "drafter")).into_iter().chain([(&model_alone, "model")]);
            for (attempt, what) in attempts {
                let Some(GpuLoad { mut weights, kv_bytes }) = self.try_gpu(gpu, attempt, what)? else {
                    continue;
                };
                if weights.small_model.is_none() {
                    weights.small_model = self.load_small_model_on_cpu(workload, &*weights.model)?;
                }
                budget.set_limit(kv_bytes);
                let own_budget = self.cache_bytes.filter(|&bytes| bytes < kv_bytes).map(Budget::new);
                return Ok(Placed {
                    weights,
                    budget: own_budget.unwrap_or_else(|| budget.clone()),
                    is_on_gpu: true,
                });
            }
        }
        let model = self.load_on_cpu(&workload.model, workload.context(), workload.step_rows)?;
        let weights = Weights { small_model: self.load_small_model_on_cpu(workload, &*model)?, model };
        Ok(Placed {
            weights,
            budget: self.cache_bytes.map_or_else(|| self.host_budget(), Budget::new),
            is_on_gpu: false,
        })
    }

    /// The host's shared budget for KV, sized again for what the weights that are now loaded have left.
    fn host_budget(&self) -> Budget {
        let share = |free: usize| ((free + self.host_budget.used()) as f64 * KV_SHARE) as usize;
        self.host_budget.set_limit(shohin_platform::available_memory().map_or(FALLBACK_KV_BYTES, share));
        self.host_budget.clone()
    }

    fn load_small_model_on_cpu(
        &self,
        workload: &Workload<'_>,
        target: &dyn Model,
    ) -> Result<Option<Box<dyn Model>>> {
        let load = |loader| self.load_on_cpu(loader, target.info().context, target.info().step_rows);
        workload.small_model.as_ref().map(load).transpose().map_err(in_drafter)
    }

    fn load_on_cpu(
        &self,
        loader: &ModelLoader<'_>,
        context: usize,
        step_rows: usize,
    ) -> Result<Box<dyn Model>> {
        if self.warns_of_slow_cpu {
            log::warn!(
                "there are no fast kernels for this processor, so the much slower portable ones will run"
            );
        }
        loader.clone().load(self.cpu.sibling()?, context, step_rows)
    }

    /// `None` if the CPU is to take the `what` instead.
    fn try_gpu(&self, gpu: &SharedGpu, workload: &Workload<'_>, what: &str) -> Result<Option<GpuLoad>> {
        let error = match gpu.load(workload) {
            Ok(loaded) => return Ok(Some(loaded)),
            Err(error) => error,
        };
        match device_fault(&error) {
            None => Err(error),
            Some(fault) if self.is_gpu_named => Err(unusable_device(&gpu.name(), fault).into()),
            Some(fault) => {
                log::warn!("{} cannot take the {what}, so that runs on the CPU: {fault}", gpu.name());
                Ok(None)
            }
        }
    }
}

/// What went wrong with the device, unless it is a file that is at fault.
fn device_fault(error: &Error) -> Option<&BackendError> {
    match error {
        Error::InDrafter(error) => device_fault(error),
        Error::Backend(error) if !matches!(error, BackendError::File(_)) => Some(error),
        _ => None,
    }
}
