//! A copy stream and pinned memory, straight from the CUDA driver. CubeCL copies every upload
//! through pageable memory, which is why weights bypass it.

mod kernel_cache;
pub mod toolkit;
mod versions;

use std::sync::{Arc, LazyLock};

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

pub use kernel_cache::kernel_cache;
pub use versions::{Version, check_compiler};

use super::{Chunk, DeviceMemory, Fault, Signal};
use crate::storage::{Pages, Pinning, Quota, Reservation, pinnable_memory};

/// What this process may pin, on all cards together.
static PINNABLE: LazyLock<Arc<Quota>> =
    LazyLock::new(|| Quota::new(pinnable_memory().unwrap_or(u64::MAX)));

pub fn require_driver() -> Result<(), Fault> {
    // SAFETY: this only tries to load the driver's library, as any call into it would.
    let is_present = unsafe { sys::is_culib_present() };
    is_present.then_some(()).ok_or_else(|| Fault("no CUDA driver is installed".to_owned()))
}

impl From<DriverError> for Fault {
    fn from(error: DriverError) -> Self {
        Self(format!("the CUDA driver reports {error}"))
    }
}

/// Memory on the copy stream's device.
///
/// # Safety
///
/// `span` must return the address and length of an allocation that lasts as long as `self`.
pub unsafe trait DeviceSpan: Send + Sync + 'static {
    fn span(&self) -> (u64, u64);
}

/// A copy stream in the primary context, which is the one that CubeCL uses.
pub struct CopyStream {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
}

impl CopyStream {
    pub fn open(ordinal: usize) -> Result<Self, Fault> {
        require_driver()?;
        let context = CudaContext::new(ordinal)?;
        Ok(Self { stream: context.new_stream()?, context })
    }

    pub fn make_current(&self) -> Result<(), Fault> {
        Ok(self.context.bind_to_thread()?)
    }

    pub fn wait_for_every_stream(&self) -> Result<(), Fault> {
        Ok(self.context.synchronize()?)
    }

    pub fn memory(&self) -> Result<DeviceMemory, Fault> {
        self.make_current()?;
        let (free, total) = result::mem_get_info()?;
        Ok(DeviceMemory { free: free as u64, total: total as u64 })
    }

    pub fn limits_pinning(&self) -> bool {
        PINNABLE.capacity() < u64::MAX
    }

    pub fn pin(&self, pages: &Pages) {
        let register = |bytes: &[u8], _reservation| {
            self.make_current()?;
            let (start, flags) = (bytes.as_ptr().cast_mut(), sys::CU_MEMHOSTREGISTER_DEVICEMAP);
            // SAFETY: `Pages` keeps the range mapped until the guard has been dropped, which
            // unregisters it. Registering locks the pages and does not write to them.
            unsafe { sys::cuMemHostRegister_v2(start.cast(), bytes.len(), flags) }.result()?;
            Ok::<_, Fault>(Pinned {
                context: self.context.clone(),
                start: start.expose_provenance(),
                _reservation,
            })
        };
        pages.pin_with(|bytes| match PINNABLE.reserve(bytes.len() as u64).map(|it| register(bytes, it)) {
            Some(Ok(guard)) => Pinning::Pinned { _guard: Box::new(guard) },
            Some(Err(fault)) => {
                tracing::warn!(%fault, "could not pin host memory, so copies from it are slower");
                Pinning::Refused
            }
            None => Pinning::Refused,
        });
    }

    /// Pins the pages, and returns the address at which kernels can read them.
    pub fn map(&self, pages: &Pages) -> Option<u64> {
        self.pin(pages);
        matches!(pages.pinning(), Some(Pinning::Pinned { .. })).then_some(())?;
        let (mut address, start) = (0, pages.as_ptr().cast_mut().cast());
        self.make_current().ok()?;
        // SAFETY: the pages are registered, and the driver writes only to `address`.
        let mapped = unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0) };
        mapped.result().ok().map(|()| address)
    }

    /// Copies the start of `source` back, without waiting for any kernel.
    pub fn read(&self, source: &impl DeviceSpan, len: usize) -> Result<Vec<u8>, Fault> {
        self.make_current()?;
        let ((address, length), mut bytes) = (source.span(), vec![0u8; len]);
        assert!(len as u64 <= length, "a read must lie within its block");
        // SAFETY: the source is inside `source`, as just checked. A copy into pageable memory has
        // ended when the call returns, so `bytes` is not written afterwards.
        unsafe { result::memcpy_dtoh_async(&mut bytes, address, self.stream.cu_stream()) }?;
        Ok(bytes)
    }

    /// Starts the copy. Nothing may use that part of `target` until the signal.
    pub fn copy(&self, target: Arc<impl DeviceSpan>, chunk: Chunk) -> Result<Signal, Fault> {
        self.make_current()?;
        let (address, length) = target.span();
        let mut flight = InFlight { stream: Some(self.stream.clone()), _target: target, chunk };
        let Chunk { offset, bytes } = &flight.chunk;
        assert!(offset + bytes.len() as u64 <= length, "a weight must lie within its block");
        // SAFETY: the destination is inside `target`, as just checked. `flight` owns both ends and
        // does not let go of them before the copy ends. Shared bytes never change.
        unsafe { result::memcpy_htod_async(address + offset, bytes, self.stream.cu_stream()) }?;
        let copied = self.stream.record_event(None)?;
        Ok(Box::new(move || {
            copied.synchronize()?;
            flight.finish();
            Ok(())
        }))
    }
}

/// Both ends of a copy that may still be running.
struct InFlight<T> {
    /// `None` once it is known to have ended.
    stream: Option<Arc<CudaStream>>,
    _target: Arc<T>,
    chunk: Chunk,
}

impl<T> InFlight<T> {
    fn finish(&mut self) {
        self.stream = None;
    }
}

impl<T> Drop for InFlight<T> {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            // An error means that the context is dead, and then no copy is running either.
            let _ = stream.synchronize();
        }
    }
}

struct Pinned {
    context: Arc<CudaContext>,
    start: usize,
    _reservation: Reservation,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.start);
        let unpinned = self.context.bind_to_thread().and_then(|()| {
            // SAFETY: `CopyStream::pin` registered this address, and the mapping is still alive.
            unsafe { sys::cuMemHostUnregister(start) }.result()
        });
        if let Err(error) = unpinned {
            tracing::warn!(%error, "could not unpin host memory");
        }
    }
}
