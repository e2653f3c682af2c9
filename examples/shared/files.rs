//! Finds a model's files, in a folder or on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::hub::Repository;

pub enum Files {
    Folder(PathBuf),
    Hub(Repository),
}

impl Files {
    pub fn open(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        let repository = Repository::named(model)?.filter(|_| !path.exists());
        let unknown = || format!("`{model}` is neither a folder nor a hub id such as `owner/name`");
        repository.map(Self::Hub).with_context(unknown)
    }

    /// The first of `names` that the model has, with its path. A cached one is preferred, so
    /// that a second run needs no network.
    pub fn first_of<'a>(&self, names: &[&'a str]) -> Result<Option<(&'a str, PathBuf)>> {
        let local = |name: &str| match self {
            Self::Folder(folder) => Some(folder.join(name)).filter(|path| path.is_file()),
            Self::Hub(repository) => repository.cached(name),
        };
        let found = names.iter().find_map(|&name| Some((name, local(name)?)));
        match self {
            Self::Hub(repository) if found.is_none() && !repository.is_offline => {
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

    pub fn lacks(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => format!("the folder {} has no {name}", folder.display()),
            Self::Hub(Repository { id, is_offline: true, .. }) => {
                format!("{name} of `{id}` is not in the cache, and HF_HUB_OFFLINE is set")
            }
            Self::Hub(Repository { id, .. }) => {
                format!("`{id}` is no folder, and the hub has no {name} for it; check the name")
            }
        }
    }
}
