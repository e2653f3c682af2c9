//! Passes the engine's actions to the transport, and the workers' news to the engine.

use std::sync::Arc;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, StreamId};

use super::trace::Lane;
use super::workers::{CopyJob, Event};
use super::{Runtime, State};
use crate::engine::{Action, BlockId, FenceId, Stream};
use crate::storage::Axes;
use crate::transport::{Block, Fault, Signal};

/// Something went wrong that the op at hand must hear of. Every action was still accounted for.
pub(super) enum Setback {
    /// A block is missing, so nothing may be leased until the engine has vacated.
    OutOfMemory(Fault),
    /// A fence brought an earlier op's failure to light.
    OpFailed(Fault),
}

impl<B: Backend> Runtime<B> {
    pub(super) fn carry_out(&self, state: &mut State<B>) -> Result<(), Setback> {
        let mut setback = None;
        let mut awaits_reclaim = false;
        for action in state.engine.take_actions(self.workers.now()) {
            match action {
                Action::Allocate { block, bytes } => {
                    if std::mem::take(&mut awaits_reclaim) {
                        self.transport.reclaim();
                    }
                    if let Err(fault) = self.allocate(state, block, bytes) {
                        setback = Some(Setback::OutOfMemory(fault));
                    }
                }
                Action::Fence { stream, fence } => {
                    if let Err(fault) = self.fence(stream, fence) {
                        setback.get_or_insert(Setback::OpFailed(fault));
                    }
                }
                Action::Fill { copy, group, site, after } => self.workers.copy(CopyJob {
                    copy,
                    after,
                    cargo: state.groups[&group].cargo.clone(),
                    block: state.blocks.get(&site.block).map(|held| held.block.clone()),
                    offset: site.offset,
                    streams: !state.engine.is_resident(group),
                }),
                Action::Free { block, after, last_copy } => {
                    // A failure is reported by the next lease. The wait is over either way.
                    let _ = self.workers.wait(after, last_copy);
                    state.block_bytes -= state.blocks.remove(&block).map_or(0, |held| held.bytes);
                    awaits_reclaim = true;
                }
            }
        }
        if awaits_reclaim {
            self.transport.reclaim();
        }
        setback.map_or(Ok(()), Err)
    }

    /// For changes that only free memory, and have no op to fail.
    pub(super) fn carry_out_quietly(&self, state: &mut State<B>) {
        if let Err(Setback::OpFailed(fault) | Setback::OutOfMemory(fault)) = self.carry_out(state) {
            tracing::error!(%fault, "an earlier op failed");
            state.unreported.get_or_insert(fault);
        }
    }

    /// Tells the engine what the workers have seen since the last call.
    pub(super) fn catch_up(&self, state: &mut State<B>) {
        for event in self.workers.take_events() {
            match event {
                Event::FencePassed { fence, at } => {
                    let stretch = state.engine.fence_passed(fence, at);
                    if let (Some(trace), Some(stretch)) = (&mut state.trace, stretch)
                        && let Some(first) = stretch.groups.first()
                    {
                        let name = state.groups[first].cargo.name.clone();
                        trace.add(Lane::Compute(stretch.stream), name, stretch.start..at);
                    }
                }
                Event::CopyFinished(copy) => {
                    let times_the_link = copy.streams && self.transport.copies_in_place();
                    let took = times_the_link.then(|| copy.end - copy.start);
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

    fn allocate(&self, state: &mut State<B>, id: BlockId, bytes: u64) -> Result<(), Fault> {
        let block = Fault::catch(|| self.transport.allocate(bytes))?;
        state.blocks.insert(id, HeldBlock { block, bytes, tensors: Vec::new() });
        state.block_bytes += bytes;
        state.note_peak();
        Ok(())
    }

    fn fence(&self, stream: Stream, fence: FenceId) -> Result<(), Fault> {
        let attempt = || Fault::catch(|| self.transport.fence(StreamId { value: stream.0 }));
        let (signal, outcome): (Signal, _) = match attempt() {
            Ok(signal) => (signal, Ok(())),
            Err(first) => (attempt().unwrap_or_else(|fault| Box::new(|| Err(fault))), Err(first)),
        };
        self.workers.watch(fence, signal);
        outcome
    }
}

pub(super) struct HeldBlock<B: Backend> {
    pub block: Arc<dyn Block<B>>,
    pub bytes: u64,
    /// The tensors made so far over a block that one group owns, by offset and axes. Reusing
    /// them spares Fusion an op that introduces the weight, so it runs as if never offloaded.
    pub tensors: Vec<(u64, Axes, FloatTensor<B>)>,
}
