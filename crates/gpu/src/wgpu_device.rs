//! Vulkan and Metal, through wgpu.

#![expect(unsafe_code, reason = "shaders are compiled without run-time checks")]

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, OnceLock};

use pollster::block_on;
use shohin_backend::{Error, Result};
use wgpu::{BufferUsages, ErrorFilter};

use crate::Kernel;
use crate::device::{Api, BINDINGS, Device, DeviceInfo, Id, Launch, PARAMS, Region};
use crate::wgpu_driver::{self, MAX_MEMORY_PERCENT};

/// The Vulkan and Metal adapters. Empty if there is no driver.
pub fn adapters() -> Vec<(Api, wgpu::Adapter)> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    (descriptor.backends, descriptor.flags) =
        (wgpu::Backends::VULKAN | wgpu::Backends::METAL, wgpu::InstanceFlags::empty());
    descriptor.memory_budget_thresholds.for_resource_creation = Some(MAX_MEMORY_PERCENT);
    let api = |adapter: &wgpu::Adapter| {
        if adapter.get_info().backend == wgpu::Backend::Metal { Api::Metal } else { Api::Vulkan }
    };
    let adapters = block_on(wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::all()));
    adapters.into_iter().map(|adapter| (api(&adapter), adapter)).collect()
}

struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    bindings: usize,
}

pub struct WgpuDevice {
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// The first error that wgpu reported.
    fault: Arc<OnceLock<String>>,
    buffers: HashMap<Id, wgpu::Buffer>,
    pipelines: HashMap<Kernel, Pipeline>,
    bind_groups: HashMap<(Kernel, [Id; BINDINGS]), wgpu::BindGroup>,
    bind_groups_made: usize,
    readback: Option<wgpu::Buffer>,
    last_launches: Vec<Launch>,
    /// `last_launches`, encoded ahead. A command buffer runs only once, so the next is encoded while the device is
    /// busy.
    encoded: Option<Vec<wgpu::CommandBuffer>>,
}

impl WgpuDevice {
    pub fn open(adapter: &wgpu::Adapter, title: String) -> Result<(Self, DeviceInfo)> {
        let (limits, info) = (adapter.limits(), adapter.get_info());
        let needs = [
            (
                "push constants",
                adapter.features().contains(wgpu::Features::IMMEDIATES)
                    && limits.max_immediate_size as usize >= 4 * PARAMS,
            ),
            ("enough storage buffers", limits.max_storage_buffers_per_shader_stage as usize >= BINDINGS),
            (
                "workgroups of 256",
                limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) >= 256,
            ),
            ("32 KiB of workgroup memory", limits.max_compute_workgroup_storage_size >= 32 << 10),
        ];
        if let Some((need, _)) = needs.iter().find(|(_, is_met)| !is_met) {
            return Err(Error::Unavailable(format!("it lacks {need}")));
        }
        let max_words = (limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) / 16 * 4)
            .min(1 << 30) as usize;
        let descriptor = wgpu::DeviceDescriptor {
            required_features: wgpu::Features::IMMEDIATES,
            required_limits: limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = block_on(adapter.request_device(&descriptor))
            .map_err(|error| Error::Unavailable(error.to_string()))?;
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = on_error.set(one_line(&error))));
        device.set_device_lost_callback(move |_, message| _ = on_loss.set(one_line(&message)));
        let device_info = DeviceInfo {
            title,
            software: format!("{} {}", info.driver, info.driver_info),
            max_words,
            has_tensor_cores: false,
            has_byte_products: false,
            reports_lost_work: false,
            shares_memory: info.device_type != wgpu::DeviceType::DiscreteGpu,
            is_dry_run: false,
        };
        let device = Self {
            device,
            queue,
            fault,
            buffers: HashMap::new(),
            pipelines: HashMap::new(),
            bind_groups: HashMap::new(),
            bind_groups_made: 0,
            readback: None,
            last_launches: Vec::new(),
            encoded: None,
        };
        Ok((device, device_info))
    }

    fn health(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(Error::Lost(fault.clone())))
    }

    fn wait(&mut self) -> Result<()> {
        let outcome = self.device.poll(wgpu::PollType::wait_indefinitely());
        self.health().and(outcome.map(drop).map_err(|error| Error::Lost(error.to_string())))
    }

    fn new_buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let scope = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        });
        let is_refused = block_on(scope.pop()).is_some();
        self.health().and(if is_refused { Err(Error::OutOfMemory(bytes)) } else { Ok(buffer) })
    }

    /// A command buffer for each of the [watchdog](crate::watchdog)'s pieces.
    fn encode(&mut self, launches: &[Launch]) -> Vec<wgpu::CommandBuffer> {
        let pieces = launches.split_inclusive(|launch| launch.kernel == Kernel::Count);
        pieces.map(|piece| self.encode_piece(piece)).collect()
    }

    fn encode_piece(&mut self, launches: &[Launch]) -> wgpu::CommandBuffer {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for &Launch { kernel, groups: [x, y, z], bindings, params } in launches {
            let pipeline = self.pipelines.entry(kernel).or_insert_with(|| new_pipeline(&self.device, kernel));
            let bind_group = self.bind_groups.entry((kernel, bindings)).or_insert_with(|| {
                let entry = |(id, binding)| wgpu::BindGroupEntry {
                    binding,
                    resource: self.buffers[id].as_entire_binding(),
                };
                let entries: Vec<_> = bindings[..pipeline.bindings].iter().zip(0..).map(entry).collect();
                self.bind_groups_made += 1;
                self.device.create_bind_group(&wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.layout,
                    entries: &entries,
                })
            });
            pass.set_pipeline(&pipeline.pipeline);
            pass.set_bind_group(0, &*bind_group, &[]);
            pass.set_immediates(0, bytemuck::cast_slice(&params));
            pass.dispatch_workgroups(x, y, z);
        }
        drop(pass);
        encoder.finish()
    }

    /// Copies the `wanted` regions, `bytes` in all, to a buffer that the host can map.
    fn encode_readback(
        &mut self,
        wanted: &[Region],
        bytes: usize,
    ) -> Result<(wgpu::CommandBuffer, wgpu::Buffer)> {
        let readback = match self.readback.take().filter(|buffer| buffer.size() >= bytes as u64) {
            Some(buffer) => buffer,
            None => self.new_buffer(bytes.max(1 << 20), BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
        };
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut offset = 0;
        for (id, words) in wanted {
            encoder.copy_buffer_to_buffer(
                &self.buffers[id],
                4 * words.start as u64,
                &readback,
                offset,
                4 * words.len() as u64,
            );
            offset += 4 * words.len() as u64;
        }
        Ok((encoder.finish(), self.readback.insert(readback).clone()))
    }
}

