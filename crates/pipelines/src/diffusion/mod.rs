//! Pictures and videos from diffusers' pipelines, whose models all stream through one budget.
//!
//! `flux`, `z_image` and `wan` each have what is particular to one [family](family::Family) of
//! pipelines. The rest serves them all.

mod autoencoder;
mod components;
mod configs;
mod family;
mod flux;
mod model;
mod picture;
mod pipeline;
mod request;
mod source;
mod stages;
mod tensors;
mod tokens;
mod video;
mod wan;
mod z_image;

pub use model::{DiffusionModel, DiffusionOptions};
pub use picture::Picture;
pub use pipeline::DiffusionPipeline;
pub use request::{DiffusionPrompt, DiffusionRequest, DiffusionSettings};
pub use tensors::Latents;
pub use video::VideoWriter;

pub(crate) use family::Kind;
pub(crate) use model::measure;
