//! Clocks, and the card's own figures, taken without the library.

use std::sync::Arc;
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

pub type Timer<'a> = &'a mut dyn FnMut() -> Result<f64>;

/// The median of each timer, over rounds in which they take turns.
pub fn interleaved<const N: usize>(
    repeats: impl Into<usize>,
    mut timers: [Timer; N],
) -> Result<[f64; N]> {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..repeats.into() {
        for (timer, samples) in timers.iter_mut().zip(&mut samples) {
            samples.push(timer()?);
        }
    }
    Ok(samples.map(median))
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The mean seconds of `steps` steps. One more runs first, untimed, to use up what was
/// prefetched while the device was idle.
pub fn per_step(steps: usize, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    step()?;
    let start = Instant::now();
    (0..steps).try_for_each(|_| step())?;
    Ok(start.elapsed().as_secs_f64() / steps as f64)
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
