//! One revision of a repository on the hub, with its part of the cache.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::cache::Cache;
use crate::client::{Answer, Client, Listing, RemoteFile, Unreachable, retrying};
use crate::name::HubName;
use crate::settings::Settings;
use crate::{Fetch, HubOptions, OnDownload, Superseded, download, headers, verify};

/// A download of more bytes than this is long enough to be worth a check of its headers first.
const LARGE_DOWNLOAD: u64 = 256 << 20;

pub struct Repository {
    pub(crate) id: String,
    revision: String,
    client: Client,
    cache: Cache,
    on_download: Option<OnDownload>,
    has_answered: Cell<bool>,
    is_down: Cell<bool>,
    /// The folders of the headers that have been fetched, by their main file. They are deleted with
    /// this.
    headers: RefCell<HashMap<String, TempDir>>,
}

impl Repository {
    pub(crate) fn open(name: &HubName, options: &HubOptions) -> Result<Self> {
        let (settings, revision) =
            (Settings::from_environment()?, name.revision(options.revision.as_deref())?);
        Ok(Self {
            id: name.id.clone(),
            cache: Cache::new(&settings.cache, &name.id, &revision),
            client: Client::new(settings, &name.id)?,
            revision,
            on_download: options.on_download.clone(),
            has_answered: false.into(),
            is_down: false.into(),
            headers: RefCell::default(),
        })
    }

    /// An older client may have cached an error page under this name, which does not count.
    pub(crate) fn cached(&self, name: &str) -> Option<PathBuf> {
        let path = self.cache.file(&self.cache.commit()?, name);
        // Offline, the reader of a damaged file gives the better message.
        (path.is_file() && (self.is_offline() || verify::form(&path, name).is_ok())).then_some(path)
    }

    /// For a file that a model can do without. A cached model stays usable while the hub is down.
    pub(crate) fn download_if_any(&self, name: &str) -> Result<Option<PathBuf>> {
        let commit = self.cache.commit();
        if self.is_down.get() || commit.as_ref().is_some_and(|it| self.cache.is_absent(it, name)) {
            return Ok(None);
        }
        self.download(name).or_else(|error| {
            if commit.is_none() || self.has_answered.get() || !error.is::<Unreachable>() {
                return Err(error);
            }
            tracing::warn!("{error:#}. Going on with the cached files alone.");
            self.is_down.set(true);
            Ok(None)
        })
    }

    /// Returns `None` if the repository has no such file.
    pub(crate) fn download(&self, name: &str) -> Result<Option<PathBuf>> {
        if self.is_offline() {
            return Ok(None);
        }
        self.fetch(name).with_context(|| format!("could not fetch {name} of `{}`", self.id))
    }

    /// The names of the files that the cache has.
    pub(crate) fn cached_names(&self) -> Vec<String> {
        self.cache.commit().map(|commit| self.cache.names(&commit)).unwrap_or_default()
    }

    /// The files that the revision has now.
    pub(crate) fn list(&self) -> Result<Listing> {
        ensure!(!self.is_offline(), "{}", self.lacks("the file"));
        retrying(|| self.client.list(&self.revision))
    }

    /// The same without retries, for a caller that can do without.
    pub(crate) fn list_once(&self) -> Result<Listing> {
        ensure!(!self.is_offline(), "HF_HUB_OFFLINE is set");
        self.client.list(&self.revision).ok().context("the hub gave no listing")
    }

    /// Leaves an older cached commit for this one. Files that have not changed are not fetched
    /// again.
    pub(crate) fn move_to(&self, commit: &str) -> Result<()> {
        if self.cache.commit().is_some_and(|cached| cached != commit) {
            self.cache.set_commit(commit)?;
        }
        Ok(())
    }

    /// Fetches the headers of those `parts` that exist, and returns the path of `main` among them.
    /// A `main` that is no part is an index, and must be cached. Returns `None` if there are no
    /// parts, or if `fetch` asks for them whole.
    pub(crate) fn fetch_headers(
        &self,
        main: &str,
        parts: &[String],
        fetch: Fetch,
    ) -> Result<Option<PathBuf>> {
        if fetch == Fetch::Whole || self.is_offline() {
            return Ok(None);
        }
        if let Some(folder) = self.headers.borrow().get(main) {
            return Ok(Some(folder.path().join(main)));
        }
        let mut found = Vec::new();
        for part in parts {
            found.extend(self.describe(part)?.map(|remote| (part, remote)));
        }
        let bytes: u64 = found.iter().filter_map(|(_, remote)| remote.size).sum();
        if found.is_empty() || (fetch == Fetch::HeadersIfLarge && bytes <= LARGE_DOWNLOAD) {
            return Ok(None);
        }
        let folder = tempfile::tempdir()?;
        // A config beside the weights may say how they are quantized.
        let config =
            format!("{}config.json", &main[..main.rfind('/').map_or(0, |slash| slash + 1)]);
        for name in [main, &config].into_iter().filter(|it| it.ends_with(".json")) {
            if let Some(cached) = self.cached(name) {
                let copy = folder.path().join(name);
                fs::create_dir_all(copy.parent().unwrap_or(&copy))?;
                fs::copy(cached, copy)?;
            }
        }
        let path = headers::fetch(&self.client, folder.path(), main, &found)
            .with_context(|| format!("could not fetch the header of {main} of `{}`", self.id))?;
        self.headers.borrow_mut().insert(main.to_owned(), folder);
        Ok(Some(path))
    }

    pub(crate) fn lacks(&self, name: &str) -> String {
        let Self { id, revision, .. } = self;
        match (self.is_offline(), &**revision) {
            (true, _) => format!("{name} of `{id}` is not in the cache, and HF_HUB_OFFLINE is set"),
            (_, "main") => {
                format!("`{id}` is no folder, and the hub has no {name} for it; check the name")
            }
            _ => format!(
                "the hub has no {name} for `{id}` at `{revision}`; check the name and the revision"
            ),
        }
    }

    fn is_offline(&self) -> bool {
        self.client.settings.is_offline
    }

    fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let Some(remote) = self.describe(name)? else { return Ok(None) };
        let path =
            download::fetch(&self.client, &self.cache, name, &remote, self.on_download.as_ref())?;
        if self.cache.commit().is_none() {
            self.cache.set_commit(&remote.commit)?;
        }
        Ok(Some(path))
    }

    fn describe(&self, name: &str) -> Result<Option<RemoteFile>> {
        // Staying with the cached commit keeps a model's files from being of mixed ages.
        let cached = self.cache.commit();
        let answer = self.client.describe(cached.as_deref().unwrap_or(&self.revision), name)?;
        self.has_answered.set(true);
        match (answer, cached) {
            (Answer::File(remote), None) => Ok(Some(remote)),
            (Answer::File(remote), Some(commit)) => Ok(Some(RemoteFile { commit, ..remote })),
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

    /// A mirror gives the same 404 for a file and for a commit that it lacks. To tell them apart,
    /// this asks which commit the revision has now.
    fn check_commit(&self, cached: &str, name: &str) -> Result<()> {
        let latest = match self.client.describe(&self.revision, name)? {
            Answer::File(remote) => Some(remote.commit),
            Answer::NotFound { commit, .. } => commit,
        };
        let Some(latest) = latest.filter(|latest| latest != cached) else { return Ok(()) };
        self.cache.set_commit(&latest)?;
        bail!(Superseded)
    }
}
