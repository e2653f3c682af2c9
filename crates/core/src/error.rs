//! What can go wrong at set-up.

use std::path::PathBuf;
use std::{fmt, io};

use crate::MemorySize;
use crate::size::Rounded;

/// How many paths an error spells out.
const PATHS_SHOWN: usize = 12;
/// How many unused tensors a warning names. The report has them all.
const UNUSED_SHOWN: usize = 48;

/// Why set-up failed. An op cannot return one, and panics with the weight's path instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A size could not be read, or could mean two things.
    #[error("`{text}` is not a memory size: {cause}")]
    #[non_exhaustive]
    InvalidSize {
        /// What was written.
        text: String,
        /// What is wrong with it.
        cause: &'static str,
    },

    /// A percentage was given for a device whose size the backend does not tell.
    #[error(
        "this backend does not tell its memory size, so `{size}` means nothing; give a size such as `4GiB`"
    )]
    #[non_exhaustive]
    UnknownDeviceMemory {
        /// The percentage.
        size: MemorySize,
    },

    /// A budget or headroom exceeds the device.
    #[error("{size} is more than the device's {}; give a smaller size or a percentage", Rounded(*device_bytes))]
    #[non_exhaustive]
    LargerThanDevice {
        /// What was asked for.
        size: MemorySize,
        /// The device's memory.
        device_bytes: u64,
    },

    /// The host budget exceeds the memory that the process may use.
    #[error("a host budget of {size} is more than the {} of RAM that this process may use; give a smaller size or a percentage", Rounded(*host_bytes))]
    #[non_exhaustive]
    LargerThanHost {
        /// What was asked for.
        size: MemorySize,
        /// The host's memory, within any cgroup limit.
        host_bytes: u64,
    },

    /// The host budget cannot hold the buffers that files are read through.
    #[error("a host budget of {} is too small; the smallest that works is {smallest_budget}", Rounded(*budget_bytes))]
    #[non_exhaustive]
    HostBudgetTooSmall {
        /// The budget.
        budget_bytes: u64,
        /// What would be enough.
        smallest_budget: MemorySize,
    },

    /// The budget cannot hold the largest group, tile or slice beside the kept weights.
    #[error(
        "a weight budget of {} is too small: `{weight}` takes at least {} and {} is kept on the device{}. \
         The smallest budget that works is {smallest_budget}",
        Rounded(*budget_bytes), Rounded(*weight_bytes), Rounded(*kept_bytes), scratch(*scratch_bytes)
    )]
    #[non_exhaustive]
    BudgetTooSmall {
        /// The budget.
        budget_bytes: u64,
        /// The path of the largest weight or group.
        weight: String,
        /// Its size on the device, or that of one tile or slice of it.
        weight_bytes: u64,
        /// The size of the weights that never leave the device.
        kept_bytes: u64,
        /// The memory that packed weights are expanded into.
        scratch_bytes: u64,
        /// What would be enough.
        smallest_budget: MemorySize,
    },

    /// A pattern is not a regular expression.
    #[error("the pattern `{pattern}` is not a regular expression: {cause}")]
    #[non_exhaustive]
    InvalidPattern {
        /// The pattern.
        pattern: String,
        /// What the parser said.
        cause: String,
    },

    /// A pattern matches nothing in the model or checkpoint.
    #[error("the pattern `{pattern}` matches nothing; the paths are like {}", list(paths))]
    #[non_exhaustive]
    UnmatchedPattern {
        /// The pattern.
        pattern: String,
        /// The paths that it was tried on.
        paths: Vec<String>,
    },

    /// No module of the model has a type that was named.
    #[error("no module with weights has the type `{name}`; the types are {}", list(types))]
    #[non_exhaustive]
    UnmatchedType {
        /// The name.
        name: String,
        /// The model's types.
        types: Vec<String>,
    },

    /// Weights cannot be quantized to this scheme as they load.
    #[error(
        "cannot store weights in this scheme: {cause}. For another, quantize the model with Burn \
         and offload that"
    )]
    #[non_exhaustive]
    UnsupportedScheme {
        /// What would work.
        cause: &'static str,
    },

    /// The grouping cannot be applied to this model.
    #[error("cannot group by blocks: {cause}")]
    #[non_exhaustive]
    InvalidGrouping {
        /// Why, and what to do.
        cause: &'static str,
    },

    /// The model has been loaded or applied before.
    #[error(
        "the model is offloaded already (`{path}` is); call `restore` first to offload it anew"
    )]
    #[non_exhaustive]
    AlreadyOffloaded {
        /// One of its weights.
        path: String,
    },

    /// The model was made for another device than the `Offload`.
    #[error(
        "`{path}` is on {found}, but this `Offload` serves {expected}; make both on one device"
    )]
    #[non_exhaustive]
    WrongDevice {
        /// One of its weights.
        path: String,
        /// That weight's device.
        found: String,
        /// The `Offload`'s device.
        expected: String,
    },

    /// The store or recorder failed, or a weight could not be read.
    #[error("could not load the weights: {cause}")]
    #[non_exhaustive]
    Load {
        /// What it said.
        cause: String,
    },

    /// A checkpoint's file is absent, damaged or of another kind.
    #[error("cannot use {}: {cause}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong, and what to do.
        cause: String,
    },

    /// Tensors of a checkpoint have the wrong shape or type for the model, or an unusable scale.
    #[error(
        "{} does not fit the model: {}. Check the model's config and the checkpoint's layout, or \
         use an unquantized checkpoint",
        path.display(), some_of(problems, "; ", PATHS_SHOWN)
    )]
    #[non_exhaustive]
    UnfitWeights {
        /// The checkpoint.
        path: PathBuf,
        /// One for each tensor.
        problems: Vec<String>,
    },

    /// An adapter is of an unsupported kind, or has tensors that fit nothing in the model.
    #[error(
        "cannot apply the adapter {}: {}. Use a plain LoRA that was made for this model, or give \
         it a `Mapping` if only its names differ",
        path.display(), some_of(problems, "; ", PATHS_SHOWN)
    )]
    #[non_exhaustive]
    Adapter {
        /// The adapter.
        path: PathBuf,
        /// One for each tensor or setting.
        problems: Vec<String>,
    },

    /// An adapter's strength is infinite or NaN.
    #[error("an adapter's strength must be a finite number")]
    InvalidStrength,

    /// Weights beyond the host budget could not be written to disk.
    #[error(
        "could not spill weights to {}: {source}. Choose another folder with \
         `OffloadConfig::with_spill_folder`, or raise the host budget",
        folder.display()
    )]
    #[non_exhaustive]
    Spill {
        /// The spill folder.
        folder: PathBuf,
        /// What the system said.
        source: io::Error,
    },

    /// The checkpoint lacks weights, which would have been left random.
    #[error("the checkpoint lacks {}; {remedy}", list(paths))]
    #[non_exhaustive]
    MissingWeights {
        /// All of them.
        paths: Vec<String>,
        /// The likely cause, and what to do.
        remedy: String,
    },

    /// The checkpoint has tensors inside the model's modules or lists that the model has no place
    /// for, such as a bias, a layer or an adapter.
    #[error(
        "the model has no place for {} of its checkpoint, so its results would be wrong. Check the \
         model's config, or name them with `ModelOptions::allow_unused`",
        list(tensors)
    )]
    #[non_exhaustive]
    UnusedTensors {
        /// All of them, as the checkpoint names them.
        tensors: Vec<String>,
    },

    /// A weight could not be put in host memory.
    #[error("could not hold {weight} in host memory: {source}")]
    #[non_exhaustive]
    HostMemory {
        /// The weight.
        weight: String,
        /// What the system said.
        source: io::Error,
    },

    /// Weights that must be on the device do not fit there.
    #[error(
        "{} of weights must be on the device, which can give {}; free some memory or offload more",
        Rounded(*needed_bytes), Rounded(*free_bytes)
    )]
    #[non_exhaustive]
    DeviceFull {
        /// Their size.
        needed_bytes: u64,
        /// The memory that could be had.
        free_bytes: u64,
    },

    /// The device or its driver failed.
    #[error("the device cannot be used: {cause}")]
    #[non_exhaustive]
    Device {
        /// What it said.
        cause: String,
    },

    /// A config file could not be read, or a trace or an export could not be written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        cause: String,
    },

    /// A trace was asked for and none has been recorded.
    #[error("no timeline has been recorded; turn it on with `OffloadConfig::with_trace`")]
    NoTrace,
}

