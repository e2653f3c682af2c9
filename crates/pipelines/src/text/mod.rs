//! Replies from language models.

mod loading;
mod model;
mod names;
mod perplexity;
mod pipeline;
mod request;
mod source;
mod weights;

pub use model::{TextModel, TextOptions};
pub use perplexity::Perplexity;
pub use pipeline::TextPipeline;
pub use request::{SamplingOptions, TextPrompt, TextRequest};

pub(crate) use loading::measure;
pub(crate) use source::Source;
