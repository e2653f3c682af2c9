//! An op's hold on its weights.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::executor::Source;
use super::handles::GroupHandle;
use super::op_pool::{OpKind, Placement};
use super::state::State;
use super::waiting::{Permit, Waiting};
use super::{Registration, Runtime};
use crate::device::{Block, Fault, Stored, Tensor};
use crate::engine::{FenceId, GroupId, Location, Stream};
use crate::tensor::Axes;

/// A weight that an op needs, and the order in which it wants the axes.
pub struct Request<'a, T: Tensor> {
    pub weight: &'a Registration<T>,
    /// `None` for an op that reads the weight as it is stored, and so needs no scratch memory.
    pub axes: Option<&'a Axes>,
}

/// Keeps groups in place. Drop it once the op has been handed to the backend.
pub struct Lease<T: Tensor> {
    handles: Vec<Arc<GroupHandle<T>>>,
    groups: Vec<GroupId>,
    stream: Stream,
    scratch_bytes: u64,
    placement: Placement,
    stall: Range<Duration>,
    /// For each request: where its weight lies, whether that will be refilled, and its source.
    sources: Vec<(Location, bool, Source<T>)>,
}

impl<T: Tensor> Lease<T> {
    /// Waits until one runtime's weights are on the device, for an op on `stream` whose other
    /// operands have `input_bytes`.
    pub fn take(
        requests: &[Request<T>],
        stream: Stream,
        input_bytes: u64,
        kind: OpKind,
    ) -> Result<Self, Fault> {
        let runtime = requests[0].weight.runtime();
        let (mut handles, mut groups) = (Vec::new(), Vec::new());
        for handle in requests.iter().map(|request| request.weight.group()) {
            if !groups.contains(&handle.id()) {
                groups.push(handle.id());
                handles.push(handle.clone());
            }
        }
        runtime.ended_threads.watch_this_thread(stream);
        runtime.clean_up_after_ended_threads();

        let mut permit = runtime.waiting.permit();
        let mut state = runtime.state.lock();
        state.announce(stream, &groups, input_bytes);
        wait_for_other_stream(runtime, &mut state, &mut permit, stream, &groups);
        let expanded = requests.iter().filter(|request| request.axes.is_some());
        let scratch_bytes = expanded.map(|request| request.weight.scratch_bytes()).sum();
        wait_for_scratch(&runtime.waiting, &mut state, &mut permit, &groups, scratch_bytes);
        state.take_deferred()?;
        let grant = loop {
            if let Some(grant) = state.grant(stream, &groups, scratch_bytes, permit.is_some())? {
                break grant;
            }
            runtime.waiting.wait_for_a_lease(&mut state, &mut permit);
            state.poll();
        };
        let source = |Request { weight, axes }: &Request<T>| {
            let index = groups.iter().position(|&group| group == weight.group().id());
            let (group, in_window) = grant.locations[index.expect("its group was asked for")];
            let location = Location { offset: group.offset + weight.offset(), ..group };
            let is_streamed = in_window
                || (runtime.capabilities.tensors_outlive_leases
                    && !state.is_resident(weight.group().id()));
            (location, is_streamed, state.source(location.block, location.offset, *axes))
        };
        let sources = requests.iter().map(source).collect();
        drop((state, permit));

        let (placement, asked) = (runtime.waiting.begin_lease(kind), runtime.workers.now());
        let mut lease = Self {
            handles,
            groups,
            stream,
            scratch_bytes,
            placement,
            stall: asked..asked,
            sources,
        };
        if !runtime.workers.has_copied(grant.ready_after) {
            runtime.device.flush();
            // Polling keeps a core busy, which a backend that computes on the CPU needs for its
            // ops.
            if !runtime.capabilities.may_compute_on_host {
                runtime.workers.poll_briefly(grant.ready_after);
            }
        }
        runtime.workers.wait(FenceId::default(), grant.ready_after)?;
        lease.stall.end = runtime.workers.now();
        Ok(lease)
    }

