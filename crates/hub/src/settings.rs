//! The environment variables of `huggingface_hub`.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use reqwest::Url;

pub struct Settings {
    pub endpoint: Url,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub is_offline: bool,
    /// How long to wait for a file's description, and for the next bytes of the file.
    pub head_timeout: Duration,
    pub read_timeout: Duration,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let home = path("HF_HOME").or_else(|| {
            let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"));
        let saved_token = || fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        let token = text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let endpoint = text("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let url = Url::parse(&endpoint).ok().filter(|url| url.has_host());
        Ok(Self {
            endpoint: url
                .with_context(|| format!("HF_ENDPOINT is `{endpoint}`, which is no URL"))?,
            token: token.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()),
            cache: cache.context("there is no home folder for downloads; set HF_HOME")?,
            is_offline: is_on("HF_HUB_OFFLINE"),
            head_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 20)?,
            read_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 120)?,
        })
    }
}

/// Whether the user wants to see the progress of downloads.
pub fn shows_progress() -> bool {
    !is_on("HF_HUB_DISABLE_PROGRESS_BARS")
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// With `~` and variables expanded, as no shell has done that for a Dockerfile or a `.env` file.
fn path(name: &str) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(&text(name)?, home, text).as_ref().into())
}

fn seconds(name: &str, default: u32) -> Result<Duration> {
    let seconds = text(name).map_or(Ok(default), |value| value.parse());
    Ok(Duration::from_secs(
        seconds.with_context(|| format!("{name} must be whole seconds"))?.into(),
    ))
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
