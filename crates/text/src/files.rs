//! Finds a model's files, in a folder or on the hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::hub::{Repository, Superseded};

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
    pub fn open(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        let repository = Repository::named(model)?.filter(|_| !path.exists());
        let unknown = || format!("`{model}` is neither a folder nor a hub id such as `owner/name`");
        repository.map(|it| Self::Hub(Box::new(it))).with_context(unknown)
    }

    /// Runs `read` again if the model's files turn out to have been replaced on the hub.
    pub fn consistently<T>(&self, read: impl Fn() -> Result<T>) -> Result<T> {
        read().or_else(|error| if error.is::<Superseded>() { read() } else { Err(error) })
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

    /// What to give `Checkpoint::open` for the safetensors whose names begin with `stem`, such as
    /// `vae/diffusion_pytorch_model`. It judges whether a shard that the hub lacks matters.
    pub fn checkpoint(&self, stem: &str) -> Result<PathBuf> {
        let names = CHECKPOINT_ENDINGS.map(|ending| format!("{stem}.{ending}"));
        let subfolder = &stem[..stem.rfind('/').map_or(0, |slash| slash + 1)];
        if let (Self::Folder(folder), None) = (self, self.local(&names[0])) {
            return Ok(folder.join(subfolder));
        }
        let found = self.first_of(&names.each_ref().map(String::as_str))?;
        let (name, main) = found.with_context(|| self.lacks(&names[0]))?;
        if name.ends_with(".json") {
            for shard in BTreeSet::from_iter(read_json::<Index>(&main)?.weight_map.into_values()) {
                let is_plain = Path::new(&shard).file_name().is_some_and(|last| last == &*shard);
                ensure!(is_plain, "{name} names `{shard}`, which is outside its folder");
                self.first_of(&[&format!("{subfolder}{shard}")])?;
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
            Self::Hub(it) if it.is_offline => {
                format!("{name} of `{}` is not in the cache, and HF_HUB_OFFLINE is set", it.id)
            }
            Self::Hub(it) => {
                format!(
                    "`{}` is no folder, and the hub has no {name} for it; check the name",
                    it.id
                )
            }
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
