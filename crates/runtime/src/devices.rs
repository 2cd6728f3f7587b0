//! The thread pools, GPUs and memory budgets that models share, and each model's place on them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use shohin_backend::Error as BackendError;
use shohin_cpu::{Cpu, Isa, Threads};
use shohin_engine::{Budget, Error, ImageEncoder, Model, ModelLoader, Projector, Result};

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
    /// What each `--device` has turned out to mean. `None` is the CPU.
    gpus: Mutex<Vec<(Device, Option<BudgetedGpu>)>>,
    host_budget: Budget,
    /// The user's limit on each device's shared budget.
    kv_limit: Option<usize>,
}

type BudgetedGpu = (SharedGpu, Budget);

/// Whether there is memory for a model, from the best case to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    /// It fits beside the models that are loaded.
    Enough,
    /// Some of those must go first.
    AfterUnloading,
    /// It is too large for the GPU, and fits on the CPU.
    OnlyOnCpu,
    /// It is too large for the GPU, and fits on the CPU once other models have gone.
    OnCpuAfterUnloading,
    /// It needs so many bytes, and the machine has fewer.
    Never(usize),
}

impl Default for Devices {
    fn default() -> Self {
        Self::new(None)
    }
}

impl Devices {
    pub fn new(kv_limit: Option<usize>) -> Self {
        Self { cpus: Mutex::default(), gpus: Mutex::default(), host_budget: Budget::new(0), kv_limit }
    }

