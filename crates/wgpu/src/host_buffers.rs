//! Buffers in host memory, which the program writes and the GPU copies from at the link's speed.
//!
//! wgpu's own upload buffers may lie in VRAM. Those for reading back do not, but on CubeCL's device
//! they can be no copy's source, and no buffer can be while it is mapped. Both rules are checked
//! above wgpu-hal, so these buffers are made and mapped there.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use burn_offload_core::device::Fault;
use burn_offload_core::storage::HostBuffer;
use bytes::Bytes;
use parking_lot::Mutex;

use super::wgpu::hal::{self, Device as _};
use super::wgpu::{self, BufferUsages, BufferUses, COPY_BUFFER_ALIGNMENT, PollType};

#[cfg(target_vendor = "apple")]
type Api = hal::api::Metal;
#[cfg(not(target_vendor = "apple"))]
type Api = hal::api::Vulkan;

/// A thread that waits inside wgpu holds up every submission, so copies are polled for.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

pub(super) struct HostBuffers {
    device: wgpu::Device,
    queue: wgpu::Queue,
    by_address: Mutex<BTreeMap<usize, wgpu::Buffer>>,
    /// The sources of submitted copies, which are dropped when those have finished.
    in_flight: Sender<(Receiver<()>, Bytes)>,
}

impl HostBuffers {
    /// Returns `None` unless `backend` is Metal on Apple's systems, or Vulkan on others.
    pub fn open(
        backend: wgpu::Backend,
        device: &wgpu::Device,
        queue: wgpu::Queue,
    ) -> io::Result<Option<Arc<Self>>> {
        if backend != <Api as hal::Api>::VARIANT {
            return Ok(None);
        }
        let ((in_flight, copies), polled) = (mpsc::channel(), device.clone());
        thread::Builder::new().name("offload-wgpu".to_owned()).spawn(move || {
            for (finished, _source) in copies {
                wait_for(&polled, &finished);
            }
        })?;
        let (device, by_address) = (device.clone(), Mutex::default());
        Ok(Some(Arc::new(Self { device, queue, by_address, in_flight })))
    }

    /// Returns `None` if the driver has no room, or allows no buffer of that size.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<HostBuffer> {
        let size = (len as u64).next_multiple_of(COPY_BUFFER_ALIGNMENT);
        (1..=self.device.limits().max_buffer_size).contains(&size).then_some(())?;
        let (raw, start) = self.create_mapped(size)?;
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size,
            usage: BufferUsages::COPY_SRC,
            mapped_at_creation: false,
        };
        // SAFETY: the mapping has `size` bytes, and nothing else has it yet. The buffer was made on
        // this device with that size and usage, is not empty, and is now initialised.
        let buffer = unsafe {
            start.write_bytes(0, size as usize);
            self.device.create_buffer_from_hal::<Api>(raw, &descriptor)
        };
        self.by_address.lock().insert(start.addr().get(), buffer);
        Some(Box::new(Mapped {
            owner: self.clone(),
            bytes: NonNull::slice_from_raw_parts(start, len),
        }))
    }

    fn create_mapped(&self, size: u64) -> Option<(<Api as hal::Api>::Buffer, NonNull<u8>)> {
        let descriptor = hal::BufferDescriptor {
            label: None,
            size,
            usage: BufferUses::MAP_READ | BufferUses::COPY_SRC,
            memory_flags: hal::MemoryFlags::PREFER_COHERENT,
        };
        // SAFETY: the device is not destroyed here, and the size is within its limit. A buffer is
        // mapped once, and is destroyed only while nothing uses it. Unmapping does nothing on Vulkan
        // and Metal, so wgpu may later destroy one that is mapped.
        unsafe {
            let device = self.device.as_hal::<Api>()?;
            let raw = device.create_buffer(&descriptor).ok()?;
            match device.map_buffer(&raw, 0..size) {
                Ok(mapping) if mapping.is_coherent => Some((raw, mapping.ptr)),
                _ => {
                    device.destroy_buffer(raw);
                    None
                }
            }
        }
    }

    /// Submits a copy, and returns whether it could: `bytes` must start at a word of one of these
    /// buffers. Whole words are copied, so `target` must have room for that.
    pub fn copy(&self, bytes: &Bytes, target: &wgpu::Buffer, offset: u64) -> bool {
        let Some((source, start)) = self.find(bytes) else { return false };
        let size = (bytes.len() as u64).next_multiple_of(COPY_BUFFER_ALIGNMENT);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(&source, start, target, offset, size);
        self.queue.submit([encoder.finish()]);
        let (running, finished) = mpsc::channel();
        self.queue.on_submitted_work_done(move || drop(running));
        self.in_flight.send((finished, bytes.clone())).expect("the thread outlives its queue");
        true
    }

    fn find(&self, bytes: &[u8]) -> Option<(wgpu::Buffer, u64)> {
        let (address, buffers) = (bytes.as_ptr().addr(), self.by_address.lock());
        let (start, buffer) = buffers.range(..=address).next_back()?;
        let offset = (address - start) as u64;
        (offset.is_multiple_of(COPY_BUFFER_ALIGNMENT)
            && offset + bytes.len() as u64 <= buffer.size())
        .then(|| (buffer.clone(), offset))
    }
}

/// wgpu runs its callbacks only while someone polls. It panics if the device is lost, and then no copy
/// is running.
fn wait_for(device: &wgpu::Device, finished: &Receiver<()>) {
    while finished.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout)
        && Fault::catch(|| Ok(device.poll(PollType::Poll))).is_ok()
    {}
}

/// Its entry in the owner's table keeps the buffer, and so the mapping, alive.
struct Mapped {
    owner: Arc<HostBuffers>,
    bytes: NonNull<[u8]>,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` would, and the mapping belongs to no thread.
unsafe impl Send for Mapped {}
// SAFETY: a shared reference only reads them.
unsafe impl Sync for Mapped {}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and the GPU never writes them.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Mapped {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. A copy shares the bytes until it has finished, so none is running.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.owner.by_address.lock().remove(&self.bytes.addr().get());
    }
}
