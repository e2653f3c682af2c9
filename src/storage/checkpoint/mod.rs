//! Checkpoints whose tensors are read from their own files.

mod element;
mod header;
mod scales;
mod shards;
mod tensor;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use regex::Regex;

pub(crate) use element::Element;
pub(crate) use scales::Companions;
pub(crate) use tensor::StoredTensor;

use crate::Error;

/// Safetensors or burnpack files that weights stream from, with no copy on disk and none in
/// memory beyond the host budget. Pass it to [`Offload::load`](crate::Offload::load).
///
/// Floats are converted to the device's default type as they are read. Weights in fp8 or a
/// quantized type stay so until an op needs them. The files are never written to, and must not
/// change while a model uses them.
///
/// ```no_run
/// let checkpoint = burn_offload::Checkpoint::open("SmolLM2-1.7B-Instruct")?
///     .with_key_remapping(r"^model\.", "")?
///     .with_pytorch_layout();
/// # Ok::<(), burn_offload::Error>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint {
    path: PathBuf,
    pub(crate) tensors: HashMap<String, StoredTensor>,
    pub(crate) has_pytorch_layout: bool,
}

impl Checkpoint {
    /// Opens a safetensors or burnpack file, the JSON index of a sharded checkpoint, or a folder
    /// that holds one of these. It reads and checks the headers only.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref().to_owned();
        let tensors =
            shards::open(&path)?.into_iter().map(|it| (it.name.to_string(), it)).collect();
        Ok(Self { path, tensors, has_pytorch_layout: false })
    }

    /// Renames the tensors in which the regular expression `from` is found. `to` may refer to its
    /// groups as `${1}`. It is an error if none matches, or if two end up with one name.
    pub fn with_key_remapping(mut self, from: &str, to: &str) -> Result<Self, Error> {
        let pattern = from.to_owned();
        let regex = Regex::new(from).map_err(|cause| Error::InvalidPattern {
            pattern: pattern.clone(),
            cause: cause.to_string(),
        })?;
        if !self.tensors.keys().any(|key| regex.is_match(key)) {
            let mut paths: Vec<_> = self.tensors.into_keys().collect();
            paths.sort();
            return Err(Error::UnmatchedPattern { pattern, paths });
        }
        for (key, tensor) in std::mem::take(&mut self.tensors) {
            let (key, name) = (regex.replace_all(&key, to).into_owned(), tensor.name.clone());
            if let Some(other) = self.tensors.insert(key.clone(), tensor) {
                let cause =
                    format!("`{from}` renames both `{name}` and `{}` to `{key}`", other.name);
                return Err(Error::checkpoint(self.path, cause));
            }
        }
        Ok(self)
    }

    /// Says that PyTorch wrote the tensors: a `Linear`'s weight is `[out, in]`, a norm's `gamma`
    /// and `beta` are called `weight` and `bias`, and paths have no enum variants.
    ///
    /// Nothing is transposed. A `Linear` with either `LinearLayout` computes on the weight as it
    /// is stored, and so gives the numbers of `LinearLayout::Col`.
    #[must_use]
    pub fn with_pytorch_layout(self) -> Self {
        Self { has_pytorch_layout: true, ..self }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({:?}, {} tensors)", self.path, self.tensors.len())
    }
}
