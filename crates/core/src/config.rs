//! The settings of an `Offload`, and their file.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::NewError;
use crate::{Error, MemorySize};

/// The settings of an `Offload`. The defaults need no tuning.
///
/// As JSON, with every field optional:
///
/// ```json
/// {
///   "weight_budget": "4GiB", "headroom": "10%", "host_budget": "8GiB", "spill_folder": "/scratch",
///   "prefetch": true, "trace": false
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OffloadConfig {
    pub(crate) weight_budget: Option<MemorySize>,
    pub(crate) headroom: Option<MemorySize>,
    pub(crate) host_budget: Option<MemorySize>,
    pub(crate) spill_folder: Option<PathBuf>,
    pub(crate) prefetch: bool,
    pub(crate) trace: bool,
}

impl Default for OffloadConfig {
    fn default() -> Self {
        Self {
            weight_budget: None,
            headroom: None,
            host_budget: None,
            spill_folder: None,
            prefetch: true,
            trace: false,
        }
    }
}

impl OffloadConfig {
    /// The defaults: weights use the device memory that activations turn out not to need.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bounds the device memory that weights take. Activations and caches come on top.
    #[must_use]
    pub fn with_weight_budget(self, budget: MemorySize) -> Self {
        Self { weight_budget: Some(budget), ..self }
    }

    /// Sets the device memory that is left free when there is no weight budget. The default is
    /// an eighth of what is free at the start, and at least 256 MiB.
    #[must_use]
    pub fn with_headroom(self, headroom: MemorySize) -> Self {
        Self { headroom: Some(headroom), ..self }
    }

    /// Bounds the host memory that weights and their buffers take. The rest is read from disk as
    /// it is needed. The default is three quarters of what is available, and at most half of RAM.
    #[must_use]
    pub fn with_host_budget(self, budget: MemorySize) -> Self {
        Self { host_budget: Some(budget), ..self }
    }

    /// Sets where weights go that exceed the host budget and are not in a
    /// `Checkpoint`. The default is in the user's cache folder.
    #[must_use]
    pub fn with_spill_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { spill_folder: Some(folder.into()), ..self }
    }

    /// Turning prefetch off gives the least memory and the least speed: the device holds one
    /// group's worth of weights whatever the budget, and each op waits for its own.
    #[must_use]
    pub fn with_prefetch(self, prefetch: bool) -> Self {
        Self { prefetch, ..self }
    }

    /// Records a timeline for `Offload::write_trace`.
    #[must_use]
    pub fn with_trace(self, trace: bool) -> Self {
        Self { trace, ..self }
    }

    /// Reads a JSON file, in UTF-8 or in UTF-16 with a byte-order mark.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
        let text = crate::text::decode(bytes)
            .ok_or_else(|| Error::file(path, "not text; save it as UTF-8"))?;
        serde_json::from_str(&text)
            .map_err(|error| Error::file(path, format_args!("not a JSON offload config: {error}")))
    }
}
