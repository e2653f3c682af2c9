//! The real transport, with a count of its fences or without their effect.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::device::{
    Block, Capabilities, Device, DeviceMemory, Fault, Signal, Stream, signalled,
};
use burn_offload_core::storage::{HostAccess, Pages};
use parking_lot::Mutex;

use crate::runtime::Runtime;
use crate::{Offload, OffloadConfig, device};

pub(super) enum Fences {
    /// The count is of those not yet waited for, each of which holds one of the driver's events.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    Counted(Arc<AtomicUsize>),
    /// They pass at once. Nothing is freed then, since a kernel that read freed memory would end
    /// the process's use of the card.
    Ignored,
}

pub(super) fn offload<B: Backend>(fences: Fences, config: &OffloadConfig) -> Offload<B> {
    let card = Default::default();
    let spy = Spy { real: device::open::<B>(&card).unwrap(), fences, kept: Mutex::default() };
    Offload { runtime: Runtime::over(Arc::new(spy), &card, config).unwrap() }
}

struct Spy<B: Backend> {
    real: Arc<dyn Device<TensorPrimitive<B>>>,
    fences: Fences,
    kept: Mutex<Vec<Arc<dyn Block<TensorPrimitive<B>>>>>,
}

impl<B: Backend> Device<TensorPrimitive<B>> for Spy<B> {
    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault> {
        let signal = self.real.fence(stream)?;
        let Fences::Counted(open) = &self.fences else {
            // Waiting elsewhere still sends the ops off, and leaks no event.
            thread::spawn(signal);
            return Ok(signalled(Instant::now()));
        };
        let open = open.clone();
        open.fetch_add(1, Relaxed);
        Ok(Box::new(move || signal().inspect(|_| _ = open.fetch_sub(1, Relaxed))))
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<TensorPrimitive<B>>>, Fault> {
        let block = self.real.allocate(bytes)?;
        self.kept.lock().extend(matches!(self.fences, Fences::Ignored).then(|| block.clone()));
        Ok(block)
    }

    fn map(&self, pages: &Pages) -> Option<u64> {
        self.real.map(pages)
    }

    fn capabilities(&self) -> Capabilities {
        self.real.capabilities()
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.real.memory()
    }

    fn host_access(&self) -> HostAccess {
        self.real.host_access()
    }

    fn pin(&self, pages: &Pages) {
        self.real.pin(pages);
    }

    fn free_pool(&self, stream: Option<Stream>) -> Result<(), Fault> {
        self.real.free_pool(stream)
    }

    fn reclaim(&self) {
        self.real.reclaim();
    }
}
