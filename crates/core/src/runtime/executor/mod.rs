//! Passes the engine's actions to the device, and the workers' events to the engine.

mod readers;
mod staging;
mod workers;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

pub(super) use staging::Staging;
pub(super) use workers::Workers;

use super::registry::Registry;
use super::stats::Stats;
use crate::device::{Block, Capabilities, Device, Fault, Tensor};
use crate::engine::{Action, BlockId, Engine};
use crate::storage::Host;
use crate::tensor::Axes;
use readers::Readers;
use workers::{CopyJob, Event};

pub(super) struct Executor<T: Tensor> {
    device: Arc<dyn Device<T>>,
    capabilities: Capabilities,
    host: Arc<Host>,
    blocks: HashMap<BlockId, HeldBlock<T>>,
    /// The size of `blocks`.
    block_bytes: u64,
    /// Dropped before the readers, since a copy may still wait for one.
    workers: Arc<Workers<T>>,
    readers: Readers,
}

struct HeldBlock<T> {
    block: Arc<dyn Block<T>>,
    bytes: u64,
    /// The tensors made so far over a block that one group owns, by offset and axes. Reusing
    /// them spares Fusion an op that introduces the weight, so it runs as if never offloaded.
    tensors: Vec<(u64, Axes, T)>,
}

/// Where a leased weight's tensor comes from.
pub(super) enum Source<T> {
    Cached(T),
    Block(Arc<dyn Block<T>>),
}

/// Blocks that the engine has freed but that have not gone back to the driver yet. One that may be
/// reused has its size.
type Freed<T> = Vec<(Arc<dyn Block<T>>, Option<u64>)>;

impl<T: Tensor> Executor<T> {
    pub fn start(
        device: Arc<dyn Device<T>>,
        workers: Arc<Workers<T>>,
        host: Arc<Host>,
    ) -> io::Result<Self> {
        let (readers, capabilities) = (Readers::start(&device, &host)?, device.capabilities());
        Ok(Self {
            device,
            capabilities,
            host,
            blocks: HashMap::new(),
            block_bytes: 0,
            workers,
            readers,
        })
    }

    pub fn device(&self) -> &dyn Device<T> {
        &*self.device
    }

    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn staging(&self) -> &Staging {
        self.readers.staging()
    }

    pub fn block_bytes(&self) -> u64 {
        self.block_bytes
    }

    pub fn now(&self) -> Duration {
        self.workers.now()
    }

    pub fn source(&self, block: BlockId, offset: u64, axes: Option<&Axes>) -> Source<T> {
        let held = &self.blocks[&block];
        match held.tensors.iter().find(|it| it.0 == offset && Some(&it.1) == axes) {
            Some((.., tensor)) => Source::Cached(tensor.clone()),
            None => Source::Block(held.block.clone()),
        }
    }

    pub fn cache_tensor(&mut self, block: BlockId, offset: u64, axes: &Axes, tensor: &T) {
        if let Some(held) = self.blocks.get_mut(&block) {
            held.tensors.push((offset, axes.clone(), tensor.clone()));
        }
    }

