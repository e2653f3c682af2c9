//! What a pipeline tells its caller while it works, and how the caller stops it.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::Error;

/// Something that has just happened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// More of a file has been downloaded.
    Download {
        /// Its name in its repository.
        file: &'a str,
        /// The bytes so far.
        done: u64,
        /// Its size, if the hub tells.
        total: Option<u64>,
    },
    /// More of a model has been loaded.
    Load {
        /// Its name in the report.
        model: &'a str,
        /// The values of its weights so far.
        done: u64,
        /// All of them.
        total: u64,
    },
    /// A language model is about to read more of its prompt.
    Prompt {
        /// The tokens that it has read.
        done: usize,
        /// All of them.
        total: usize,
    },
    /// A language model has chosen the token with this id.
    Token(u32),
    /// The next piece of the reasoning that a model gives before its answer.
    Reasoning(&'a str),
    /// The next piece of a reply. It has only whole characters, and nothing of a stop string.
    Text(&'a str),
    /// One of the models of a picture or a video begins its work.
    StageStarted {
        /// Its name in the report.
        model: &'static str,
    },
    /// That model has finished.
    StageEnded {
        /// Its name in the report.
        model: &'static str,
        /// How long it took.
        time: Duration,
    },
    /// A denoising step has ended.
    Step {
        /// The steps so far.
        done: usize,
        /// All of them.
        total: usize,
        /// How long this one took.
        time: Duration,
    },
    /// A frame of a video has been decoded.
    Frame {
        /// The frames so far.
        done: usize,
        /// All of them.
        total: usize,
    },
}

/// Takes the events of opening and loading a model.
pub(crate) type OnLoadEvent = Arc<dyn Fn(Event) + Send + Sync>;

/// Stops work from any thread, at its next token, step or piece of a download. Clones share one
/// flag, which stays set.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Asks the work to stop, and returns at once.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub(crate) fn flow(&self) -> ControlFlow<()> {
        if self.is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
