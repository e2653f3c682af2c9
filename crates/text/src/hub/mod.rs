//! Downloads from the Hugging Face hub, into the cache that its other clients use too.
//!
//! The `hf-hub` crate wants a file's commit in the answer to a ranged GET, which mirrors give
//! only to a HEAD request.

mod cache;
mod client;
mod download;
mod settings;
mod verify;

use std::cell::Cell;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use crate::note;
use cache::Cache;
use client::{Answer, Client, Unreachable};
use settings::Settings;

/// The cached commit has gone from the hub, so files that were read from it may be out of date.
#[derive(Debug, thiserror::Error)]
#[error("the model changed on the hub while it was being fetched; try again")]
pub struct Superseded;

pub struct Repository {
    pub id: String,
    pub is_offline: bool,
    client: Client,
    cache: Cache,
    has_answered: Cell<bool>,
    is_down: Cell<bool>,
}

impl Repository {
    /// Returns nothing if `id` cannot be a hub id.
    pub fn named(id: &str) -> Result<Option<Self>> {
        if id.split('/').count() > 2 || !id.split('/').all(is_name) {
            return Ok(None);
        }
        let settings = Settings::from_environment()?;
        Ok(Some(Self {
            id: id.to_owned(),
            is_offline: settings.is_offline,
            cache: Cache::new(&settings.cache, id),
            client: Client::new(settings, id)?,
            has_answered: false.into(),
            is_down: false.into(),
        }))
    }

    /// An older client may have cached an error page under this name, which does not count.
    pub fn cached(&self, name: &str) -> Option<PathBuf> {
        let path = self.cache.file(&self.cache.commit()?, name);
        // Offline, the reader of a damaged file gives the better message.
        (path.is_file() && (self.is_offline || verify::form(&path, name).is_ok())).then_some(path)
    }

    /// For a file that a model can do without. A cached model stays usable while the hub is down.
    pub fn download_if_any(&self, name: &str) -> Result<Option<PathBuf>> {
        let commit = self.cache.commit();
        if self.is_down.get() || commit.as_ref().is_some_and(|it| self.cache.is_absent(it, name)) {
            return Ok(None);
        }
        self.download(name).or_else(|error| {
            if commit.is_none() || self.has_answered.get() || !error.is::<Unreachable>() {
                return Err(error);
            }
            note!("warning: {error:#}. Going on with the cached files alone.");
            self.is_down.set(true);
            Ok(None)
        })
    }

    /// Returns nothing if the repository has no such file.
    pub fn download(&self, name: &str) -> Result<Option<PathBuf>> {
        if self.is_offline {
            return Ok(None);
        }
        self.fetch(name).with_context(|| format!("could not fetch {name} of `{}`", self.id))
    }

    fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        // Staying with the cached commit keeps a model's files from being of mixed ages.
        let cached = self.cache.commit();
        let answer = self.client.describe(cached.as_deref().unwrap_or("main"), name)?;
        self.has_answered.set(true);
        match (answer, cached) {
            (Answer::File(remote), cached) => {
                let commit = cached.as_ref().unwrap_or(&remote.commit);
                let path = download::fetch(&self.client, &self.cache, commit, name, &remote)?;
                if cached.is_none() {
                    self.cache.set_commit(commit)?;
                }
                Ok(Some(path))
            }
            (Answer::NotFound { is_certain, .. }, Some(cached)) => {
                if !is_certain {
                    self.check_commit(&cached, name)?;
                }
                self.cache.note_absent(&cached, name);
                Ok(None)
            }
            (Answer::NotFound { .. }, None) => Ok(None),
        }
    }

    /// A mirror answers alike for a file and for a commit that it lacks, so this asks about `main`.
    fn check_commit(&self, cached: &str, name: &str) -> Result<()> {
        let latest = match self.client.describe("main", name)? {
            Answer::File(remote) => Some(remote.commit),
            Answer::NotFound { commit, .. } => commit,
        };
        let Some(latest) = latest.filter(|latest| latest != cached) else { return Ok(()) };
        self.cache.set_commit(&latest)?;
        bail!(Superseded)
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
}
