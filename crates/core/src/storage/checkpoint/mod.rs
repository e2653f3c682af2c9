//! Checkpoints whose tensors are read from their own files.

mod audit;
mod comfy;
mod element;
pub(super) mod entries;
mod folder;
mod gguf;
pub(super) mod header;
mod metadata;
pub mod names;
mod quantization;
mod rows;
mod scales;
mod shards;
mod tensor;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use regex::Regex;
use serde::de::DeserializeOwned;

pub use audit::{Audit, Taken, refusal};
pub use element::Element;
pub use quantization::DECLARATION;
pub use scales::{Keyed, Scales};
pub use tensor::StoredTensor;

use crate::Error;
use crate::error::NewError;
use crate::storage::Mapping;
use metadata::{Metadata, Value};
use quantization::Quantization;
use shards::Shards;

/// Safetensors, GGUF or burnpack files that weights stream from, with no copy on disk and none in
/// memory beyond the host budget. Pass it to `Offload::load`.
///
/// Floats are converted to the device's default type as they are read. Weights in fp8 or a
/// quantized type stay so until an op needs them. The files are never written to, and must not
/// change while a model uses them.
///
/// ```no_run
/// # use burn_offload_core::{Error, storage::Checkpoint};
/// let checkpoint = Checkpoint::open("SmolLM2-1.7B-Instruct")?
///     .with_key_remapping(r"^model\.", "")?
///     .with_pytorch_layout();
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint {
    files: Vec<PathBuf>,
    metadata: Arc<Metadata>,
    catalog: Catalog,
}

/// What a front end reads of a [`Checkpoint`]. It is a type of its own to keep it from users.
#[derive(Clone)]
pub struct Catalog {
    pub path: PathBuf,
    /// By key, which is a tensor's name after any remapping.
    pub tensors: HashMap<String, StoredTensor>,
    pub absent: BTreeMap<String, Absent>,
    pub quantization: Arc<Quantization>,
    pub has_pytorch_layout: bool,
    /// Whether a shape may lack outer axes of length one, as in a GGUF file that llama.cpp quantized.
    pub drops_outer_ones: bool,
}

impl Catalog {
    pub fn of(checkpoint: &Checkpoint) -> &Self {
        &checkpoint.catalog
    }
}

/// A tensor that the index lists and no shard holds.
#[derive(Clone)]
pub struct Absent {
    name: String,
    shard: String,
}

impl fmt::Display for Absent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, shard } = self;
        write!(f, "the index puts `{name}` in `{shard}`, which is missing or has no such tensor")
    }
}

