//! The GPUs of this machine.

use std::fmt;
use std::path::Path;

use shohin_backend::Result;

use crate::Gpu;
use crate::cuda::{self, Card};
use crate::wgpu_device::{self, WgpuDevice};

/// A way to reach a GPU, the fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "their names")]
pub enum Api {
    Cuda,
    Metal,
    Vulkan,
}

impl Api {
    /// Every one.
    pub const ALL: [Self; 3] = [Self::Cuda, Self::Metal, Self::Vulkan];
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["CUDA", "Metal", "Vulkan"][*self as usize])
    }
}

enum Handle {
    Wgpu(wgpu::Adapter),
    Cuda(Card),
}

/// A GPU that has not been opened.
pub struct Adapter {
    /// How it is reached.
    pub api: Api,
    /// Its number among those that are reached that way.
    pub index: usize,
    /// What its driver calls it.
    pub name: String,
    /// The version of that driver.
    pub driver: String,
    /// Whether it is the CPU in disguise.
    pub is_software: bool,
    /// Whether it has memory of its own.
    pub is_discrete: bool,
    handle: Handle,
}

impl Adapter {
    /// Those of some `apis`, the likeliest to be fast first. It is empty where there are no drivers.
    pub fn all(apis: &[Api]) -> Vec<Self> {
        let mut all = Vec::new();
        for (index, card) in apis.contains(&Api::Cuda).then(cuda::cards).into_iter().flatten().enumerate() {
            let (name, driver, is_discrete) = (card.name.clone(), card.driver.clone(), card.is_discrete);
            all.push(Self {
                api: Api::Cuda,
                index,
                name,
                driver,
                is_software: false,
                is_discrete,
                handle: Handle::Cuda(card),
            });
        }
        let wants_others = apis.iter().any(|&api| api != Api::Cuda);
        for (api, adapter) in wants_others
            .then(wgpu_device::adapters)
            .into_iter()
            .flatten()
            .filter(|(api, _)| apis.contains(api))
        {
            let info = adapter.get_info();
            all.push(Self {
                api,
                index: all.iter().filter(|other| other.api == api).count(),
                name: info.name,
                driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
                is_software: info.device_type == wgpu::DeviceType::Cpu,
                is_discrete: info.device_type == wgpu::DeviceType::DiscreteGpu,
                handle: Handle::Wgpu(adapter),
            });
        }
        all.sort_by_key(|adapter| (adapter.is_software, !adapter.is_discrete, adapter.api));
        all
    }

    /// Something like `Vulkan0`, as llama.cpp has it.
    pub fn id(&self) -> String {
        format!("{}{}", self.api, self.index)
    }

    /// It is not checked. Kernels that had to be compiled are kept in `cache`, and `threads` compile and pack.
    pub fn open(&self, cache: &Path, threads: usize) -> Result<Gpu> {
        let title = format!("{} {}", self.api, self.name);
        match &self.handle {
            Handle::Wgpu(adapter) => {
                let (device, facts) = WgpuDevice::open(adapter, title)?;
                Gpu::new(Box::new(device), facts, threads)
            }
            Handle::Cuda(card) => cuda::open(card.open(cache)?, title, threads),
        }
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id(), self.name)
    }
}
