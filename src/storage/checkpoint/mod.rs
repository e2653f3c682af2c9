//! Checkpoints whose tensors are read from their own files.

mod header;
mod shards;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn_backend::{DType, Shape, TensorData};
use regex::Regex;

use super::extent::Extent;
use super::file::SourceFile;
use super::weight::Rest;
use super::{Host, HostWeight, Layout, Padding};
use crate::Error;

/// Safetensors or burnpack files that weights stream from, with no copy on disk and none in
/// memory beyond the host budget. Pass it to [`Offload::load`](crate::Offload::load).
///
/// Floats are converted to the device's default type as they are read. The files are never
/// written to, and must not change while a model uses them.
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

/// A tensor whose place in its file has been checked.
#[derive(Clone)]
pub(crate) struct StoredTensor {
    /// As the file has it.
    pub name: Arc<str>,
    pub shape: Shape,
    /// Or the name of a type that cannot be used.
    pub dtype: Result<DType, String>,
    file: Arc<SourceFile>,
    offset: u64,
}

impl StoredTensor {
    /// A weight that is read as `layout` says. The tensor must be a float of as many elements.
    pub fn as_weight(&self, layout: Layout, host: &Host) -> HostWeight {
        let extent = Extent {
            name: self.name.clone(),
            file: self.file.clone(),
            offset: self.offset,
            dtype: self.dtype.clone().unwrap_or(layout.dtype),
            reads: host.reads.clone(),
            elements_read: 0.into(),
        };
        HostWeight { layout, rest: Rest::File(extent) }
    }

    /// Its values as they are. `dtype` is its own.
    pub fn to_data(&self, shape: Shape, dtype: DType) -> Result<TensorData, Error> {
        let mut bytes = vec![0; Layout::new(shape.clone(), dtype, Padding::None).data_bytes()];
        let read = self.file.read(self.offset, &mut bytes);
        read.map_err(|error| Error::checkpoint(&self.file.path, error))?;
        if dtype.is_bool() {
            return Ok(TensorData::new(bytes.into_iter().map(|byte| byte != 0).collect(), shape));
        }
        Ok(TensorData::from_bytes_vec(bytes, shape, dtype))
    }
}