    /// Carries out the engine's actions. `other_bytes` are the weights outside its blocks.
    ///
    /// Fails if a block could not be allocated. Every action is accounted for even so, but nothing
    /// may be leased until the engine has evicted everything.
    pub fn execute(
        &mut self,
        engine: &mut Engine,
        registry: &mut Registry,
        stats: &mut Stats,
        other_bytes: u64,
    ) -> Result<(), Fault> {
        let (mut outcome, mut freed) = (Ok(()), Vec::new());
        for action in engine.take_actions(self.now()) {
            match action {
                Action::Allocate { block, bytes } => {
                    outcome = outcome.and(self.allocate(block, bytes, &mut freed, stats));
                    stats.note_weight_bytes(other_bytes + self.block_bytes);
                }
                Action::Fence { stream, fence } => {
                    let made = Fault::catch(|| self.device.fence(stream));
                    self.workers.watch(fence, made.unwrap_or_else(|fault| Box::new(|| Err(fault))));
                }
                Action::Fill { copy, group, location, after } => {
                    if self.blocks.get(&location.block).is_some_and(|it| self.is_lent(it)) {
                        let bytes = self.blocks[&location.block].bytes;
                        self.free(location.block, &mut freed);
                        let allocated = self.allocate(location.block, bytes, &mut freed, stats);
                        outcome = outcome.and(allocated);
                    }
                    registry.plan_caches(group, engine, self.host.quota.capacity());
                    registry.note_streamed(group, registry.host_group(group).bytes());
                    let (on_host, streams) =
                        (registry.host_group(group), !engine.groups()[group].is_resident());
                    let chunks = self.readers.request(on_host, streams);
                    let overlaps = self.capabilities.overlaps_copies;
                    if chunks.is_first && overlaps {
                        engine.expect_pinning(copy);
                    }
                    // A cached group can take over another's block.
                    let block = self.blocks.get_mut(&location.block).map(|held| {
                        held.tensors.clear();
                        held.block.clone()
                    });
                    self.workers.copy(CopyJob {
                        copy,
                        after,
                        name: on_host.name().clone(),
                        times_the_link: streams
                            && (overlaps || chunks.is_from_file)
                            && !chunks.is_first,
                        chunks,
                        block,
                        offset: location.offset,
                    });
                }
                Action::Free { block, after, last_copy } => {
                    // A failure is reported by the next lease. The wait is over either way.
                    let _ = self.workers.wait(after, last_copy);
                    self.free(block, &mut freed);
                }
            }
        }
        self.reclaim(&mut freed, stats);
        outcome
    }

    /// Tells the engine what the workers have seen since the last call.
    pub fn poll(&self, engine: &mut Engine, registry: &Registry, stats: &mut Stats) {
        for event in self.workers.take_events() {
            match event {
                Event::FencePassed { fence, launched, at } => {
                    if let Some(span) = engine.fence_passed(fence, launched, at)
                        && let Some(&first) = span.groups.first()
                    {
                        stats.computed(
                            span.stream,
                            || registry.host_group(first).name().clone(),
                            span.start..at,
                        );
                    }
                }
                Event::CopyFinished(copy) => {
                    let took = copy.times_the_link.then(|| copy.end - copy.start);
                    engine.copy_finished(copy.copy, copy.bytes, took);
                    stats.copied(copy.name, copy.bytes, copy.start..copy.end);
                }
            }
        }
    }

    /// Whether the program may still read the block, which must then never be refilled.
    fn is_lent(&self, held: &HeldBlock<T>) -> bool {
        self.capabilities.tensors_outlive_leases && !held.tensors.is_empty()
    }

    fn free(&mut self, id: BlockId, freed: &mut Freed<T>) {
        let Some(held) = self.blocks.remove(&id) else { return };
        self.block_bytes -= held.bytes;
        let reusable = (!self.is_lent(&held)).then_some(held.bytes);
        freed.push((held.block, reusable));
    }

    /// The driver takes milliseconds to free and to allocate, so a block just freed is reused.
    fn allocate(
        &mut self,
        id: BlockId,
        bytes: u64,
        freed: &mut Freed<T>,
        stats: &mut Stats,
    ) -> Result<(), Fault> {
        let block = match freed.iter().position(|&(_, size)| size == Some(bytes)) {
            Some(index) => freed.swap_remove(index).0,
            None => {
                self.reclaim(freed, stats);
                let start = self.now();
                let allocated = Fault::catch(|| self.device.allocate(bytes));
                stats.upkeep("allocate", start..self.now());
                allocated?
            }
        };
        self.blocks.insert(id, HeldBlock { block, bytes, tensors: Vec::new() });
        self.block_bytes += bytes;
        Ok(())
    }

    fn reclaim(&self, freed: &mut Freed<T>, stats: &mut Stats) {
        if !freed.is_empty() {
            freed.clear();
            let start = self.now();
            self.device.reclaim();
            stats.upkeep("free", start..self.now());
        }
    }
}

#[cfg(test)]
mod tests;
