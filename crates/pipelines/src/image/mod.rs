//! Pictures from FLUX.1, whose four models stream through one budget.

mod adapters;
mod configs;
mod folder;
mod model;
mod models;
mod picture;
mod pipeline;
mod request;
mod single_file;
mod stages;
mod tensors;
mod tokens;

pub use model::{ImageModel, ImageOptions};
pub use picture::Picture;
pub use pipeline::ImagePipeline;
pub use request::{ImagePrompt, ImageRequest};
pub use tensors::Latents;

pub(crate) use model::measure;
pub(crate) use single_file::is_transformer;
