//! From what a user calls a model to its files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::gguf_tags::{self, DEFAULT_TAG};
use crate::name::{HubName, Part, is_weights};
use crate::repository::Repository;
use crate::{Fetch, Files, HubOptions};

pub enum Location {
    Folder(Files),
    File(WeightsFile),
}

/// A GGUF or safetensors file. For a split GGUF set it stands for every part.
pub enum WeightsFile {
    Local(PathBuf),
    Hub(Box<Repository>, String),
}

impl Location {
    /// Takes a path, or else `owner/repo`, `owner/repo:TAG` or `owner/repo/file`, each perhaps with
    /// `@revision`. A file's address on the hub will do too.
    pub fn of(model: &Path, options: &HubOptions) -> Result<Self> {
        let text = model.to_string_lossy();
        let has_local_folder = model.parent().is_some_and(Path::is_dir);
        let is_mistyped_file =
            |name: &HubName| is_weights(&text) && (name.part.is_none() || has_local_folder);
        let name = HubName::parse(&text).filter(|name| !model.exists() && !is_mistyped_file(name));
        let Some(name) = name else {
            ensure!(
                model.exists() || is_weights(&text),
                "`{text}` is neither a file, a folder nor a hub id such as `owner/name`"
            );
            ensure!(
                options.revision.is_none(),
                "`{text}` is on this machine and has no revisions; drop the revision"
            );
            return Ok(match model.is_dir() {
                true => Self::Folder(Files::Folder(model.to_owned())),
                false => Self::File(WeightsFile::Local(model.to_owned())),
            });
        };
        let repository = Box::new(Repository::open(&name, options)?);
        let file = match name.part {
            None => return Ok(Self::Folder(Files::Hub(repository))),
            Some(Part::File(file)) => file,
            Some(Part::Tag(tag)) => {
                tagged(&repository, &tag).with_context(|| format!("cannot use `{}`", name.id))?
            }
        };
        Ok(Self::File(WeightsFile::Hub(repository, file)))
    }

    /// A repository that has GGUF files in place of a model's folder stands for its only one, or
    /// else for its `Q4_K_M`.
    pub fn or_default_gguf(self) -> Result<Self> {
        let Self::Folder(Files::Hub(repository)) = self else { return Ok(self) };
        let file =
            default_gguf(&repository).with_context(|| format!("cannot use `{}`", repository.id))?;
        Ok(match file {
            Some(file) => Self::File(WeightsFile::Hub(repository, file)),
            None => Self::Folder(Files::Hub(repository)),
        })
    }
}

impl WeightsFile {
    /// The path to give `Checkpoint::open`. A file of headers lasts only as long as `self`.
    pub fn fetch(&self, fetch: Fetch) -> Result<PathBuf> {
        let (repository, file) = match self {
            Self::Local(path) => return Ok(path.clone()),
            Self::Hub(repository, file) => (repository, file),
        };
        let parts = gguf_tags::parts_of(file);
        if !self.is_local()
            && let Some(headers) = repository.fetch_headers(&parts[0], &parts, fetch)?
        {
            return Ok(headers);
        }
        let fetch = |part: &String| {
            let path = repository
                .cached(part)
                .map_or_else(|| repository.download(part), |it| Ok(Some(it)));
            path?.with_context(|| repository.lacks(part))
        };
        Ok(parts.iter().map(fetch).collect::<Result<Vec<_>>>()?.remove(0))
    }

    /// Whether all of it is on this machine.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Local(_) => true,
            Self::Hub(repository, file) => {
                gguf_tags::parts_of(file).iter().all(|part| repository.cached(part).is_some())
            }
        }
    }
}

/// The cache is looked at first, so that a second run needs no network.
fn tagged(repository: &Repository, tag: &str) -> Result<String> {
    let cached = repository.cached_names();
    let cached = gguf_tags::models(&cached);
    if let [only] = gguf_tags::ending_in(&cached, tag)[..] {
        return Ok(only.to_owned());
    }
    match repository.list() {
        Ok(listing) => {
            let file = gguf_tags::pick(&gguf_tags::models(&listing.files), tag)?;
            repository.move_to(&listing.commit)?;
            Ok(file.to_owned())
        }
        Err(error) => gguf_tags::pick(&cached, tag).map(str::to_owned).or(Err(error)),
    }
}

fn default_gguf(repository: &Repository) -> Result<Option<String>> {
    const OF_A_FOLDER: [&str; 2] = ["config.json", "tokenizer.json"];
    let is_cached = |name: &str| repository.cached(name).is_some();
    if OF_A_FOLDER.into_iter().all(is_cached) || is_cached("model_index.json") {
        return Ok(None);
    }
    let cached = repository.cached_names();
    let cached = gguf_tags::models(&cached);
    if let [only] = gguf_tags::ending_in(&cached, DEFAULT_TAG)[..] {
        return Ok(Some(only.to_owned()));
    }
    // Without a listing, the folder's own files give the better error.
    let Ok(listing) = repository.list_once() else {
        return Ok(cached.first().filter(|_| cached.len() == 1).map(|&it| it.to_owned()));
    };
    let has = |name: &str| listing.files.iter().any(|it| it == name);
    let has_safetensors = listing.files.iter().any(|it| it.ends_with(".safetensors"));
    let models = gguf_tags::models(&listing.files);
    let file = match models[..] {
        _ if has_safetensors && (has("config.json") || has("model_index.json")) => return Ok(None),
        [] => return Ok(None),
        [only] => only,
        _ => match gguf_tags::pick(&models, DEFAULT_TAG) {
            Ok(file) => file,
            Err(cause) => bail!("{cause}. Add a quantization to the name, as in `owner/repo:Q8_0`"),
        },
    };
    repository.move_to(&listing.commit)?;
    Ok(Some(file.to_owned()))
}
