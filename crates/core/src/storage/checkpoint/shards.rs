//! Reads a checkpoint's shards. Their headers say what it holds, and an index is only a hint.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::StoredTensor;
use super::folder::Layout;
use super::header::{self, Contents};
use crate::Error;
use crate::error::NewError;

pub(super) struct Shards {
    pub files: Vec<PathBuf>,
    /// By name.
    pub tensors: HashMap<String, StoredTensor>,
    /// The headers' free-form entries.
    pub metadata: BTreeMap<String, Value>,
    /// Tensors that only the index has, by name, each with the shard that it gives for them.
    pub absent: HashMap<String, String>,
}

pub(super) fn open(path: &Path) -> Result<Shards, Error> {
    let Layout { files, index } = Layout::find(path)?;
    let (mut tensors, mut metadata) = (HashMap::<_, StoredTensor>::new(), BTreeMap::new());
    let is_indexed = |tensor: &StoredTensor| {
        index.get(&*tensor.name).is_some_and(|shard| tensor.region.file().path.ends_with(shard))
    };
    let mut namesakes = Vec::new();
    for file in &files {
        let Contents { tensors: found, metadata: notes } = header::read(file)?;
        metadata.extend(notes);
        for tensor in found {
            match tensors.entry(tensor.name.to_string()) {
                Entry::Vacant(entry) => drop(entry.insert(tensor)),
                Entry::Occupied(mut entry) if is_indexed(&tensor) => drop(entry.insert(tensor)),
                Entry::Occupied(_) => namesakes.push(tensor),
            }
        }
    }
    for other in namesakes {
        let chosen = &tensors[&*other.name];
        if !is_indexed(chosen) && !chosen.equals(&other)? {
            let [first, second] = [chosen, &other].map(|it| it.region.file().path.display());
            let cause = format!(
                "`{}` differs between {first} and {second}, and no index says which to use; \
                 remove the older file",
                other.name
            );
            return Err(Error::checkpoint(path, cause));
        }
    }
    let absent = index.into_iter().filter(|(name, _)| !tensors.contains_key(name)).collect();
    Ok(Shards { files, tensors, metadata, absent })
}
