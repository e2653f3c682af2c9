//! The card's own figures, taken without the library.

use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use burn::prelude::*;
use cudarc::driver::{CudaContext, CudaSlice, result};

use crate::Plain;

const LINK_TEST_BYTES: usize = 256 << 20;
const LINK_TEST_COPIES: usize = 4;

pub struct Card(Arc<CudaContext>);

impl Card {
    pub fn open() -> Result<Self> {
        Ok(Self(CudaContext::new(0)?))
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.0.name()?)
    }

    /// A timer that gives the seconds that a byte takes from the driver's own pinned memory.
    pub fn link(&self) -> Result<impl FnMut() -> Result<f64>> {
        let stream = self.0.new_stream()?;
        // SAFETY: the memory is filled before anything reads it.
        let mut source = unsafe { self.0.alloc_pinned::<u8>(LINK_TEST_BYTES) }?;
        source.as_mut_slice()?.fill(0x5a);
        let mut target = stream.alloc_zeros::<u8>(LINK_TEST_BYTES)?;
        let mut copy = move |times| {
            (0..times).try_for_each(|_| stream.memcpy_htod(&source, &mut target))?;
            stream.synchronize()
        };
        Ok(move || {
            copy(1)?;
            let start = Instant::now();
            copy(LINK_TEST_COPIES)?;
            Ok(start.elapsed().as_secs_f64() / (LINK_TEST_COPIES * LINK_TEST_BYTES) as f64)
        })
    }

    /// Runs `work` while another thread keeps the link busy with copies that nothing waits for.
    pub fn beside_copies<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut copy = self.link()?;
        let (running, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let copier = scope.spawn(move || -> Result<()> {
                while ended.try_recv() == Err(TryRecvError::Empty) {
                    copy()?;
                }
                Ok(())
            });
            let result = work();
            drop(running);
            copier.join().expect("copying does not panic").and(result)
        })
    }

    /// Takes all but `left` bytes of the free memory.
    pub fn crowd(&self, left: usize) -> Result<CudaSlice<u8>> {
        let stream = self.0.new_stream()?;
        let taken = stream.alloc_zeros(self.free()?.saturating_sub(left))?;
        stream.synchronize()?;
        Ok(taken)
    }

    pub fn used(&self) -> Result<usize> {
        self.0.bind_to_thread()?;
        Ok(result::mem_get_info().map(|(free, total)| total - free)?)
    }

    pub fn free(&self) -> Result<usize> {
        self.0.bind_to_thread()?;
        Ok(result::mem_get_info()?.0)
    }
}

/// Gives a model the same random weights on every backend.
pub fn seeded<B: Backend, M: Module<B>>(
    model: M,
    prepare: impl FnOnce(M) -> Result<M>,
) -> Result<M> {
    B::seed(&Default::default(), 7);
    let model = prepare(model)?;
    // This runs the initialisers that have not run yet.
    model.num_params();
    Ok(model)
}

pub fn sync() -> Result<()> {
    Ok(Plain::sync(&Default::default())?)
}

/// Hands the memory of dropped tensors back to the driver.
pub fn free_pool() -> Result<()> {
    sync()?;
    Plain::memory_cleanup(&Default::default());
    sync()
}

/// The largest difference, as a share of the largest expected value.
pub fn difference(found: &TensorData, expected: &TensorData) -> f32 {
    if found == expected {
        return 0.0;
    }
    let differences = found.iter::<f32>().zip(expected.iter::<f32>()).map(|(a, b)| (a - b).abs());
    let scale = expected.iter().map(f32::abs).fold(0.0, f32::max);
    differences.max_by(f32::total_cmp).unwrap_or_default() / scale
}
