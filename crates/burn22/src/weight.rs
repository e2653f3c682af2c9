//! An offloaded weight, with the slices and tiles that ops have taken of it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::tensor::{Device, StreamId, Tensor};
use burn_offload_core::device::{Fault, Stream};
use burn_offload_core::runtime::{self as core, OpKind, Request, run_on_op_pool};
use burn_offload_core::tensor::{Axes, HostTensor};
use burn_offload_kernels::bank::BankSlot;
use parking_lot::Mutex;

use crate::convert::{arrange, into_data, upload};
use crate::device::Onloaded;

pub(crate) type Lease = core::Lease<Onloaded>;
pub(crate) type Registration = core::Registration<Onloaded>;

/// Tied parameters share one.
pub(crate) struct Weight {
    pub whole: Arc<Registration>,
    /// Whether `val()` has been called for it.
    pub was_taken_whole: AtomicBool,
    /// By the stored axis that they cut.
    tiles: Mutex<[Vec<Arc<Registration>>; 2]>,
    are_tiles_preferred: AtomicBool,
    slices: Mutex<HashMap<Range<usize>, Arc<Registration>>>,
    pub bank: BankSlot<Onloaded>,
}

impl Weight {
    pub fn new(whole: Registration) -> Self {
        let (was_taken_whole, tiles, are_tiles_preferred, slices, bank) = Default::default();
        Self { whole: Arc::new(whole), was_taken_whole, tiles, are_tiles_preferred, slices, bank }
    }

    pub fn val<const D: usize>(&self, axes: &Axes, device: &Device) -> Tensor<D> {
        self.was_taken_whole.store(true, Relaxed);
        // A bias must not bring in its group if the matrix in that is too large for the budget.
        if self.whole.is_in_oversized_group() && !self.whole.is_divisible() {
            return arrange(look_up(&self.whole, self.whole.host().to_data(), device), axes);
        }
        onload(&self.whole, axes)
    }

    /// Cuts it whatever the budget from now on, so that no expansion of all of it is ever needed.
    pub fn prefer_tiles(&self) {
        if !self.are_tiles_preferred.swap(true, Relaxed) {
            self.whole.prefer_tiles(true);
        }
    }

    /// Returns `None` if the matrix fits the budget whole.
    pub fn tiles(&self, axis: usize) -> Option<Vec<Arc<Registration>>> {
        let mut all = self.tiles.lock();
        let Some(length) = self.whole.tile_length(axis) else {
            // The budget may have grown.
            *all = Default::default();
            return None;
        };
        let tiles = &mut all[axis];
        if tiles.first().is_none_or(|first| first.host().layout().shape[axis] != length) {
            let made = self.whole.tiles(axis, length).unwrap_or_else(|it| fail(&self.whole, it));
            *tiles = made.into_iter().map(Arc::new).collect();
        }
        Some(tiles.clone())
    }

    pub fn slice(&self, range: Range<usize>) -> Arc<Registration> {
        let make = |range: &Range<usize>| {
            Arc::new(self.whole.slice(range.clone()).unwrap_or_else(|it| fail(&self.whole, it)))
        };
        self.slices.lock().entry(range).or_insert_with_key(make).clone()
    }
}

/// The lease can end at once, as the tensor keeps its own memory alive.
pub(crate) fn onload<const D: usize>(weight: &Registration, axes: &Axes) -> Tensor<D> {
    let requests = [Request { weight, axes: Some(axes) }];
    let (mut lease, mut tensors) = (take(&requests), Ok(Vec::new()));
    let is_isolated = lease.is_isolated();
    let mut make = || tensors = lease.tensors(&requests);
    if is_isolated {
        run_on_op_pool(&mut make)
    } else {
        make()
    }
    drop(lease);
    tensors.unwrap_or_else(|fault| fail(weight, fault)).remove(0).into_tensor()
}

/// For an op that reads the weight where it lies, and is queued before the lease ends.
pub(crate) fn lease_as_stored(weight: &Registration) -> Lease {
    take(&[Request { weight, axes: None }])
}

/// Uploads some of a weight's values like an activation.
pub(crate) fn look_up<const D: usize>(
    weight: &Registration,
    values: std::io::Result<HostTensor>,
    device: &Device,
) -> Tensor<D> {
    let values = values.unwrap_or_else(|error| fail(weight, error));
    weight.count_lookup(values.bytes.len() as u64);
    upload(into_data(values), device)
}

fn take(requests: &[Request<Onloaded>]) -> Lease {
    let taken = Lease::take(requests, Stream(StreamId::current().value), 0, OpKind::Builtin);
    taken.unwrap_or_else(|fault| fail(requests[0].weight, fault))
}

pub(crate) fn fail(weight: &Registration, cause: impl Into<Fault>) -> ! {
    panic!("could not bring `{}` onto the device: {}", weight.path(), cause.into())
}
