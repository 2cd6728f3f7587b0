//! Choosing a GPU, and checking it before its first use.

mod auto;
mod cache;
mod plan;

use indicatif::HumanBytes;
use shohin_backend::{Backend, Error as BackendError};
use shohin_cpu::Cpu;
use shohin_engine::{ImageEncoder, Projector};
use shohin_gpu::{Adapter, Api, Gpu, Report};

pub use self::auto::{SpeedComparison, choose_again};
use self::cache::DeviceCache;
pub use self::plan::{GpuMemory, MemoryPlan};
use crate::devices::{GpuLoad, Weights};
use crate::error::unusable_device;
use crate::workload::in_drafter;
use crate::{Device, Room, Workload};

/// A projector goes on the GPU only if the KV cache then still holds this many tokens, or the whole context.
const TOKENS_BEFORE_PROJECTOR: usize = 32_768;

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

    /// `None` if the device would be too small even with nothing else on it.
    pub fn room_for(&self, workload: &Workload<'_>) -> Option<Room> {
        let now = GpuMemory::of(&self.0).ok()?;
        let empty = GpuMemory { free: now.free + self.0.usage().ok()?.total, held_kv: 0, ..now };
        let fits = |memory| MemoryPlan::new(workload, memory).is_ok_and(|plan| plan.fits());
        if fits(now) { Some(Room::Enough) } else { fits(empty).then_some(Room::AfterUnloading) }
    }

    pub fn image_encoder(&self, projector: Projector) -> Box<dyn ImageEncoder> {
        projector.into_encoder(self.0.sibling())
    }

    pub fn load(&self, workload: &Workload<'_>) -> shohin_engine::Result<GpuLoad> {
        load_planned(&self.0, workload, GpuMemory::of(&self.0)?)
    }
}

/// Loads `workload` by its plan for `memory`, or says why it does not fit before any weight is read.
pub fn load_planned(gpu: &Gpu, workload: &Workload<'_>, memory: GpuMemory) -> shohin_engine::Result<GpuLoad> {
    let plan = MemoryPlan::new(workload, memory)?;
    plan.require_room(plan.tokens)?;
    log::info!("{} has {plan}", gpu.name());
    if plan.step_rows < workload.step_rows {
        log::info!(
            "a buffer of {} holds the logits of {} tokens, so -ub is lowered to that",
            gpu.name(),
            plan.step_rows
        );
    }
    let fixed_bytes = || gpu.usage().map(|usage| usage.total - usage.kv);
    let before = fixed_bytes()?;
    let load = |loader: &shohin_engine::ModelLoader<'_>| {
        loader.clone().load(gpu.sibling().packing_trits(plan.packs_trits), workload.context(), plan.step_rows)
    };
    let model = load(&workload.model)?;
    let small_model = workload.small_model.as_ref().map(load).transpose().map_err(in_drafter)?;
    gpu.reserve_scratch(plan.usage.scratch)?;
    // Only reading the weights shows whether they need a wider layout than their type suggests.
    let excess = fixed_bytes()?.saturating_sub(before + plan.usage.total - plan.usage.kv);
    let kv_bytes = plan.kv.saturating_sub(excess);
    if excess > 0 {
        log::info!(
            "its weights took {} more than planned, which comes out of the KV",
            HumanBytes(excess as u64)
        );
        plan.require_room(model.info().tokens_in(kv_bytes))?;
    }
    let is_enough =
        |&left: &usize| model.info().tokens_in(left) >= workload.context().min(TOKENS_BEFORE_PROJECTOR);
    let beside_projector =
        workload.projector_bytes.map(|bytes| kv_bytes.saturating_sub(bytes)).filter(is_enough);
    if workload.projector_bytes.is_some() && beside_projector.is_none() {
        log::info!(
            "the projector would leave too little memory for KV, so images will be encoded on the CPU"
        );
    }
    let kv_bytes = beside_projector.unwrap_or(kv_bytes);
    gpu.limit_kv(kv_bytes);
    Ok(GpuLoad {
        weights: Weights { model, small_model },
        kv_bytes,
        has_room_for_projector: beside_projector.is_some(),
    })
}

/// The name and the memory of each GPU that `device` may mean. None of them is checked or timed.
pub fn memories(device: &Device) -> Result<Vec<(String, Result<GpuMemory>)>> {
    let adapters = match device {
        Device::Gpu(name) => vec![find(name)?],
        Device::Auto => auto::candidates(),
        Device::Cpu => Vec::new(),
    };
    let memory = |adapter: &Adapter| GpuMemory::of(&adapter.open(&cache::folder(), 1)?);
    Ok(adapters.iter().map(|adapter| (adapter.to_string(), memory(adapter))).collect())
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
            let cause =
                api.and_then(Adapter::explain_absence).map(|cause| format!(": {cause}")).unwrap_or_default();
            let others = Adapter::all(&Api::ALL).into_iter().map(|adapter| format!(", {adapter}"));
            BackendError::Unavailable(format!(
                "there is no device {name:?}{cause}; --device can be auto, cpu{}",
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
