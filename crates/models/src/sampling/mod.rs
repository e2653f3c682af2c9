//! From noise to latents by flow matching, with the schedulers of diffusers.
//!
//! At the noise *level* σ, latents are (1 - σ) × the clean ones + σ × noise. A model gives their
//! *velocity*, which is the noise less the clean latents.

mod euler;
mod solver;
mod uni_pc;

pub use euler::{Schedule, TimeShift};
pub use solver::Solver;
pub use uni_pc::UniPcSchedule;

/// A shift above 1 spends more of the steps at high levels.
fn shifted(level: f64, shift: f64) -> f64 {
    shift * level / (1.0 + (shift - 1.0) * level)
}
