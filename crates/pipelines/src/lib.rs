//! Text, pictures and videos from models whose weights do not fit the GPU.
//!
//! A pipeline takes a request, and reports [`Event`]s while it works. Nothing here prints: warnings
//! go to `tracing`.
//!
//! ```no_run
//! use burn_offload_pipelines::{Event, Message, TextOptions, TextPipeline, TextRequest};
//!
//! let options = TextOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct");
//! let mut pipeline = TextPipeline::load(options, |_| {})?;
//! let request = TextRequest::chat([Message::user("Why is the sky blue?")]);
//! pipeline.reply(&request, |event| {
//!     if let Event::Text(text) = event {
//!         print!("{text}");
//!     }
//! })?;
//! # Ok::<(), burn_offload_pipelines::Error>(())
//! ```
//!
//! ```no_run
//! use burn_offload_pipelines::{DiffusionOptions, DiffusionPipeline, DiffusionRequest};
//!
//! let options = DiffusionOptions::new("Tongyi-MAI/Z-Image-Turbo");
//! let mut pipeline = DiffusionPipeline::load(options, |_| {})?;
//! pipeline.draw(&DiffusionRequest::new("a red kite"), |_| {})?.save("kite.png")?;
//! # Ok::<(), burn_offload_pipelines::Error>(())
//! ```

#![deny(missing_docs)]

mod diffusion;
mod error;
mod events;
mod hardware;
mod inspect;
mod model_index;
mod options;
mod text;

pub use burn_offload::{DryRun, Kernels, MemorySize, Report, StorageFormat};
pub use burn_offload_text::{Message, Reply, Role, StopReason};
pub use diffusion::{
    DiffusionModel, DiffusionOptions, DiffusionPipeline, DiffusionPrompt, DiffusionRequest,
    DiffusionSettings, Latents, Picture, VideoWriter,
};
pub use error::Error;
pub use events::{Cancel, Event};
pub use inspect::{Inspection, TensorType, inspect};
pub use options::{Lora, Precision, Processor, RunOptions};
pub use text::{
    Perplexity, SamplingOptions, TextModel, TextOptions, TextPipeline, TextPrompt, TextRequest,
};
