//! Requests to the hub: redirects, tokens, refusals and retries.

use std::io::Read;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use reqwest::blocking::Response;
use reqwest::{Method, StatusCode, Url, redirect};
use serde::Deserialize;

use crate::name::{is_name, is_relative};
use crate::settings::Settings;

const MAX_REDIRECTS: usize = 8;
/// Failures in a row, with no progress between them.
const MAX_FAILURES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(300);
const MAX_REASON: u64 = 500;
const MAX_LISTING_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{0}. Check the network and try again, or name the model's folder")]
pub struct Unreachable(String);

pub enum Failure {
    /// Another try may succeed, after the pause that the server has asked for.
    Transient {
        cause: String,
        pause: Option<Duration>,
        made_progress: bool,
    },
    Fatal(anyhow::Error),
}

impl Failure {
    pub fn transient(cause: impl Into<anyhow::Error>) -> Self {
        Self::Transient { cause: format!("{:#}", cause.into()), pause: None, made_progress: false }
    }
}

pub fn retrying<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut failures = 0;
    loop {
        let (cause, pause, made_progress) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Transient { cause, pause, made_progress }) => {
                (cause, pause, made_progress)
            }
        };
        failures = if made_progress { 1 } else { failures + 1 };
        if failures == MAX_FAILURES {
            return Err(Unreachable(cause).into());
        }
        let pause = pause.unwrap_or(FIRST_PAUSE * (1 << (failures - 1))).min(MAX_PAUSE);
        tracing::info!("Trying again in {pause:.1?}: {cause}");
        thread::sleep(pause);
    }
}

pub struct RemoteFile {
    pub commit: String,
    pub etag: Option<String>,
    pub size: Option<u64>,
}

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub enum Answer {
    File(RemoteFile),
    /// It `is_certain` if the server says that the commit exists and the file does not.
    NotFound {
        is_certain: bool,
        commit: Option<String>,
    },
}

pub struct Client {
    http: reqwest::blocking::Client,
    pub settings: Settings,
    id: String,
}

impl Client {
    pub fn new(settings: Settings, id: &str) -> Result<Self> {
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("burn-offload/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .timeout(settings.read_timeout);
        Ok(Self { http: http.build()?, settings, id: id.to_owned() })
    }

    pub fn describe(&self, revision: &str, name: &str) -> Result<Answer> {
        retrying(|| {
            let replies = self.send(Method::HEAD, self.url_of(revision, name), None)?;
            let first = |key| replies.iter().find_map(|reply| header(reply, key));
            let commit = first("x-repo-commit").filter(|it| is_name(it)).map(str::to_owned);
            let last = &replies[replies.len() - 1];
            if last.status() == StatusCode::NOT_FOUND {
                let is_certain = header(last, "x-error-code") == Some("EntryNotFound");
                return Ok(Answer::NotFound { is_certain, commit });
            }
            if !last.status().is_redirection() && !last.status().is_success() {
                // Only the answer to a GET has a body to give the reason in.
                let is_mute =
                    header(last, "x-error-message").is_none() && is_refusal(last.status());
                let retry = is_mute.then(|| self.get(revision, name, 0, None).err()).flatten();
                let last = replies.into_iter().next_back().expect("there is a reply");
                return Err(retry.unwrap_or_else(|| self.failure(last)));
            }
            let of_body = |key| header(last, key).filter(|_| last.status().is_success());
            let etag = first("x-linked-etag").or(of_body("etag"));
            let stranger = || anyhow!("{} does not answer as a hub does", self.settings.endpoint);
            Ok(Answer::File(RemoteFile {
                commit: commit.ok_or_else(|| Failure::transient(stranger()))?,
                etag: etag.map(|it| it.trim_start_matches("W/").trim_matches('"').to_lowercase()),
                size: first("x-linked-size")
                    .or(of_body("content-length"))
                    .and_then(|it| it.parse().ok()),
            }))
        })
    }

    pub fn list(&self, revision: &str) -> Result<Listing, Failure> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let path =
            ["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]);
        let reply = self.send(Method::GET, self.url(path), None)?.pop().expect("there is a reply");
        if !reply.status().is_success() {
            return Err(self.failure(reply));
        }
        let mut body = Vec::new();
        reply.take(MAX_LISTING_BYTES).read_to_end(&mut body).map_err(Failure::transient)?;
        let info = serde_json::from_slice(&body).ok().filter(|it: &Info| is_name(&it.sha));
        let stranger = || {
            anyhow!("{} does not list files as a hub does; name the file", self.settings.endpoint)
        };
        let Info { sha, siblings } = info.ok_or_else(|| Failure::Fatal(stranger()))?;
        let files = siblings.into_iter().map(|it| it.rfilename).filter(|it| is_relative(it));
        Ok(Listing { commit: sha, files: files.collect() })
    }

    /// Asks for the bytes from `start` to `end`, or to the last. The reply is a success, or says
    /// that there are none.
    pub fn get(
        &self,
        revision: &str,
        name: &str,
        start: u64,
        end: Option<u64>,
    ) -> Result<Response, Failure> {
        let last = end.map(|end| (end - 1).to_string());
        let range = (start > 0 || last.is_some())
            .then(|| format!("bytes={start}-{}", last.unwrap_or_default()));
        let mut replies = self.send(Method::GET, self.url_of(revision, name), range.as_deref())?;
        let reply = replies.pop().expect("there is a reply");
        match reply.status().is_success() || reply.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            true => Ok(reply),
            false => Err(self.failure(reply)),
        }
    }

