//! The settings of an `Offload`, and their file.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Error, MemorySize};

/// The settings of an [`Offload`](crate::Offload). The defaults need no tuning.
///
/// As JSON, with every field optional:
///
/// ```json
/// { "weight_budget": "4GiB", "headroom": "10%", "prefetch": true, "trace": false }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OffloadConfig {
    pub(crate) weight_budget: Option<MemorySize>,
    pub(crate) headroom: Option<MemorySize>,
    pub(crate) prefetch: bool,
    pub(crate) trace: bool,
}

impl Default for OffloadConfig {
    fn default() -> Self {
        Self { weight_budget: None, headroom: None, prefetch: true, trace: false }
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

    /// Turning prefetch off gives the least memory and the least speed: the device holds one
    /// group's worth of weights whatever the budget, and each op waits for its own.
    #[must_use]
    pub fn with_prefetch(self, prefetch: bool) -> Self {
        Self { prefetch, ..self }
    }

    /// Records a timeline for [`Offload::write_trace`](crate::Offload::write_trace).
    #[must_use]
    pub fn with_trace(self, trace: bool) -> Self {
        Self { trace, ..self }
    }

    /// Reads a JSON file, in UTF-8 or in UTF-16 with a byte-order mark.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
        let text = decode(bytes).ok_or_else(|| Error::file(path, "not text; save it as UTF-8"))?;
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::file(path, format_args!("not a JSON offload config: {error}")))
    }
}

/// Windows PowerShell writes UTF-16 when output is redirected to a file.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok()
}