impl Device for WgpuDevice {
    fn allocate(&mut self, id: Id, words: usize) -> Result<()> {
        let buffer = self
            .new_buffer(4 * words, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        self.buffers.insert(id, buffer);
        Ok(())
    }

    fn free(&mut self, id: Id) {
        self.encoded = None;
        self.bind_groups.retain(|(_, bindings), _| !bindings.contains(&id));
        self.buffers.remove(&id);
    }

    fn upload(&mut self, id: Id, first_word: usize, words: &[u32]) -> Result<()> {
        self.queue.write_buffer(&self.buffers[&id], 4 * first_word as u64, bytemuck::cast_slice(words));
        self.health()
    }

    fn compile(&mut self, kernels: &[Kernel]) -> Result<()> {
        for &kernel in kernels {
            self.pipelines.entry(kernel).or_insert_with(|| new_pipeline(&self.device, kernel));
        }
        self.health()
    }

    fn submit(&mut self, launches: &[Launch], replays: bool, wanted: &[Region]) -> Result<Vec<Vec<u32>>> {
        // A submission that only copies has just the launch that counts, and comes between steps.
        let is_step = launches.len() > 1;
        let recurs = is_step && launches == self.last_launches;
        let mut pieces = self.encoded.take_if(|_| recurs).unwrap_or_else(|| self.encode(launches));
        let bytes = wanted.iter().map(|(_, words)| 4 * words.len()).sum();
        let (copies, readback) =
            NonZero::new(bytes).map(|bytes| self.encode_readback(wanted, bytes.get())).transpose()?.unzip();
        self.health()?;
        let last = pieces.pop();
        pieces.into_iter().for_each(|piece| _ = self.queue.submit([piece]));
        self.queue.submit(last.into_iter().chain(copies));
        if let Some(buffer) = &readback {
            buffer.map_async(wgpu::MapMode::Read, ..bytes as u64, drop);
        }
        if recurs {
            self.encoded = replays.then(|| self.encode(launches));
        } else if is_step {
            self.encoded = None;
            launches.clone_into(&mut self.last_launches);
        }
        self.wait()?;

        let Some(readback) = readback else { return Ok(vec![Vec::new(); wanted.len()]) };
        let mapped =
            readback.get_mapped_range(..bytes as u64).map_err(|error| Error::Lost(one_line(&error)))?;
        let mut rest = &mapped[..];
        let take = |(_, words): &Region| {
            bytemuck::pod_collect_to_vec(rest.split_off(..4 * words.len()).expect("it was counted"))
        };
        let results = wanted.iter().map(take).collect();
        drop(mapped);
        readback.unmap();
        Ok(results)
    }

    fn plans_made(&self) -> usize {
        self.bind_groups_made
    }

    fn free_bytes(&self) -> Option<usize> {
        let allocated = self.buffers.values().map(wgpu::Buffer::size).sum();
        wgpu_driver::free_bytes(&self.device, allocated).map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
    }
}

fn new_pipeline(device: &wgpu::Device, kernel: Kernel) -> Pipeline {
    let (name, source) = (kernel.name(), kernel.source());
    // The layout is spelled out, since one that is derived leaves out any binding that a variant does not use.
    let entry = |(declaration, binding): (&str, u32)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: !declaration.starts_with("read_write") },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries: Vec<_> = source.split("var<storage, ").skip(1).zip(0..).map(entry).collect();
    let layout =
        device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: Some(&name),
        source: wgpu::ShaderSource::Wgsl(source.as_str().into()),
    };
    // SAFETY: the kernels' loops end, and they keep within their buffers, which a test runs under AddressSanitizer to see.
    let module =
        unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(&name),
        layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 4 * PARAMS as u32,
        })),
        module: &module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    Pipeline { pipeline, layout, bindings: entries.len() }
}

fn one_line(error: &impl ToString) -> String {
    Vec::from_iter(error.to_string().split_whitespace()).join(" ")
}