    fn url_of(&self, revision: &str, name: &str) -> Url {
        self.url(self.id.split('/').chain(["resolve", revision]).chain(name.split('/')))
    }

    fn url<'a>(&self, path: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.settings.endpoint.clone();
        url.path_segments_mut().expect("it has a host").pop_if_empty().extend(path);
        url
    }

    /// Follows redirects, and returns every reply on the way. A HEAD that has learned the commit
    /// stops at a redirect to another host.
    fn send(
        &self,
        method: Method,
        mut url: Url,
        range: Option<&str>,
    ) -> Result<Vec<Response>, Failure> {
        let Settings { endpoint, token, head_timeout, .. } = &self.settings;
        let is_hub = |url: &Url| url.origin() == endpoint.origin();
        let mut replies = Vec::new();
        while replies.len() <= MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            request = request.header("accept-encoding", "identity");
            if let Some(token) = token.as_ref().filter(|_| is_hub(&url)) {
                request = request.bearer_auth(token);
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            if method == Method::HEAD {
                request = request.timeout(*head_timeout);
            }
            // A CDN's address has a signature in it, which should stay out of logs.
            let reply = request.send().map_err(|error| Failure::transient(error.without_url()))?;
            let location = header(&reply, "location").filter(|_| reply.status().is_redirection());
            let next = location.and_then(|location| url.join(location).ok());
            let is_described = method == Method::HEAD && header(&reply, "x-repo-commit").is_some();
            replies.push(reply);
            match next.filter(|next| is_hub(next) || !is_described) {
                Some(next) => url = next,
                None => return Ok(replies),
            }
        }
        Err(Failure::Fatal(anyhow!("{endpoint} redirects without end")))
    }

    fn failure(&self, reply: Response) -> Failure {
        let status = reply.status();
        let pause = header(&reply, "retry-after").and_then(|it| it.parse().ok());
        let reason = header(&reply, "x-error-message").map(str::to_owned).unwrap_or_else(|| {
            let mut body = Vec::new();
            let _ = reply.take(MAX_REASON).read_to_end(&mut body);
            String::from_utf8_lossy(&body).split_whitespace().collect::<Vec<_>>().join(" ")
        });
        let cause = format!("the hub says {status}: {reason}");
        let cause = cause.trim_end_matches([':', '.', ' ']).to_owned();
        if status.is_server_error() || [408, 429].contains(&status.as_u16()) {
            let pause = pause.map(Duration::from_secs);
            return Failure::Transient { cause, pause, made_progress: false };
        }
        if !is_refusal(status) {
            return Failure::Fatal(anyhow!(cause));
        }
        let page = format!("{}/{}", self.settings.endpoint.as_str().trim_end_matches('/'), self.id);
        Failure::Fatal(anyhow!(
            "{cause}. Check the name. If the model is gated or private, ask for access at {page} \
             and set HF_TOKEN"
        ))
    }
}

fn is_refusal(status: StatusCode) -> bool {
    [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status)
}

pub fn header<'a>(reply: &'a Response, name: &str) -> Option<&'a str> {
    str::from_utf8(reply.headers().get(name)?.as_bytes()).ok()
}