/// Builds the errors whose variants another crate cannot name. A trait keeps these from users.
#[doc(hidden)]
pub trait NewError {
    fn device(cause: impl fmt::Display) -> Error {
        Error::Device { cause: cause.to_string() }
    }

    fn load(cause: impl fmt::Display) -> Error {
        Error::Load { cause: cause.to_string() }
    }

    fn checkpoint(path: impl Into<PathBuf>, cause: impl fmt::Display) -> Error {
        Error::Checkpoint { path: path.into(), cause: cause.to_string() }
    }

    fn file(path: impl Into<PathBuf>, cause: impl fmt::Display) -> Error {
        Error::File { path: path.into(), cause: cause.to_string() }
    }

    fn already_offloaded(path: String) -> Error {
        Error::AlreadyOffloaded { path }
    }

    fn wrong_device(path: String, found: impl fmt::Debug, expected: impl fmt::Debug) -> Error {
        Error::WrongDevice { path, found: format!("{found:?}"), expected: format!("{expected:?}") }
    }

    fn unfit_weights(path: PathBuf, problems: Vec<String>) -> Error {
        Error::UnfitWeights { path, problems }
    }

    fn adapter(path: impl Into<PathBuf>, problems: Vec<String>) -> Error {
        Error::Adapter { path: path.into(), problems }
    }

    fn unsupported_scheme(cause: &'static str) -> Error {
        Error::UnsupportedScheme { cause }
    }

    fn unmatched_type(name: String, types: Vec<String>) -> Error {
        Error::UnmatchedType { name, types }
    }
}

#[doc(hidden)]
impl NewError for Error {}

fn scratch(bytes: u64) -> String {
    match bytes {
        0 => String::new(),
        _ => format!(", beside {} that packed weights are expanded into", Rounded(bytes)),
    }
}

/// What to tell the user of tensors that a model does not use.
pub(crate) fn unused_warning(model: &str, tensors: &[String]) -> String {
    format!(
        "{model} does not use {} of its checkpoint's tensors, so its results may be wrong: {}. \
         Check the model's config, or name them with `ModelOptions::allow_unused`",
        tensors.len(),
        some_of(&quoted(tensors), ", ", UNUSED_SHOWN)
    )
}

pub(crate) fn list(paths: &[String]) -> String {
    some_of(&quoted(paths), ", ", PATHS_SHOWN)
}

fn quoted(names: &[String]) -> Vec<String> {
    names.iter().map(|name| format!("`{name}`")).collect()
}

fn some_of(items: &[String], separator: &str, most: usize) -> String {
    let shown = items[..items.len().min(most)].join(separator);
    match items.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
