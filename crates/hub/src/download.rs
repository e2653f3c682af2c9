//! Brings one file into the cache. It gets its name only once it is whole and verified.
//!
//! Until then it is `blobs/<hash>.incomplete`, which the next try resumes, in this run or a later
//! one, and in Python too.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use reqwest::StatusCode;

use crate::cache::Cache;
use crate::client::{Client, Failure, RemoteFile, header, retrying};
use crate::{Cancelled, Download, OnDownload, verify};

pub fn fetch(
    client: &Client,
    cache: &Cache,
    name: &str,
    remote: &RemoteFile,
    on_download: Option<&OnDownload>,
) -> Result<PathBuf> {
    let commit = &remote.commit;
    let cannot_write = || format!("cannot write to {}; set HF_HOME", cache.folder.display());
    let by_name = || format!("{commit}-{}", name.replace('/', "--"));
    let blob = verify::hash_of(remote).map_or_else(by_name, str::to_owned);
    let (path, _lock) = cache.lock_blob(&blob).with_context(cannot_write)?;
    if verify::all(&path, name, remote).is_err() {
        tracing::info!("Fetching {name}");
        let partial = path.with_file_name(format!("{blob}.incomplete"));
        let mut transfer = Transfer { client, name, remote, path: &partial, on_download, most: 0 };
        retrying(|| transfer.attempt())?;
        fs::rename(&partial, &path).with_context(cannot_write)?;
    }
    cache.publish(&blob, commit, name).with_context(cannot_write)
}

struct Transfer<'a> {
    client: &'a Client,
    name: &'a str,
    remote: &'a RemoteFile,
    path: &'a Path,
    on_download: Option<&'a OnDownload>,
    /// The furthest that any attempt has come.
    most: u64,
}

impl Transfer<'_> {
    fn attempt(&mut self) -> Result<(), Failure> {
        let had = self.path.metadata().map_or(0, |metadata| metadata.len());
        if had == 0 || self.remote.size.is_none_or(|size| had < size) {
            self.receive(had)?;
        }
        verify::all(self.path, self.name, self.remote).map_err(|cause| self.start_over(cause))
    }

    fn receive(&mut self, had: u64) -> Result<(), Failure> {
        let mut reply = self.client.get(&self.remote.commit, self.name, had, None)?;
        let range = header(&reply, "content-range").unwrap_or_default();
        let mut done = match reply.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {had}-")) => had,
            status => return Err(self.start_over(anyhow!("the hub cannot resume it ({status})"))),
        };
        // An error page must not replace what has come so far.
        if let Some((coming, size)) = reply.content_length().zip(self.remote.size)
            && done + coming != size
        {
            let cause = anyhow!("the reply has {} bytes, and the file {size}", done + coming);
            return Err(Failure::transient(cause));
        }

        let cannot_write = |error| {
            Failure::Fatal(anyhow!(
                "cannot write {} ({error}); free some space, or set HF_HOME",
                self.path.display()
            ))
        };
        let file = match done {
            0 => File::create(self.path),
            _ => File::options().append(true).open(self.path),
        };
        let mut file = file.map_err(cannot_write)?;
        let mut buffer = vec![0; 1 << 20];
        let cause = loop {
            let progress = Download { file: self.name, done, total: self.remote.size };
            if self.on_download.is_some_and(|report| report(progress).is_break()) {
                return Err(Failure::Fatal(Cancelled.into()));
            }
            match reply.read(&mut buffer) {
                Ok(0) if self.remote.size.is_some_and(|size| done < size) => {
                    break "it ended".into();
                }
                Ok(0) => return file.sync_all().map_err(cannot_write),
                Ok(count) => {
                    file.write_all(&buffer[..count]).map_err(cannot_write)?;
                    done += count as u64;
                }
                Err(error) => break error.to_string(),
            }
        };
        let made_progress = done > self.most;
        self.most = self.most.max(done);
        let cause = format!("the reply broke off after {done} bytes: {cause}");
        Err(Failure::Transient { cause, pause: None, made_progress })
    }

    fn start_over(&self, cause: anyhow::Error) -> Failure {
        match fs::remove_file(self.path) {
            Err(error) if self.path.exists() => Failure::Fatal(error.into()),
            _ => Failure::transient(cause),
        }
    }
}
