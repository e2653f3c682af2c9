//! Fetches only the headers of weights, into sparse files of the right size. `Checkpoint::open` can
//! then check and describe a model before it is downloaded.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use burn_offload_core::storage::Checkpoint;
use reqwest::StatusCode;

use crate::client::{Client, Failure, RemoteFile, retrying};

/// GGUF does not say how long its header is, so ever longer starts are tried, up to its limit.
const LENGTHS: [u64; 8] = [1 << 14, 1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24, 1 << 26, 1 << 28];

/// Writes the `parts` into `folder`, with enough of each for `main` to open. If that never happens,
/// opening it gives the reason.
pub(crate) fn fetch(
    client: &Client,
    folder: &Path,
    main: &str,
    parts: &[(&String, RemoteFile)],
) -> Result<PathBuf> {
    let (main, mut start) = (folder.join(main), 0);
    for end in LENGTHS {
        for (name, remote) in parts {
            let size = remote.size.with_context(|| format!("the hub gives no size for {name}"))?;
            let bytes = retrying(|| read(client, name, remote, start.min(size), end.min(size)))?;
            write(&folder.join(name), start, &bytes, size)
                .with_context(|| format!("cannot write to {}", folder.display()))?;
        }
        if Checkpoint::open(&main).is_ok() {
            break;
        }
        start = end;
    }
    Ok(main)
}

fn read(
    client: &Client,
    name: &str,
    remote: &RemoteFile,
    start: u64,
    end: u64,
) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    if start < end {
        let mut reply = client.get(&remote.commit, name, start, Some(end))?;
        // A server may ignore the range, and send the whole file.
        let unwanted = if reply.status() == StatusCode::OK { start } else { 0 };
        io::copy(&mut (&mut reply).take(unwanted), &mut io::sink()).map_err(Failure::transient)?;
        reply.take(end - start).read_to_end(&mut bytes).map_err(Failure::transient)?;
    }
    match bytes.len() as u64 == end - start {
        true => Ok(bytes),
        false => Err(Failure::transient(anyhow!("the reply for {name} broke off"))),
    }
}

fn write(path: &Path, start: u64, mut bytes: &[u8], size: u64) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::options().create(true).truncate(false).write(true).open(path)?;
    file.set_len(size)?;
    file.seek(SeekFrom::Start(start))?;
    io::copy(&mut bytes, &mut file).map(drop)
}