    /// The devices that `options` ask for.
    pub fn place(&self, options: &Options, stays_on_gpu: bool) -> Result<Placement<'_>> {
        let threads = options.threads.unwrap_or_else(shohin_platform::default_threads);
        let batch = options.batch_threads.unwrap_or(threads);
        let cpu = self.cpu(options.isa, Threads { decoding: threads, batch })?;
        let wants_cpu =
            options.device == Device::Cpu || options.device == Device::Auto && options.isa.is_some();
        Ok(Placement {
            devices: self,
            warns_of_slow_cpu: options.isa.is_none() && cpu.isa() == Isa::Portable,
            cpu,
            gpu: if wants_cpu { None } else { self.gpu(&options.device, threads)? },
            insists_on_gpu: stays_on_gpu || matches!(options.device, Device::Gpu(_)),
            drafter_on_cpu: options.drafter_on_cpu,
            cache_bytes: options.cache_bytes,
        })
    }

    /// Sizes the host's shared budget for the memory that is available, of which `coming` bytes are about to be taken.
    pub fn resize_host_budget(&self, coming: usize) {
        let share = |free: usize| {
            ((free + self.host_budget.used()).saturating_sub(coming) as f64 * KV_SHARE) as usize
        };
        let default = || shohin_platform::available_memory().map_or(FALLBACK_KV_BYTES, share);
        self.host_budget.set_limit(self.kv_limit.unwrap_or_else(default));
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

    fn gpu(&self, device: &Device, threads: usize) -> Result<Option<BudgetedGpu>> {
        let mut gpus = lock(&self.gpus);
        gpus.retain(|(_, gpu)| gpu.as_ref().is_none_or(|(gpu, _)| !gpu.is_lost()));
        if let Some((_, known)) = gpus.iter().find(|(name, _)| name == device) {
            return Ok(known.clone());
        }
        let chosen = SharedGpu::open(device, threads)?.map(|chosen| {
            // Two names may mean one card, which must have one budget.
            let same =
                gpus.iter().filter_map(|(_, gpu)| gpu.as_ref()).find(|(gpu, _)| gpu.name() == chosen.name());
            same.cloned().unwrap_or_else(|| (chosen, Budget::new(0)))
        });
        gpus.push((device.clone(), chosen.clone()));
        Ok(chosen)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What one model and its drafter may run on.
pub struct Placement<'a> {
    devices: &'a Devices,
    cpu: Cpu,
    gpu: Option<BudgetedGpu>,
    /// Whether nothing but the GPU will do, as when it was asked for by name.
    insists_on_gpu: bool,
    drafter_on_cpu: bool,
    warns_of_slow_cpu: bool,
    cache_bytes: Option<usize>,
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
    /// Whether memory has been left for the workload's projector.
    pub has_room_for_projector: bool,
}

/// A workload on its device.
pub struct Placed {
    pub weights: Weights,
    pub budget: Budget,
    pub is_on_gpu: bool,
    /// Whether the GPU has room for the projector too.
    pub offloads_projector: bool,
}

impl Placement<'_> {
    /// `on_cpu` is the memory that the weights of other models take on the CPU.
    pub fn room_for(&self, workload: &Workload<'_>, on_cpu: usize) -> Room {
        if let Some((gpu, _)) = &self.gpu {
            let small_model = workload.small_model.clone().filter(|_| !self.drafter_on_cpu);
            match gpu.room_for(&Workload { small_model, ..workload.clone() }) {
                Some(room) => return room,
                // Loading will say what is wrong.
                None if self.insists_on_gpu => return Room::OnlyOnCpu,
                None => {}
            }
        }
        let needed = workload.host_bytes();
        let free = shohin_platform::available_memory()
            .map_or(usize::MAX, |free| free + self.devices.host_budget.used());
        match (needed <= free, self.gpu.is_some()) {
            _ if needed > free.saturating_add(on_cpu) => Room::Never(needed),
            (true, false) => Room::Enough,
            (false, false) => Room::AfterUnloading,
            (true, true) => Room::OnlyOnCpu,
            (false, true) => Room::OnCpuAfterUnloading,
        }
    }

    /// If a GPU that was not named cannot take everything, first a small drafter and then the model go to the CPU.
    pub fn load(&self, workload: &Workload<'_>) -> Result<Placed> {
        if let Some((gpu, budget)) = &self.gpu {
            let model_alone = Workload { small_model: None, ..workload.clone() };
            let with_drafter = workload.small_model.is_some() && !self.drafter_on_cpu;
            let attempts =
                with_drafter.then_some((workload, "drafter")).into_iter().chain([(&model_alone, "model")]);
            for (attempt, what) in attempts {
                let Some(GpuLoad { mut weights, kv_bytes, has_room_for_projector }) =
                    self.try_gpu(gpu, attempt, what)?
                else {
                    continue;
                };
                if weights.small_model.is_none() {
                    weights.small_model = self.load_small_model_on_cpu(workload, &*weights.model)?;
                }
                budget.set_limit(self.devices.kv_limit.unwrap_or(usize::MAX).min(kv_bytes));
                let own_budget = self.cache_bytes.filter(|&bytes| bytes < kv_bytes).map(Budget::new);
                return Ok(Placed {
                    weights,
                    budget: own_budget.unwrap_or_else(|| budget.clone()),
                    is_on_gpu: true,
                    offloads_projector: has_room_for_projector,
                });
            }
        }
        self.devices.resize_host_budget(workload.host_bytes());
        let model = self.load_on_cpu(&workload.model, workload.context(), workload.step_rows)?;
        let weights = Weights { small_model: self.load_small_model_on_cpu(workload, &*model)?, model };
        self.devices.resize_host_budget(0);
        let budget = self.cache_bytes.map_or_else(|| self.devices.host_budget.clone(), Budget::new);
        Ok(Placed { weights, budget, is_on_gpu: false, offloads_projector: false })
    }

    /// The encoder for the projector of a model that has been `placed`.
    pub fn image_encoder(&self, projector: Projector, placed: &Placed) -> Result<Box<dyn ImageEncoder>> {
        Ok(match self.gpu.as_ref().filter(|_| placed.offloads_projector) {
            Some((gpu, _)) => gpu.image_encoder(projector),
            None => projector.into_encoder(self.cpu.sibling()?),
        })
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
            Some(fault) if self.insists_on_gpu => Err(unusable_device(&gpu.name(), fault).into()),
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
