//! What wgpu does not pass on from Vulkan and Metal: how much memory is free, and why there is no device.

#![expect(unsafe_code, reason = "it calls the drivers under wgpu")]

pub use self::system::{absence, free_bytes};

/// Past this share of a Vulkan heap's budget, wgpu is told to refuse an allocation. A driver might swap, or fail later.
pub const MAX_MEMORY_PERCENT: u8 = 95;

#[cfg(not(target_vendor = "apple"))]
mod system {
    use ash::vk;

    use super::MAX_MEMORY_PERCENT;
    use crate::Api;

    /// What wgpu will still allocate. `allocated` stands in for the heap's usage if the driver does not report that.
    pub fn free_bytes(device: &wgpu::Device, allocated: u64) -> Option<u64> {
        // SAFETY: the device is only asked about.
        let device = unsafe { device.as_hal::<wgpu::hal::api::Vulkan>() }?;
        let (instance, physical) = (device.shared_instance(), device.raw_physical_device());
        // SAFETY: the physical device is this instance's.
        let memory = unsafe { instance.raw_instance().get_physical_device_memory_properties(physical) };
        // wgpu takes the first type of memory that is the device's own.
        let is_local =
            |kind: &&vk::MemoryType| kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL);
        let heap = memory.memory_types_as_slice().iter().find(is_local)?.heap_index as usize;

        let has_budget = instance.instance_api_version() >= vk::API_VERSION_1_1
            && device.enabled_device_extensions().contains(&ash::ext::memory_budget::NAME);
        let (budget, used) = if has_budget {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the instance has this call, and the device has the extension.
            unsafe {
                instance.raw_instance().get_physical_device_memory_properties2(physical, &mut properties)
            };
            (budget.heap_budget[heap], budget.heap_usage[heap])
        } else {
            (memory.memory_heaps[heap].size, allocated)
        };
        Some((budget / 100 * u64::from(MAX_MEMORY_PERCENT)).saturating_sub(used))
    }

    /// Why wgpu lists no device of `api`, and what would help.
    pub fn absence(api: Api) -> &'static str {
        if api == Api::Metal {
            return "only Apple's systems have Metal";
        }
        // SAFETY: loading the library runs only its own set-up, as wgpu has just done.
        match (unsafe { ash::Entry::load() }.is_ok(), cfg!(windows)) {
            (false, false) => {
                "the Vulkan loader, libvulkan.so.1, is missing; install libvulkan1 (Debian, Ubuntu), \
                 vulkan-loader (Fedora) or vulkan-icd-loader (Arch), and your GPU's driver"
            }
            (false, true) => {
                "the Vulkan loader, vulkan-1.dll, is missing; it comes with your GPU maker's driver"
            }
            (true, false) => {
                "the Vulkan loader finds no driver for a GPU here; install NVIDIA's, or for AMD and Intel \
                 Mesa's (mesa-vulkan-drivers), and see that you may open /dev/dri"
            }
            (true, true) => "the Vulkan loader finds no driver for a GPU here; install your GPU maker's",
        }
    }
}

#[cfg(target_vendor = "apple")]
mod system {
    use objc2_metal::MTLDevice;

    use crate::Api;

    /// What is left of the working set that Metal recommends. That does not depend on what other programs hold at the
    /// moment, since macOS makes them give way.
    pub fn free_bytes(device: &wgpu::Device, _allocated: u64) -> Option<u64> {
        // SAFETY: the device is only asked about.
        let device = unsafe { device.as_hal::<wgpu::hal::api::Metal>() }?;
        let device = device.raw_device();
        Some(device.recommendedMaxWorkingSetSize().saturating_sub(device.currentAllocatedSize() as u64))
    }

    /// Why wgpu lists no device of `api`, and what would help.
    pub fn absence(api: Api) -> &'static str {
        match api {
            Api::Metal => "Metal reports no GPU, as in some virtual machines",
            _ => "on Apple's systems the GPU is reached through Metal; use --device metal",
        }
    }
}
