//! Timers that take turns.

use std::time::Instant;

use anyhow::Result;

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
