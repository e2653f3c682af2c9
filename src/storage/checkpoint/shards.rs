//! Finds a checkpoint's files.

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::StoredTensor;
use super::header::{self, LARGEST_HEADER, LFS_POINTER, LFS_REMEDY};
use crate::Error;

/// In the order in which a folder is searched for them.
const ENDINGS: [&str; 3] = [".safetensors.index.json", ".safetensors", ".bpk"];
/// What transformers and diffusers call the main checkpoint among variants such as `fp16`.
const USUAL_STEMS: [&str; 2] = ["model", "diffusion_pytorch_model"];

pub(super) fn open(path: &Path) -> Result<Vec<StoredTensor>, Error> {
    let file = if path.is_dir() { main_file(path)? } else { path.to_owned() };
    match file.extension().is_some_and(|extension| extension == "json") {
        true => open_sharded(&file),
        false => header::read(&file),
    }
}

fn main_file(folder: &Path) -> Result<PathBuf, Error> {
    let entries = folder.read_dir().map_err(|error| Error::checkpoint(folder, error))?;
    let mut names: Vec<_> =
        entries.filter_map(|it| it.ok()?.file_name().into_string().ok()).collect();
    // Hidden files are the debris of other tools, such as macOS's `._model.safetensors`.
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    for ending in ENDINGS {
        let found: Vec<_> =
            names.iter().filter(|name| name.ends_with(ending)).map(String::as_str).collect();
        let usual = found.iter().find(|name| USUAL_STEMS.contains(&name.trim_end_matches(ending)));
        match (usual, &found[..]) {
            (Some(name), _) | (None, [name]) => return Ok(folder.join(name)),
            (None, []) => {}
            (None, _) => {
                let cause =
                    format!("it holds {} and no index of them; name one file", found.join(", "));
                return Err(Error::checkpoint(folder, cause));
            }
        }
    }
    Err(Error::checkpoint(folder, "it holds no .safetensors or .bpk file, and no index of them"))
}

fn open_sharded(index: &Path) -> Result<Vec<StoredTensor>, Error> {
    let refuse = |cause: String| Error::checkpoint(index, cause);
    let mut names_in: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (name, shard) in read_index(index).map_err(refuse)? {
        names_in.entry(shard).or_default().push(name);
    }
    // Only the name is checked. A hub snapshot's files are links to a folder beside it.
    let stays_inside = |shard: &&String| {
        Path::new(shard)
            .components()
            .all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
    };
    if let Some(shard) = names_in.keys().find(|shard| !stays_inside(shard)) {
        return Err(refuse(format!("it names `{shard}`, which is outside its folder")));
    }

    let mut tensors = Vec::new();
    for (shard, names) in names_in {
        let path = index.with_file_name(&shard);
        if !path.exists() {
            return Err(refuse(format!("its shard `{shard}` is missing; download that file")));
        }
        let mut found: HashMap<_, _> =
            header::read(&path)?.into_iter().map(|it| (it.name.clone(), it)).collect();
        for name in names {
            let absent =
                || refuse(format!("it puts `{name}` in `{shard}`, which has no such tensor"));
            tensors.push(found.remove(&*name).ok_or_else(absent)?);
        }
    }
    Ok(tensors)
}

fn read_index(path: &Path) -> Result<BTreeMap<String, String>, String> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let metadata = path.metadata().map_err(|error| error.to_string())?;
    if !metadata.is_file() || metadata.len() > LARGEST_HEADER {
        return Err("it is too large for an index, or is not a regular file".to_owned());
    }
    let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
    if bytes.starts_with(LFS_POINTER) {
        return Err(LFS_REMEDY.to_owned());
    }
    let text = crate::text::decode(bytes).ok_or("it is not text")?;
    let index: Index = serde_json::from_str(&text)
        .map_err(|error| format!("it is not an index of shards: {error}"))?;
    Ok(index.weight_map)
}
