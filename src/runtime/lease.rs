//! An op's hold on its weights.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use burn_backend::{Backend, StreamId, TensorPrimitive};
use parking_lot::MutexGuard;

use super::models::GroupClaim;
use super::rayon_pool::{OpKind, Placement, isolate};
use super::trace::Lane;
use super::turn::Turn;
use super::{Home, Runtime, State};
use crate::engine::{FenceId, Grant, GroupId, Location, Stream};
use crate::storage::Axes;
use crate::transport::{Block, Fault, failures};

/// How often an op lowers the budget and tries again when the device is full.
const ALLOCATION_ATTEMPTS: usize = 3;
/// A wait shorter than this is the cost of looking, not a stall.
const SHORTEST_STALL: Duration = Duration::from_micros(5);
/// How often a thread that waits for another looks whether that has gone quiet.
const COMPANY_POLL: Duration = Duration::from_millis(2);

thread_local! {
    static LEASES_HELD: Cell<u32> = const { Cell::new(0) };
}

pub(super) fn is_held_by_this_thread() -> bool {
    LEASES_HELD.get() > 0
}

/// A weight that an op needs, and the order in which it wants the axes.
pub(crate) struct Request<'a, B: Backend> {
    pub home: &'a Home<B>,
    pub axes: &'a Axes,
}

/// Keeps groups in place. Drop it once the op has been handed to the backend.
pub(crate) struct Lease<B: Backend> {
    claims: Vec<Arc<GroupClaim<B>>>,
    groups: Vec<GroupId>,
    stream: Stream,
    scratch_bytes: u64,
    placement: Placement,
    asked: Duration,
    ready: Duration,
}

/// Where a requested tensor comes from.
enum Source<B: Backend> {
    Made(TensorPrimitive<B>),
    Block { block: Arc<dyn Block<B>>, offset: u64 },
}

impl<B: Backend> Lease<B> {
    /// Brings in one runtime's weights for an op whose other operands have `input_bytes`.
    ///
    /// # Panics
    ///
    /// If the device fails or is full, since an op has no other way to say so.
    pub fn take(
        requests: &[Request<B>],
        input_bytes: u64,
        kind: OpKind,
    ) -> (Self, Vec<TensorPrimitive<B>>) {
        Self::try_take(requests, input_bytes, kind).unwrap_or_else(|fault| {
            let paths: Vec<_> = requests.iter().map(|request| &*request.home.path).collect();
            panic!("could not bring `{}` onto the device: {fault}", paths.join("`, `"))
        })
    }

    fn try_take(
        requests: &[Request<B>],
        input_bytes: u64,
        kind: OpKind,
    ) -> Result<(Self, Vec<TensorPrimitive<B>>), Fault> {
        let runtime = requests[0].home.runtime();
        failures::check(&runtime.device)?;
        let (mut claims, mut groups) = (Vec::new(), Vec::new());
        for claim in requests.iter().map(|request| &request.home.group) {
            if !groups.contains(&claim.id) {
                groups.push(claim.id);
                claims.push(claim.clone());
            }
        }
        let stream = Stream(StreamId::current().value);
        runtime.departures.watch_this_thread(stream);
        runtime.clear_up_after_ended_threads();

        let mut turn = runtime.take_turn();
        let mut state = runtime.state.lock();
        runtime.catch_up(&mut state);
        runtime.timed(&mut state, "plan", |state| {
            runtime.follow_free_memory(state, &groups, input_bytes);
            state.engine.announce(stream, &groups, runtime.workers.now());
        });
        runtime.carry_out_quietly(&mut state);
        runtime.timed(&mut state, "review", |state| {
            state.engine.review(stream, runtime.workers.now())
        });
        state.engine.take_search_job().into_iter().for_each(|it| runtime.workers.search(it));
        runtime.wait_for_company(&mut state, &mut turn, stream, &groups);
        let scratch_bytes = requests.iter().map(|request| request.home.scratch_bytes).sum();
        runtime.make_room_to_expand(&mut state, &groups, scratch_bytes, &mut turn);
        let grant = runtime.admit(&mut state, stream, &groups, &mut turn)?;
        state.scratch.in_use += scratch_bytes;
        state.note_peak();
        let location_of = |request: &Request<B>| {
            let index = groups.iter().position(|&group| group == request.home.group.id);
            grant.locations[index.expect("every request's group was asked for")]
        };
        let locations: Vec<_> = requests.iter().map(location_of).collect();
        let sources: Vec<Source<B>> = std::iter::zip(requests, &locations)
            .map(|(request, (location, _))| {
                let held = &state.blocks[&location.block];
                let offset = location.offset + request.home.offset;
                let made = held.tensors.iter().find(|it| it.0 == offset && it.1 == *request.axes);
                match made {
                    Some((.., tensor)) => Source::Made(tensor.clone()),
                    None => Source::Block { block: held.block.clone(), offset },
                }
            })
            .collect();
        drop((state, turn));

        LEASES_HELD.set(LEASES_HELD.get() + 1);
        let asked = runtime.workers.now();
        let placement = runtime.rayon.begin(kind);
        let mut lease =
            Self { claims, groups, stream, scratch_bytes, placement, asked, ready: asked };
        runtime.workers.wait(FenceId::default(), grant.ready_after)?;
        lease.ready = runtime.workers.now();

        let make =
            |((request, (location, in_window)), source): ((&Request<B>, (Location, bool)), _)| {
                let (block, offset) = match source {
                    Source::<B>::Made(tensor) => return Ok(tensor),
                    Source::Block { block, offset } => (block, offset),
                };
                let Home { form, path, .. } = request.home;
                let tensor = Fault::catch(|| Ok(block.tensor(offset, form, request.axes, path)))?;
                let stays = !in_window && request.home.form.codec().is_none();
                if stays && let Some(held) = runtime.state.lock().blocks.get_mut(&location.block) {
                    held.tensors.push((offset, request.axes.clone(), tensor.clone()));
                }
                Ok(tensor)
            };
        let tensors = || requests.iter().zip(locations).zip(sources).map(make).collect();
        let tensors: Result<_, Fault> =
            if lease.is_isolated() { isolate(tensors) } else { tensors() };
        Ok((lease, tensors?))
    }

