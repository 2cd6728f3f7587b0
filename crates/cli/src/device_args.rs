//! The flags that say where a model runs.

use clap::Args;
use shohin_engine::ModelInfo;
use shohin_runtime::{Device, Options};

#[derive(Args, Clone)]
pub struct DeviceArgs {
    /// [-dev] auto, cpu, cuda, vulkan, metal, or an id or part of a name from --list-devices [default: $SHOHIN_DEVICE, or auto]
    #[arg(long, alias = "dev", value_name = "DEVICE")]
    device: Option<String>,
    /// [-ngl] 0 is --device cpu. A model is never split, so any other number puts all of it on the device
    #[arg(long, aliases = ["ngl", "gpu-layers"], value_name = "N")]
    n_gpu_layers: Option<String>,
    /// [-ngld] 0 keeps a small model that drafts on the CPU
    #[arg(long, aliases = ["ngld", "gpu-layers-draft", "spec-draft-ngl"], value_name = "N")]
    n_gpu_layers_draft: Option<String>,
    /// [-devd] none or cpu is -ngld 0. Otherwise a drafter has the model's device
    #[arg(long, alias = "devd", value_name = "DEVICE")]
    device_draft: Option<String>,
}

impl DeviceArgs {
    pub fn apply(&self, options: &mut Options) {
        let named = self
            .device
            .clone()
            .or_else(|| std::env::var("SHOHIN_DEVICE").ok().filter(|name| !name.is_empty()));
        let mut names = named.as_deref().unwrap_or("auto").split(',');
        options.device = parse(names.next().unwrap_or_default());
        if names.next().is_some() {
            log::warn!("a model runs on one device, so only the first that --device names is used");
        }
        if layers(&self.n_gpu_layers) == Some(0) {
            if let Device::Gpu(name) = &options.device {
                log::warn!("-ngl is 0, so the CPU is used and not {name}");
            }
            options.device = Device::Cpu;
        }
        options.drafter_on_cpu = layers(&self.n_gpu_layers_draft) == Some(0)
            || self.device_draft.as_deref().map(parse) == Some(Device::Cpu);
    }

    /// Warns if the model is not on the device that these flags ask for.
    pub fn warn_if_unmet(&self, info: &ModelInfo) {
        let blocks = info.config.blocks;
        let is_on_cpu = info.device_name == shohin_cpu::NAME;
        let asks_for_gpu =
            |flag: &Option<String>| flag.as_deref().is_some_and(|flag| flag != "0" && flag != "auto");
        if is_on_cpu && (asks_for_gpu(&self.n_gpu_layers) || asks_for_gpu(&self.n_gpu_layers_draft)) {
            log::warn!("no GPU is in use, so -ngl and -ngld have no effect and everything runs on the CPU");
        } else if let Some(layers) = layers(&self.n_gpu_layers).filter(|layers| (1..blocks).contains(layers))
        {
            log::warn!(
                "-ngl is {layers}, but a model is never split: all its {blocks} layers are on the GPU"
            );
        }
    }

    /// Returns these flags, or `base` if these choose no device.
    pub fn with_defaults_from(self, base: &Self) -> Self {
        if self.device.is_none() && self.n_gpu_layers.is_none() { base.clone() } else { self }
    }
}

/// Parses a device's name. llama.cpp calls the CPU `none`.
fn parse(name: &str) -> Device {
    match name.to_lowercase().as_str() {
        "auto" => Device::Auto,
        "cpu" | "none" => Device::Cpu,
        _ => Device::Gpu(name.to_owned()),
    }
}

/// The number of layers in an `-ngl` flag. `None` if the flag is absent or means every layer, as `all` and -1 do.
fn layers(flag: &Option<String>) -> Option<usize> {
    flag.as_deref()?.parse().ok()
}
