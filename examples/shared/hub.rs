//! Downloads from the Hugging Face hub, into the cache that its other clients use too.
//!
//! The `hf-hub` crate wants a file's commit in the answer to a ranged GET, which mirrors give
//! only to a HEAD request.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;
use ureq::{AgentBuilder, RedirectAuthHeaders, Request};

const MOST_REDIRECTS: u32 = 5;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Repository {
    pub id: String,
    pub is_offline: bool,
    endpoint: String,
    token: Option<String>,
    cache: PathBuf,
}

impl Repository {
    /// Returns nothing if `id` cannot be a hub id.
    pub fn named(id: &str) -> Result<Option<Self>> {
        if id.split('/').count() > 2 || !id.split('/').all(is_name) {
            return Ok(None);
        }
        let home = setting("HF_HOME").map(PathBuf::from).or_else(|| {
            let caches = setting("XDG_CACHE_HOME").map(PathBuf::from);
            Some(caches.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("huggingface"))
        });
        let home = home.context("there is no home folder for downloads; set HF_HOME")?;
        let cache = setting("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from);
        let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        Ok(Some(Self {
            id: id.to_owned(),
            is_offline: is_on("HF_HUB_OFFLINE"),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: setting("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok()),
            cache: cache.join(format!("models--{}", id.replace('/', "--"))),
        }))
    }

    pub fn cached(&self, name: &str) -> Option<PathBuf> {
        let path = self.cache.join("snapshots").join(self.cached_commit()?).join(name);
        path.is_file().then_some(path)
    }

    /// Returns nothing if the repository has no such file.
    pub fn download(&self, name: &str) -> Result<Option<PathBuf>> {
        match self.fetch(name) {
            Ok(path) => Ok(Some(path)),
            Err(error) => match error.downcast_ref() {
                Some(ureq::Error::Status(404, _)) => Ok(None),
                Some(ureq::Error::Status(401 | 403, _)) => {
                    bail!("the hub refuses `{}`; check the name, or set HF_TOKEN", self.id)
                }
                _ => bail!(
                    "could not fetch {name} of `{}` into {} ({error}). Check the network, or pass \
                     a folder as --model",
                    self.id,
                    self.cache.display()
                ),
            },
        }
    }

    fn fetch(&self, name: &str) -> Result<PathBuf> {
        // Staying with the cached commit keeps a model's files from being of mixed ages.
        let commit = self.cached_commit().map_or_else(|| self.latest_commit(name), Ok)?;
        let url = format!("{}/{}/resolve/{commit}/{name}", self.endpoint, self.id);
        let response = self.request("GET", &url, MOST_REDIRECTS).call()?;

        let length = response.header("content-length").and_then(|it| it.parse().ok());
        let bar = match length.filter(|_| !is_on("HF_HUB_DISABLE_PROGRESS_BARS")) {
            Some(length) => ProgressBar::new(length).with_message(name.to_owned()),
            None => ProgressBar::hidden(),
        };
        bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?);
        eprintln!("Fetching {name}");
        let snapshot = self.cache.join("snapshots").join(&commit);
        fs::create_dir_all(&snapshot)?;
        // A download that is cut short never gets the file's name.
        let mut partial = NamedTempFile::new_in(&snapshot)?;
        io::copy(&mut bar.wrap_read(response.into_reader()), &mut partial)?;
        partial.persist(snapshot.join(name))?;
        if self.cached_commit().is_none() {
            fs::create_dir_all(self.cache.join("refs"))?;
            fs::write(self.cache.join("refs/main"), &commit)?;
        }
        Ok(snapshot.join(name))
    }

    fn cached_commit(&self) -> Option<String> {
        fs::read_to_string(self.cache.join("refs/main")).ok().filter(|commit| is_name(commit))
    }

    fn latest_commit(&self, name: &str) -> Result<String> {
        let mut path = format!("/{}/resolve/main/{name}", self.id);
        for _ in 0..MOST_REDIRECTS {
            let response = self.request("HEAD", &format!("{}{path}", self.endpoint), 0).call()?;
            match (response.header("x-repo-commit"), response.header("location")) {
                (Some(commit), _) if is_name(commit) => return Ok(commit.to_owned()),
                // The repository has been renamed.
                (None, Some(location)) if location.starts_with('/') => path = location.to_owned(),
                _ => break,
            }
        }
        bail!("{} does not answer as a hub does", self.endpoint)
    }

    fn request(&self, method: &str, url: &str, redirects: u32) -> Request {
        let agent = AgentBuilder::new()
            .try_proxy_from_env(true)
            .redirects(redirects)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_read(PATIENCE);
        let request = agent.build().request(method, url);
        match &self.token {
            Some(token) => request.set("authorization", &format!("Bearer {}", token.trim())),
            None => request,
        }
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