    /// Whether all work under this lease must go through [`isolate`].
    pub fn is_isolated(&self) -> bool {
        self.placement == Placement::Isolated
    }

    pub fn has_faster_unfused_products(&self) -> bool {
        self.runtime().transport.has_faster_unfused_products()
    }

    fn runtime(&self) -> &Runtime<B> {
        &self.claims[0].model.runtime
    }
}

impl<B: Backend> Drop for Lease<B> {
    fn drop(&mut self) {
        LEASES_HELD.set(LEASES_HELD.get() - 1);
        let runtime = self.runtime();
        runtime.rayon.end(self.placement);
        let state = &mut *runtime.state.lock();
        state.engine.release(self.stream, &self.groups, self.ready, runtime.workers.now());
        state.scratch.in_use -= self.scratch_bytes;
        state.note_stall(self.stream, self.groups[0], self.asked..self.ready);
        if std::thread::panicking() {
            // Fusion skips drops on such a thread, so freeing is left to the next op.
            runtime.transport.note_panic();
        } else {
            state.engine.trim_to_budget();
            runtime.carry_out_quietly(state);
        }
        runtime.lease_ended.notify_all();
    }
}

impl<B: Backend> State<B> {
    fn note_stall(&mut self, stream: Stream, group: GroupId, time: Range<Duration>) {
        if time.end - time.start < SHORTEST_STALL {
            return;
        }
        self.totals.stall += time.end - time.start;
        if let Some(trace) = &mut self.trace {
            trace.add(Lane::Stalls(stream), self.groups[&group].cargo.name.clone(), time);
        }
    }
}

impl<B: Backend> Runtime<B> {
    /// Waits, out of everyone's way, while another thread is about to bring these groups in.
    fn wait_for_company<'a>(
        &'a self,
        state: &mut MutexGuard<State<B>>,
        turn: &mut Turn<'a>,
        stream: Stream,
        groups: &[GroupId],
    ) {
        let start = self.workers.now();
        if !(turn.is_some() && state.engine.should_wait_for_other_stream(stream, groups, start)) {
            return;
        }
        *turn = None;
        // Whoever was holding back for this thread must now go on.
        self.lease_ended.notify_all();
        while state.engine.should_wait_for_other_stream(stream, groups, self.workers.now()) {
            self.carry_out_quietly(state);
            self.lease_ended.wait_for(state, COMPANY_POLL);
        }
        self.carry_out_quietly(state);
        MutexGuard::unlocked(state, || *turn = self.take_turn());
        self.catch_up(state);
        state.note_stall(stream, groups[0], start..self.workers.now());
    }

    /// Gets the engine's grant and sets its copies going. On failure no lease is left behind.
    fn admit(
        &self,
        state: &mut MutexGuard<State<B>>,
        stream: Stream,
        groups: &[GroupId],
        turn: &mut Turn,
    ) -> Result<Grant, Fault> {
        if let Some(fault) = state.unreported.take() {
            self.carry_out_quietly(state);
            return Err(fault);
        }
        let mut attempts = 0;
        loop {
            let grant = state.engine.grant(stream, groups, self.workers.now(), turn.is_some());
            match (self.carry_out(state), grant) {
                (Ok(()), Some(grant)) => return Ok(grant),
                (Ok(()), None) => self.wait_for_a_lease(state, turn),
                (Err(fault), granted) => {
                    if granted.is_some() {
                        let now = self.workers.now();
                        state.engine.release(stream, groups, now, now);
                    }
                    state.engine.evict_all();
                    self.carry_out_quietly(state);
                    attempts += 1;
                    // A driver that cannot even tell its memory has failed for good.
                    if self.transport.copies_in_place() && self.transport.memory().is_none() {
                        return Err(fault);
                    }
                    if attempts == ALLOCATION_ATTEMPTS {
                        return Err(Fault(format!("{fault}. Free some device memory")));
                    }
                    self.shrink_to_fit(state, &fault);
                }
            }
            self.catch_up(state);
        }
    }
}
