//! Finds a model's files, in a folder or on the Hugging Face hub. Downloads go into the cache that
//! the hub's other clients use too.
//!
//! The `hf-hub` crate is not used, because it wants a file's commit in the answer to a ranged GET,
//! and mirrors give that only to a HEAD request.

mod cache;
mod client;
mod download;
mod files;
mod gguf_tags;
mod headers;
mod location;
mod name;
mod repository;
mod settings;
mod verify;

use std::ops::ControlFlow;
use std::sync::Arc;

pub use files::{Files, read_json};
pub use location::{Location, WeightsFile};
pub use settings::shows_progress;

#[derive(Clone, Default)]
pub struct HubOptions {
    /// A branch, a tag or a commit. The default is `main`.
    pub revision: Option<String>,
    pub on_download: Option<OnDownload>,
}

/// Is told how far a download has come, and can stop it. What has arrived is then kept for next
/// time.
pub type OnDownload = Arc<dyn Fn(Download) -> ControlFlow<()> + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Download<'a> {
    pub file: &'a str,
    pub done: u64,
    pub total: Option<u64>,
}

/// How much to fetch of weights that are not in the cache.
#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    Whole,
    /// The files that this gives have the right headers and sizes, but zeros for their weights.
    Headers,
    /// Headers of a long download, so that it can be checked first, and all of a short one.
    HeadersIfLarge,
}

#[derive(Debug, thiserror::Error)]
#[error("the download was cancelled")]
pub struct Cancelled;

/// The cached commit has gone from the hub, so files that were read from it may be out of date.
#[derive(Debug, thiserror::Error)]
#[error("the model changed on the hub while it was being fetched; try again")]
pub struct Superseded;

/// Runs `read` again if a model's files turn out to have been replaced on the hub.
pub fn consistently<T>(mut read: impl FnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
    read().or_else(|error| if error.is::<Superseded>() { read() } else { Err(error) })
}
