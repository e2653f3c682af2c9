//! Checks that a download is the file that was asked for.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn_offload_core::storage::Checkpoint;
use serde::de::IgnoredAny;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::client::RemoteFile;
use crate::name::is_weights;

/// The hub's ETag is the SHA-256 of a large file, and Git's id for any other.
const SHA256_DIGITS: usize = 64;
const GIT_ID_DIGITS: usize = 40;

pub fn hash_of(remote: &RemoteFile) -> Option<&str> {
    let is_hash = |etag: &&str| {
        [SHA256_DIGITS, GIT_ID_DIGITS].contains(&etag.len())
            && etag.bytes().all(|it| it.is_ascii_hexdigit())
    };
    remote.etag.as_deref().filter(is_hash)
}

pub fn all(path: &Path, name: &str, remote: &RemoteFile) -> Result<()> {
    let len = path.metadata()?.len();
    let size = remote.size.unwrap_or(len);
    ensure!(len == size, "the reply has {len} bytes, and the file {size}");
    let Some(expected) = hash_of(remote) else { return form(path, name) };
    let found = match expected.len() {
        SHA256_DIGITS => digest(Sha256::new(), path)?,
        _ => digest(Sha1::new_with_prefix(format!("blob {len}\0")), path)?,
    };
    ensure!(found == expected, "the reply's hash is {found}, and the file's {expected}");
    Ok(())
}

/// Catches an empty or cut file, and a web page, without reading the weights.
pub fn form(path: &Path, name: &str) -> Result<()> {
    // One part of a split set cannot be opened without the others.
    if name.to_lowercase().ends_with(".gguf") {
        let mut magic = [0; 4];
        File::open(path)?.read_exact(&mut magic)?;
        ensure!(magic == *b"GGUF", "the reply is not GGUF");
        return Ok(());
    }
    if is_weights(name) {
        return Ok(Checkpoint::open(path).map(drop)?);
    }
    let text = fs::read_to_string(path)?;
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let start = text.chars().take(16).collect::<String>().to_lowercase();
    ensure!(!text.is_empty(), "the reply is empty");
    ensure!(
        !start.starts_with("<!doctype") && !start.starts_with("<html"),
        "the reply is a web page"
    );
    if name.ends_with(".json") {
        serde_json::from_str::<IgnoredAny>(text).context("the reply is not JSON")?;
    }
    Ok(())
}

fn digest(mut hasher: impl Digest + Write, path: &Path) -> io::Result<String> {
    io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(path)?), &mut hasher)?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
