//! The one error of this crate.

use burn_offload_core::device::Fault;

/// Why a pipeline failed. The message names the cause, and a remedy where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The work was [cancelled](crate::Cancel).
    #[error("the work was cancelled")]
    Cancelled,
    /// Anything else, with all its causes in its message.
    #[error("{0}")]
    Failed(String),
}

/// Runs one of this crate's public functions. An op on a tensor can fail only by panicking, so a
/// panic becomes an error too.
pub(crate) fn caught<T>(work: impl FnOnce() -> anyhow::Result<T>) -> Result<T, Error> {
    let outcome = Fault::catch(|| Ok(work())).unwrap_or_else(|panic| Err(panic.into()));
    outcome.map_err(|error| {
        let is_cancelled = matches!(error.downcast_ref(), Some(Error::Cancelled));
        match is_cancelled || error.is::<burn_offload_hub::Cancelled>() {
            true => Error::Cancelled,
            false => Error::Failed(format!("{error:#}")),
        }
    })
}
