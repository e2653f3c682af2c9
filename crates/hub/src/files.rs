//! Finds a model's files, in a folder or on the hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::repository::Repository;
use crate::{Fetch, HubOptions, Location};

/// What a hub is asked for, in this order.
const CHECKPOINT_ENDINGS: [&str; 4] =
    ["safetensors", "safetensors.index.json", "fp16.safetensors", "safetensors.index.fp16.json"];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub enum Files {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Files {
    /// A folder, or a whole repository of the hub.
    pub fn open(model: impl AsRef<Path>, options: &HubOptions) -> Result<Self> {
        match Location::of(model.as_ref(), options)? {
            Location::Folder(files) => Ok(files),
            Location::File(_) => {
                bail!("`{}` names a file; name the model's folder", model.as_ref().display())
            }
        }
    }

    /// The first of `names` that the model has, with its path. A cached one is preferred, so
    /// that a second run needs no network.
    pub fn first_of<'a>(&self, names: &[&'a str]) -> Result<Option<(&'a str, PathBuf)>> {
        let found = names.iter().find_map(|&name| Some((name, self.local(name)?)));
        match self {
            Self::Hub(repository) if found.is_none() => {
                let fetch =
                    |&name| repository.download(name).map(|it| Some((name, it?))).transpose();
                names.iter().find_map(fetch).transpose()
            }
            _ => Ok(found),
        }
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        self.first_of(&[name])?.map(|(_, path)| path).with_context(|| self.lacks(name))
    }

    /// A file that many models do not have.
    pub fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        match (self.local(name), self) {
            (None, Self::Hub(repository)) => repository.download_if_any(name),
            (found, _) => Ok(found),
        }
    }

    /// The path to give `Checkpoint::open` for the safetensors whose names begin with `stem`, such
    /// as `vae/diffusion_pytorch_model`. A shard that the hub lacks is left for that to judge.
    pub fn checkpoint(&self, stem: &str, fetch: Fetch) -> Result<PathBuf> {
        let names = CHECKPOINT_ENDINGS.map(|ending| format!("{stem}.{ending}"));
        let subfolder = &stem[..stem.rfind('/').map_or(0, |slash| slash + 1)];
        let shards_of = |name: &str, index: &Path| {
            let in_subfolder = |shard: String| {
                let is_plain = Path::new(&shard).file_name().is_some_and(|last| last == &*shard);
                ensure!(is_plain, "{name} names `{shard}`, which is outside its folder");
                Ok(format!("{subfolder}{shard}"))
            };
            let shards = BTreeSet::from_iter(read_json::<Index>(index)?.weight_map.into_values());
            shards.into_iter().map(in_subfolder).collect::<Result<Vec<_>>>()
        };
        match self {
            Self::Folder(folder) if self.local(&names[0]).is_none() => {
                return Ok(folder.join(subfolder));
            }
            Self::Hub(repository) if fetch != Fetch::Whole && !self.has_local_checkpoint(stem) => {
                for name in &names {
                    let parts = match name.ends_with(".json") {
                        true => self
                            .optional(name)?
                            .map_or(Ok(Vec::new()), |it| shards_of(name, &it))?,
                        false => vec![name.clone()],
                    };
                    if let Some(headers) = repository.fetch_headers(name, &parts, fetch)? {
                        return Ok(headers);
                    }
                }
            }
            _ => {}
        }
        let found = self.first_of(&names.each_ref().map(String::as_str))?;
        let (name, main) = found.with_context(|| self.lacks(&names[0]))?;
        if name.ends_with(".json") {
            for shard in shards_of(name, &main)? {
                self.first_of(&[&shard])?;
            }
        }
        Ok(main)
    }

    /// Whether [`checkpoint`](Self::checkpoint) would find weights without a download.
    pub fn has_local_checkpoint(&self, stem: &str) -> bool {
        let local = |ending: &&str| self.local(&format!("{stem}.{ending}"));
        let Some(main) = CHECKPOINT_ENDINGS.iter().find_map(local) else { return false };
        let has_shard = |shard: &String| main.with_file_name(shard).exists();
        main.extension().is_some_and(|it| it != "json")
            || read_json::<Index>(&main).is_ok_and(|it| it.weight_map.values().all(has_shard))
    }

    fn local(&self, name: &str) -> Option<PathBuf> {
        match self {
            Self::Folder(folder) => Some(folder.join(name)).filter(|path| path.is_file()),
            Self::Hub(repository) => repository.cached(name),
        }
    }

    pub fn lacks(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => format!("the folder {} has no {name}", folder.display()),
            Self::Hub(repository) => repository.lacks(name),
        }
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || -> Result<T> {
        let text = std::fs::read_to_string(path)?;
        Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
    };
    read().with_context(|| format!("could not read {}", path.display()))
}