impl Checkpoint {
    /// Opens a safetensors or burnpack file, the JSON index of a sharded checkpoint, or a folder
    /// that holds one of these. It reads and checks the headers, and what a config beside them
    /// says of their quantization.
    ///
    /// It also opens a GGUF file, or any part of a split one. Shapes are then in PyTorch's order.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref().to_owned();
        if let Some(gguf::Set { files, tensors, metadata }) = gguf::open(&path)? {
            let (absent, quantization) = Default::default();
            let catalog = Catalog {
                path,
                tensors,
                absent,
                quantization,
                has_pytorch_layout: false,
                drops_outer_ones: true,
            };
            return Ok(Self { files, metadata: Arc::new(metadata), catalog });
        }
        let Shards { files, mut tensors, metadata, absent } = shards::open(&path)?;
        let folder = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
        let quantization = Arc::new(Quantization::of(folder, &metadata));
        comfy::mark_rotated(&mut tensors, &quantization);
        tensor::join_mxfp4(&mut tensors);
        let metadata = metadata.into_iter().map(|(key, value)| (key, Value::Json(value)));
        let absent = absent.into_iter().map(|(name, shard)| (name.clone(), Absent { name, shard }));
        let absent = absent.collect();
        Ok(Self {
            files,
            metadata: Arc::new(Metadata(metadata.collect())),
            catalog: Catalog {
                path,
                tensors,
                absent,
                quantization,
                has_pytorch_layout: false,
                drops_outer_ones: false,
            },
        })
    }

    /// The files that hold its tensors.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(PathBuf::as_path)
    }

    /// Its tensors' names after any remapping, in no order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.catalog.tensors.keys().map(String::as_str)
    }

    /// The shape of a tensor, outermost axis first.
    pub fn shape(&self, key: &str) -> Option<&[usize]> {
        self.catalog.tensors.get(key).map(|tensor| &*tensor.shape)
    }

    /// Reads a whole tensor of floats now, with any blocks expanded and any scale applied.
    pub fn values(&self, key: &str) -> Result<Vec<f32>, Error> {
        let Catalog { path, tensors, quantization, .. } = &self.catalog;
        let values = tensors.get(key).ok_or_else(|| format!("it has no `{key}`")).and_then(|it| {
            let scales = it.is_coded().then(|| Scales::of(&self.catalog));
            it.values(scales.and_then(|all| all.applied_to((key, it))), &quantization.blocks)
        });
        values.map_err(|cause| Error::checkpoint(path, cause))
    }

    /// The keys of its metadata, in order.
    pub fn metadata_keys(&self) -> impl Iterator<Item = &str> {
        self.metadata.0.keys().map(String::as_str)
    }

    /// An entry of its metadata: a number, a `bool`, a `String` or a `Vec` of these in GGUF, and a
    /// `String` in safetensors. It is an error if the entry is there and is no `T`.
    pub fn metadata<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        self.metadata.get(key).map_err(|cause| Error::checkpoint(&self.catalog.path, cause))
    }

    /// Gives its tensors the names and rows that `mapping` says. Nothing is read or copied.
    pub fn with_mapping(mut self, mapping: &Mapping) -> Result<Self, Error> {
        let tensors = rows::mapped(&self.catalog, mapping);
        self.catalog.tensors = tensors.map_err(|it| Error::checkpoint(&self.catalog.path, it))?;
        Ok(self)
    }

    /// Renames the tensors in which the regular expression `from` is found. `to` may refer to its
    /// groups as `${1}`. It is an error if none matches, or if two end up with one name.
    pub fn with_key_remapping(mut self, from: &str, to: &str) -> Result<Self, Error> {
        let pattern = from.to_owned();
        let regex = Regex::new(from).map_err(|cause| Error::InvalidPattern {
            pattern: pattern.clone(),
            cause: cause.to_string(),
        })?;
        if !self.catalog.tensors.keys().any(|key| regex.is_match(key)) {
            let mut paths: Vec<_> = self.catalog.tensors.into_keys().collect();
            paths.sort();
            return Err(Error::UnmatchedPattern { pattern, paths });
        }
        for (key, tensor) in std::mem::take(&mut self.catalog.tensors) {
            let (key, name) = (regex.replace_all(&key, to).into_owned(), tensor.name.clone());
            if let Some(other) = self.catalog.tensors.insert(key.clone(), tensor) {
                let cause =
                    format!("`{from}` renames both `{name}` and `{}` to `{key}`", other.name);
                return Err(Error::checkpoint(self.catalog.path, cause));
            }
        }
        let rename = |(key, it): (String, _)| (regex.replace_all(&key, to).into_owned(), it);
        self.catalog.absent = self.catalog.absent.into_iter().map(rename).collect();
        Ok(self)
    }

    /// Says that PyTorch wrote the tensors: a `Linear`'s weight is `[out, in]`, a norm's `gamma`
    /// and `beta` are called `weight` and `bias`, and paths have no enum variants.
    ///
    /// Nothing is transposed. A `Linear` with either `LinearLayout` computes on the weight as it
    /// is stored, and so gives the numbers of `LinearLayout::Col`.
    #[must_use]
    pub fn with_pytorch_layout(mut self) -> Self {
        self.catalog.has_pytorch_layout = true;
        self
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({:?}, {} tensors)", self.catalog.path, self.catalog.tensors.len())
    }
}
