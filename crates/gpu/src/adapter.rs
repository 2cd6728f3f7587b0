//! The GPUs of this machine.

use std::fmt;
use std::path::Path;

use shohin_backend::Result;

use crate::Gpu;
use crate::cuda::{self, Card};
use crate::device::Api;
use crate::wgpu_device::{self, WgpuDevice};
use crate::wgpu_driver;

enum Handle {
    Wgpu(wgpu::Adapter),
    Cuda(Card),
}

/// A GPU that has not been opened.
pub struct Adapter {
    /// The API through which the GPU is used.
    pub api: Api,
    /// The GPU's index among those of its API.
    pub index: usize,
    /// The name that the driver reports.
    pub name: String,
    /// The driver's version.
    pub driver: String,
    /// Whether it is a software renderer that runs on the CPU.
    pub is_software: bool,
    /// Whether it has memory of its own.
    pub is_discrete: bool,
    handle: Handle,
}

impl Adapter {
    /// The GPUs of `apis`, the likeliest to be fast first. Empty if there are no drivers.
    pub fn all(apis: &[Api]) -> Vec<Self> {
        let mut all = Vec::new();
        let cards = apis.contains(&Api::Cuda).then(cuda::cards).and_then(std::result::Result::ok);
        for (index, card) in cards.into_iter().flatten().enumerate() {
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

    /// Why `api` has no GPU, and what would help. `None` if it has one.
    pub fn explain_absence(api: Api) -> Option<String> {
        match api {
            Api::Cuda => cuda::cards().err(),
            _ => Self::all(&[api]).is_empty().then(|| wgpu_driver::absence(api).to_owned()),
        }
    }

    /// The name for `--device`, such as `Vulkan0`, as in llama.cpp.
    pub fn id(&self) -> String {
        format!("{}{}", self.api, self.index)
    }

    /// Opens the GPU without a self-check. Compiled kernels are kept in `cache`, and `threads` threads compile kernels
    /// and pack weights.
    pub fn open(&self, cache: &Path, threads: usize) -> Result<Gpu> {
        let title = format!("{} {}", self.api, self.name);
        match &self.handle {
            Handle::Wgpu(adapter) => {
                let (device, device_info) = WgpuDevice::open(adapter, title)?;
                Gpu::new(Box::new(device), device_info, threads)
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
