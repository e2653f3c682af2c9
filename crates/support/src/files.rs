//! Finds a model's files, in a folder or on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::hub::{Repository, Superseded};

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
