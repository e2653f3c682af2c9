//! Ordinary Burn models, generic over the backend, for the pipelines, tests and benchmarks.

mod attention;
pub mod clip;
pub mod decoder;
pub mod flux;
mod layers;
mod limits;
mod lora;
mod matmul;
mod mixture;
pub mod sampling;
mod stack;
pub mod t5;
pub mod vae;
pub mod wan;
pub mod wan_vae;
pub mod z_image;
mod zoo;

pub use mixture::{ExpertForm, Mixture, MixtureConfig};
pub use stack::{Stack, StackConfig};
pub use zoo::Zoo;
