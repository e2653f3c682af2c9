//! Takes blocks back from Fusion after a panic.
//!
//! Fusion never drops the operands of an op that panics, as a matmul of unequal shapes does. One
//! such view of a weight would hold its whole block for as long as the process lives.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn_cubecl::CubeRuntime;
use cubecl::client::ComputeClient;
use cubecl::server::Handle;
use parking_lot::Mutex;

use super::server::Resource;
use super::{ALLOCATING_STREAM, BackendKind};

/// Whether the first resource is a view into the second.
pub(super) type LiesIn<R> = fn(&Resource<R>, &Resource<R>) -> bool;

pub(super) struct Leaks<R: CubeRuntime> {
    lies_in: LiesIn<R>,
    has_panicked: AtomicBool,
    /// The handles keep their memory from going to new blocks meanwhile.
    dropped: Mutex<Vec<Handle>>,
}

impl<R: CubeRuntime> Leaks<R> {
    pub fn new(lies_in: LiesIn<R>) -> Self {
        Self { lies_in, has_panicked: false.into(), dropped: Mutex::default() }
    }

    pub fn note_panic(&self) {
        self.has_panicked.store(true, Relaxed);
    }

    pub fn note_drop(&self, block: &Handle) {
        if self.has_panicked.load(Relaxed) {
            self.dropped.lock().push(block.clone());
        }
    }

    /// Every op that read a dropped block has run by now, so a tensor of Fusion's that still lies
    /// in one has leaked.
    pub fn drop_leaked_tensors(&self, client: &ComputeClient<R>, kind: &BackendKind<R>) {
        let dropped = std::mem::take(&mut *self.dropped.lock());
        if dropped.is_empty() {
            return;
        }
        let (client, lies_in) = (client.clone(), self.lies_in);
        kind.forget_tensors(move |tensor| {
            let resource = |handle: &Handle| client.get_resource(handle.clone()).ok();
            let view = (tensor.stream == ALLOCATING_STREAM).then(|| resource(tensor)).flatten();
            view.is_some_and(|view| {
                let mut blocks = dropped.iter().filter_map(resource);
                blocks.any(|block| lies_in(view.resource(), block.resource()))
            })
        });
    }
}
