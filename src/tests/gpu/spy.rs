//! The real transport, with a count of its fences or without their effect.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use burn_backend::{Backend, StreamId};
use parking_lot::Mutex;

use crate::runtime::Runtime;
use crate::storage::{Padding, Pages};
use crate::transport::{self, Block, DeviceMemory, Fault, Signal, Transport, signalled};
use crate::{Offload, OffloadConfig, TransportKind};

pub(super) enum Fences {
    /// The count is of those not yet waited for, each of which holds one of the driver's events.
    Counted(Arc<AtomicUsize>),
    /// They pass at once. Nothing is freed then, since a kernel that read freed memory would end
    /// the process's use of the card.
    Ignored,
}

pub(super) fn offload<B: Backend>(fences: Fences, config: &OffloadConfig) -> Offload<B> {
    let device = Default::default();
    let spy = Spy { real: transport::open::<B>(&device).unwrap(), fences, kept: Mutex::default() };
    Offload { runtime: Arc::new(Runtime::over(Arc::new(spy), &device, config).unwrap()) }
}

struct Spy<B: Backend> {
    real: Arc<dyn Transport<B>>,
    fences: Fences,
    kept: Mutex<Vec<Arc<dyn Block<B>>>>,
}

impl<B: Backend> Transport<B> for Spy<B> {
    fn fence(&self, stream: StreamId) -> Result<Signal<Instant>, Fault> {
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

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<B>>, Fault> {
        let block = self.real.allocate(bytes)?;
        self.kept.lock().extend(matches!(self.fences, Fences::Ignored).then(|| block.clone()));
        Ok(block)
    }

    fn kind(&self) -> TransportKind {
        self.real.kind()
    }

    fn padding(&self) -> Padding {
        self.real.padding()
    }

    fn copies_in_place(&self) -> bool {
        self.real.copies_in_place()
    }

    fn may_compute_on_host(&self) -> bool {
        self.real.may_compute_on_host()
    }

    fn lookup_cost(&self, bytes: u64) -> u64 {
        self.real.lookup_cost(bytes)
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.real.memory()
    }

    fn pin(&self, pages: &Pages) {
        self.real.pin(pages);
    }

    fn reclaim(&self) {
        self.real.reclaim();
    }
}
