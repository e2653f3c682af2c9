//! The parts of a front end's `Device` that need only wgpu.

use std::sync::Arc;

use burn_offload_core::device::{Capabilities, Chunk, DeviceMemory, Fault, TransportKind};
use burn_offload_core::size::Rounded;
use burn_offload_core::storage::{HostAccess, HostAllocator, Pages, Pinning};
use burn_offload_core::tensor::Padding;

use super::host_buffers::HostBuffers;
use super::{memory, wgpu};

/// WebGPU lets no device ask more of the offset of a buffer's binding.
const ALIGNMENT: usize = 256;

/// The default is for a device that CubeCL does not show, as it does only to whoever starts one. All
/// weights must then be written through CubeCL.
#[derive(Clone, Default)]
pub struct Transport {
    device: Option<wgpu::Device>,
    is_unified: bool,
    /// `None` also on a graphics API for which they cannot be made.
    host_buffers: Option<Arc<HostBuffers>>,
}

impl Transport {
    pub fn new(
        adapter: &wgpu::Adapter,
        device: wgpu::Device,
        queue: wgpu::Queue,
    ) -> Result<Self, Fault> {
        let wgpu::AdapterInfo { device_type, backend, .. } = adapter.get_info();
        Ok(Self {
            is_unified: matches!(
                device_type,
                wgpu::DeviceType::IntegratedGpu | wgpu::DeviceType::Cpu
            ),
            host_buffers: HostBuffers::open(backend, &device, queue)?,
            device: Some(device),
        })
    }

    /// For a device that could not be started.
    pub fn refusal(cause: impl std::fmt::Display) -> Fault {
        Fault(format!(
            "wgpu has no such GPU. Install a Vulkan driver for it, or choose another device. CubeCL \
             reports: {cause}"
        ))
    }

    pub fn capabilities(&self) -> Capabilities {
        let kind = match self.host_buffers {
            Some(_) => TransportKind::Wgpu,
            None => TransportKind::WgpuWrites,
        };
        Capabilities::in_place(kind, Padding::Aligned(ALIGNMENT))
    }

    pub fn memory(&self) -> Option<DeviceMemory> {
        memory::of(self.device.as_ref()?, self.is_unified)
    }

    pub fn host_access(&self) -> HostAccess {
        let allocator = |buffers: Arc<HostBuffers>| -> HostAllocator {
            Arc::new(move |bytes| buffers.allocate(bytes))
        };
        HostAccess {
            allocator: self.host_buffers.clone().map(allocator),
            is_unified: self.is_unified,
        }
    }

    /// Only the allocator's memory is pinned. Other weights go through the staging ring, if that
    /// has such memory.
    pub fn pin(&self, pages: &Pages) {
        pages.pin_with(|_| {
            self.host_buffers.as_ref().map_or(Pinning::Needless, |_| Pinning::Refused)
        });
    }

    /// Whether a block of this size would fit now, as far as is known. Without this check some
    /// drivers would put it in host memory, where kernels read it slowly.
    pub fn has_room(&self, bytes: u64) -> Result<bool, Fault> {
        let largest = self.device.as_ref().map_or(u64::MAX, |it| it.limits().max_buffer_size);
        if bytes > largest {
            return Err(Fault(format!(
                "wgpu allows no buffer above {} on this GPU, and {} are needed. Lower the weight \
                 budget, or choose a smaller `StorageFormat`",
                Rounded(largest),
                Rounded(bytes)
            )));
        }
        Ok(self.memory().is_none_or(|memory| bytes <= memory.free))
    }

    /// Submits a copy into the block that lies at `start` of `target`. Returns `false` if the chunk
    /// is not in a host buffer, and must be written through CubeCL.
    #[must_use]
    pub fn copy(&self, chunk: &Chunk, (target, start): &(wgpu::Buffer, u64)) -> bool {
        let offset = start + chunk.offset;
        self.host_buffers.as_ref().is_some_and(|it| it.copy(&chunk.bytes, target, offset))
    }
}
