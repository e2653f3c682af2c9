//! The calls that go straight to the CUDA driver. CubeCL copies every upload through pageable
//! memory, which is why weights bypass it.

use std::path::Path;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

use crate::storage::{Pages, Pinning};
use crate::transport::{DeviceMemory, Fault, Parcel, Signal};

impl From<DriverError> for Fault {
    fn from(error: DriverError) -> Self {
        Self(format!("the CUDA driver reports {error}"))
    }
}

/// Memory on the link's device.
///
/// # Safety
///
/// `span` must return the address and length of an allocation that lasts as long as `self`.
pub(super) unsafe trait DeviceSpan: Send + Sync + 'static {
    fn span(&self) -> (u64, u64);
}

/// A copy stream in the primary context, which is the one that CubeCL uses.
pub(super) struct Link {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    /// The major number of the card's compute capability.
    pub generation: i32,
}

impl Link {
    pub fn open(ordinal: usize) -> Result<Self, Fault> {
        // SAFETY: this only tries to load the driver's library, as every call below would.
        if !unsafe { sys::is_culib_present() } {
            return Err(Fault("no CUDA driver is installed".to_owned()));
        }
        let context = CudaContext::new(ordinal)?;
        // SAFETY: likewise, for the compiler that CubeCL needs for every kernel.
        if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
            return Err(Fault("NVRTC is missing; install the CUDA toolkit".to_owned()));
        }
        check_headers(cubecl::cuda::install::cuda_path().as_deref())?;
        let (generation, _) = context.compute_capability()?;
        Ok(Self { stream: context.new_stream()?, context, generation })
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

    pub fn pin(&self, pages: &Pages) {
        let register = |bytes: &[u8]| {
            self.make_current()?;
            let start = bytes.as_ptr().cast_mut();
            // SAFETY: `Pages` keeps the range mapped until the guard has been dropped, which
            // unregisters it. Registering locks the pages and does not write to them.
            unsafe { sys::cuMemHostRegister_v2(start.cast(), bytes.len(), 0) }.result()?;
            Ok::<_, Fault>(Pinned {
                context: self.context.clone(),
                start: start.expose_provenance(),
            })
        };
        pages.pin_with(|bytes| match register(bytes) {
            Ok(guard) => Pinning::Pinned { _guard: Box::new(guard) },
            Err(fault) => {
                tracing::warn!(%fault, "could not pin host memory, so copies from it are slower");
                Pinning::Refused
            }
        });
    }

    /// Starts the copy. Nothing may use that part of `target` until the signal.
    pub fn copy(&self, target: Arc<impl DeviceSpan>, parcel: Parcel) -> Result<Signal, Fault> {
        self.make_current()?;
        let (address, length) = target.span();
        let mut flight = InFlight { stream: Some(self.stream.clone()), _target: target, parcel };
        let Parcel { offset, bytes } = &flight.parcel;
        assert!(offset + bytes.len() as u64 <= length, "a weight must lie within its block");
        // SAFETY: the destination is inside `target`, as just checked. `flight` owns both ends and
        // does not let go of them before the copy ends. Shared bytes never change.
        unsafe { result::memcpy_htod_async(address + offset, bytes, self.stream.cu_stream()) }?;
        let copied = self.stream.record_event(None)?;
        Ok(Box::new(move || {
            copied.synchronize()?;
            flight.land();
            Ok(())
        }))
    }
}

/// CubeCL's kernels include these. Where it finds no toolkit, its thread panics at each launch and
/// outputs are left unwritten.
fn check_headers(toolkit: Option<&Path>) -> Result<(), Fault> {
    const HEADERS: [&str; 4] = ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h"];
    const REMEDY: &str = "install the CUDA toolkit, or set `CUDA_PATH` to its folder";
    let absent = || Fault(format!("the CUDA headers were not found; {REMEDY}"));
    let folder = toolkit.ok_or_else(absent)?.join("include");
    match HEADERS.iter().find(|name| !folder.join(name).is_file()) {
        Some(name) => Err(Fault(format!("{} has no {name}; {REMEDY}", folder.display()))),
        None => Ok(()),
    }
}

/// Both ends of a copy that may still be running.
struct InFlight<T> {
    /// Absent once it is known to have ended.
    stream: Option<Arc<CudaStream>>,
    _target: Arc<T>,
    parcel: Parcel,
}

impl<T> InFlight<T> {
    fn land(&mut self) {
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
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.start);
        let unpinned = self.context.bind_to_thread().and_then(|()| {
            // SAFETY: `Link::pin` registered this address, and the mapping is still alive.
            unsafe { sys::cuMemHostUnregister(start) }.result()
        });
        if let Err(error) = unpinned {
            tracing::warn!(%error, "could not unpin host memory");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_headers_are_named_with_the_remedy() {
        let toolkit = tempfile::tempdir().unwrap();
        let message = |toolkit| check_headers(toolkit).unwrap_err().to_string();
        assert!(message(None).contains("`CUDA_PATH`"));
        std::fs::create_dir(toolkit.path().join("include")).unwrap();
        for name in ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h"] {
            let message = message(Some(toolkit.path()));
            assert!(message.contains(name) && message.contains("`CUDA_PATH`"), "{message}");
            std::fs::write(toolkit.path().join("include").join(name), "").unwrap();
        }
        check_headers(Some(toolkit.path())).unwrap();
    }
}