    /// The tensors for the same `requests`. Call it once, where the op will run.
    pub fn tensors(&mut self, requests: &[Request<T>]) -> Result<Vec<T>, Fault> {
        let sources = std::mem::take(&mut self.sources);
        let make = |(Request { weight, axes }, source): (&Request<T>, (_, bool, Source<T>))| {
            let (Location { block: id, offset }, is_streamed, block) = match source {
                (_, _, Source::Cached(tensor)) => return Ok(tensor),
                (location, is_streamed, Source::Block(block)) => (location, is_streamed, block),
            };
            let axes = axes.expect("a tensor was asked for");
            let make = if is_streamed { Block::streamed_tensor } else { Block::tensor };
            let tensor =
                Fault::catch(|| Ok(make(&*block, offset, weight.form(), axes, weight.path())))?;
            if !is_streamed && weight.form().codec().is_none() {
                self.runtime().state.lock().cache_tensor(id, offset, axes, &tensor);
            }
            Ok(tensor)
        };
        requests.iter().zip(sources).map(make).collect()
    }

    /// The bytes of the first request's weight, which was asked for as it is stored.
    pub fn stored(&self, weight: &Registration<T>) -> Stored {
        let stored = match &self.sources[0] {
            (location, _, Source::Block(block)) => {
                block.stored(location.offset, weight.form().byte_len())
            }
            (.., Source::Cached(_)) => None,
        };
        stored.expect("only a device with kernels for stored weights is asked for one")
    }

    /// Whether all work under this lease must go through [`run_on_op_pool`](super::run_on_op_pool).
    pub fn is_isolated(&self) -> bool {
        self.placement == Placement::Isolated
    }

    fn runtime(&self) -> &Runtime<T> {
        self.handles[0].runtime()
    }
}

impl<T: Tensor> Drop for Lease<T> {
    fn drop(&mut self) {
        self.sources.clear();
        let runtime = self.runtime();
        runtime.waiting.end_lease(self.placement);
        let mut state = runtime.state.lock();
        state.release(self.stream, &self.groups, self.scratch_bytes, self.stall.clone());
        runtime.waiting.wake_all();
    }
}

/// Waits, without the permit, while another thread is about to copy these groups in.
fn wait_for_other_stream<'a, T: Tensor>(
    runtime: &'a Runtime<T>,
    state: &mut MutexGuard<State<T>>,
    permit: &mut Permit<'a>,
    stream: Stream,
    groups: &[GroupId],
) {
    let start = runtime.workers.now();
    if !(permit.is_some() && state.should_wait_for_other_stream(stream, groups)) {
        return;
    }
    *permit = None;
    // Whoever was waiting for this thread must now go on.
    runtime.waiting.wake_all();
    while state.should_wait_for_other_stream(stream, groups) {
        state.execute_or_defer();
        runtime.waiting.wait_briefly(state);
    }
    state.execute_or_defer();
    MutexGuard::unlocked(state, || *permit = runtime.waiting.permit());
    state.poll();
    state.note_stall(stream, groups[0], start..runtime.workers.now());
}

/// Returns once an op on `groups` can expand `bytes`, or must go beyond the budget to do so.
pub(super) fn wait_for_scratch<T: Tensor>(
    waiting: &Waiting,
    state: &mut MutexGuard<State<T>>,
    permit: &mut Permit,
    groups: &[GroupId],
    bytes: u64,
) {
    if state.should_grow_scratch(groups, bytes) {
        // The other weights can give way only while none is leased.
        while permit.is_some() && state.has_leases() {
            waiting.wait_for_a_lease(state, permit);
        }
        if permit.is_some() {
            state.reserve_scratch(bytes);
        }
    }
    while permit.is_some() && state.scratch().in_use() > 0 && state.scratch().lacks(bytes) {
        waiting.wait_for_a_lease(state, permit);
    }
}
