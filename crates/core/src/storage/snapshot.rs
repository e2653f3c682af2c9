//! Private copies of checkpoints, made before a save that may overwrite them.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use super::file::{SourceFile, fill};
use super::store::create_spill_file;

const PIECE: u64 = 4 << 20;

/// Copies the file to one without a name.
pub(super) fn snapshot(
    original: &File,
    source: &SourceFile,
    spill_folder: &Path,
) -> io::Result<File> {
    if let Ok(clone) = reflink(original, &source.path) {
        return Ok(clone);
    }
    let mut copy = create_spill_file(spill_folder, source.len())?;
    // By offset, since on Windows each read of another thread moves the file's cursor.
    let mut buffer = vec![0; PIECE as usize];
    for offset in (0..source.len()).step_by(PIECE as usize) {
        let len = PIECE.min(source.len() - offset) as usize;
        fill(original, offset, &mut buffer[..len], len)?;
        copy.write_all(&buffer[..len])?;
    }
    Ok(copy)
}

/// Takes no time and no space, on file systems such as Btrfs and XFS.
#[cfg(target_os = "linux")]
fn reflink(original: &File, path: &Path) -> io::Result<File> {
    let clone = tempfile::tempfile_in(path.canonicalize()?.parent().unwrap_or(path))?;
    rustix::fs::ioctl_ficlone(&clone, original)?;
    Ok(clone)
}

#[cfg(not(target_os = "linux"))]
fn reflink(_: &File, _: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
