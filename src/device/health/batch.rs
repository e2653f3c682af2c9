//! Tells the tensors that a failure may have reached from those that were finished before it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use burn_backend::{Backend, StreamId};
use burn_offload_core::device::Fault;

use super::{Health, key_of};

thread_local! {
    /// This thread's open batch on each device, with the stream that its last op was on.
    static OPEN: RefCell<Vec<(Batch, Option<StreamId>)>> = const { RefCell::new(Vec::new()) };
}

/// The tensors that one thread computed on one device between two of its reads.
#[derive(Clone)]
pub(crate) struct Batch(Arc<Shared>);

struct Shared {
    health: &'static Health,
    /// How often the device had recovered when the batch began.
    recoveries: u64,
    /// Whether the device was found healthy after all of its ops had been launched.
    is_verified: AtomicBool,
}

impl Batch {
    fn new(health: &'static Health) -> Self {
        let recoveries = health.recoveries.load(SeqCst);
        Self(Arc::new(Shared { health, recoveries, is_verified: false.into() }))
    }

    /// The batch of an op that this thread queues now. The first call starts watching the device.
    pub fn current<B: Backend>(device: &B::Device) -> Self {
        let (key, stream) = (key_of(device), StreamId::current());
        let open = OPEN.try_with(|open| {
            let known = open.borrow().iter().position(|(batch, _)| batch.0.health.key == key);
            let index = known.unwrap_or_else(|| {
                let health = Health::find_or_add::<B>(device);
                open.borrow_mut().push((Self::new(health), None));
                open.borrow().len() - 1
            });
            let (batch, last_stream) = &mut open.borrow_mut()[index];
            if batch.0.is_verified.load(SeqCst) || batch.predates_a_recovery() {
                *batch = Self::new(batch.0.health);
            }
            if last_stream.replace(stream) != Some(stream) {
                #[cfg(feature = "cuda")]
                crate::device::cuda::prepare::<B>(device, stream);
                #[cfg(feature = "wgpu")]
                crate::device::wgpu::prepare::<B>(device, stream);
            }
            batch.clone()
        });
        // The destructor of another thread-local can run ops after `OPEN` has gone.
        open.unwrap_or_else(|_| Self::new(Health::find_or_add::<B>(device)))
    }

    pub fn health(&self) -> &'static Health {
        self.0.health
    }

    /// Fails if the device failed before this batch was verified, and has recovered since.
    #[inline]
    pub fn check(&self) -> Result<(), Fault> {
        if self.predates_a_recovery() && !self.0.is_verified.load(SeqCst) {
            let cause = "this tensor was being computed when the GPU failed; compute it again";
            return Err(Fault(cause.to_owned()));
        }
        Ok(())
    }

    /// For an op, which cannot return an error.
    #[inline]
    pub fn assert_usable(&self) {
        self.check().unwrap_or_else(|fault| panic!("{fault}"));
    }

    pub(super) fn mark_verified(&self) {
        self.0.is_verified.store(true, SeqCst);
    }

    pub(super) fn predates_a_recovery(&self) -> bool {
        self.0.recoveries != self.0.health.recoveries.load(SeqCst)
    }
}
