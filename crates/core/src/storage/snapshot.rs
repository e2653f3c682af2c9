//! Private copies of checkpoints, made before a save that may overwrite them.

use std::fs::File;
use std::io;
use std::path::Path;

use super::file::SourceFile;
use super::store::create_spill_file;

/// Copies the file to one without a name.
pub(super) fn snapshot(
    mut original: &File,
    source: &SourceFile,
    spill_folder: &Path,
) -> io::Result<File> {
    if let Ok(clone) = reflink(original, &source.path) {
        return Ok(clone);
    }
    let mut copy = create_spill_file(spill_folder, source.len())?;
    io::Seek::rewind(&mut original)?;
    io::copy(&mut original, &mut copy)?;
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
