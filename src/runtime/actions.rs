//! Passes the engine's actions to the transport, and the workers' news to the engine.

use std::sync::Arc;
use std::time::Duration;

use burn_backend::{Backend, StreamId, TensorPrimitive};

use super::trace::Lane;
use super::workers::{CopyJob, Event};
use super::{Runtime, State};
use crate::engine::{Action, BlockId};
use crate::storage::Axes;
use crate::transport::{Block, Fault};

const SHORTEST_UPKEEP: Duration = Duration::from_micros(200);

impl<B: Backend> Runtime<B> {
    /// Fails if a block could not be allocated. Every action is accounted for even so, but nothing
    /// may be leased until the engine has vacated.
    pub(super) fn carry_out(&self, state: &mut State<B>) -> Result<(), Fault> {
        let mut outcome = Ok(());
        let mut freed = Vec::new();
        for action in state.engine.take_actions(self.workers.now()) {
            match action {
                Action::Allocate { block, bytes } => {
                    outcome = outcome.and(self.allocate(state, block, bytes, &mut freed));
                }
                Action::Fence { stream, fence } => {
                    let made = Fault::catch(|| self.transport.fence(StreamId { value: stream.0 }));
                    self.workers.watch(fence, made.unwrap_or_else(|fault| Box::new(|| Err(fault))));
                }
                Action::Fill { copy, group, location, after } => {
                    self.plan_caches(state);
                    let (cargo, streams) =
                        (&state.groups[&group].cargo, !state.engine.is_resident(group));
                    let delivery = self.supply.order(cargo, streams);
                    let takes_time = self.transport.copies_in_place() || delivery.is_from_file;
                    let pins = delivery.is_first && self.transport.copies_in_place();
                    self.workers.copy(CopyJob {
                        copy,
                        after,
                        name: cargo.name.clone(),
                        times_the_link: streams && takes_time && !delivery.is_first,
                        delivery,
                        block: state.blocks.get(&location.block).map(|held| held.block.clone()),
                        offset: location.offset,
                    });
                    if pins {
                        state.engine.expect_pinning(copy);
                    }
                }
                Action::Free { block, after, last_copy } => {
                    // A failure is reported by the next lease. The wait is over either way.
                    let _ = self.workers.wait(after, last_copy);
                    if let Some(HeldBlock { block, bytes, .. }) = state.blocks.remove(&block) {
                        state.block_bytes -= bytes;
                        freed.push((block, bytes));
                    }
                }
            }
        }
        self.give_back(state, &mut freed);
        outcome
    }

    /// For changes that allocate nothing.
    pub(super) fn carry_out_quietly(&self, state: &mut State<B>) {
        if let Err(fault) = self.carry_out(state) {
            state.unreported.get_or_insert(fault);
        }
    }

    /// Tells the engine what the workers have seen since the last call.
    pub(super) fn catch_up(&self, state: &mut State<B>) {
        for event in self.workers.take_events() {
            match event {
                Event::FencePassed { fence, launched, at } => {
                    let span = state.engine.fence_passed(fence, launched, at);
                    if let (Some(trace), Some(span)) = (&mut state.trace, span)
                        && let Some(first) = span.groups.first()
                    {
                        let name = state.groups[first].cargo.name.clone();
                        trace.add(Lane::Compute(span.stream), name, span.start..at);
                    }
                }
                Event::SearchFinished(result) => state.engine.search_finished(result),
                Event::CopyFinished(copy) => {
                    let took = copy.times_the_link.then(|| copy.end - copy.start);
                    state.engine.copy_finished(copy.copy, copy.bytes, took);
                    state.totals.transfers += u64::from(copy.bytes > 0);
                    state.totals.streamed_bytes += copy.bytes;
                    if let Some(trace) = &mut state.trace {
                        trace.add(Lane::Copies, copy.name, copy.start..copy.end);
                    }
                }
            }
        }
    }

    /// The driver takes milliseconds to free and to allocate, so a block just freed is reused.
    fn allocate(
        &self,
        state: &mut State<B>,
        id: BlockId,
        bytes: u64,
        freed: &mut Freed<B>,
    ) -> Result<(), Fault> {
        let block = match freed.iter().position(|&(_, size)| size == bytes) {
            Some(index) => freed.swap_remove(index).0,
            None => {
                self.give_back(state, freed);
                self.timed(state, "allocate", |_| Fault::catch(|| self.transport.allocate(bytes)))?
            }
        };
        state.blocks.insert(id, HeldBlock { block, bytes, tensors: Vec::new() });
        state.block_bytes += bytes;
        state.note_peak();
        Ok(())
    }

    fn give_back(&self, state: &mut State<B>, freed: &mut Freed<B>) {
        if !freed.is_empty() {
            freed.clear();
            self.timed(state, "free", |_| self.transport.reclaim());
        }
    }

    /// Shows `work` in the timeline, if it takes long enough to hold ops up.
    pub(super) fn timed<T>(
        &self,
        state: &mut State<B>,
        name: &str,
        work: impl FnOnce(&mut State<B>) -> T,
    ) -> T {
        let start = self.workers.now();
        let result = work(state);
        if let Some(trace) = &mut state.trace
            && let end = self.workers.now()
            && end - start >= SHORTEST_UPKEEP
        {
            trace.add(Lane::Upkeep, name.into(), start..end);
        }
        result
    }
}

type Freed<B> = Vec<(Arc<dyn Block<B>>, u64)>;

pub(super) struct HeldBlock<B: Backend> {
    pub block: Arc<dyn Block<B>>,
    pub bytes: u64,
    /// The tensors made so far over a block that one group owns, by offset and axes. Reusing
    /// them spares Fusion an op that introduces the weight, so it runs as if never offloaded.
    pub tensors: Vec<(u64, Axes, TensorPrimitive<B>)>,
}
