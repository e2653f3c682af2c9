//! Private copies of checkpoints, made before a save that may overwrite them.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::file::SourceFile;
use super::store::create_spill_file;
use super::{Host, HostWeight};

/// Knows which of a model's weights are read from checkpoints. It keeps none of them alive.
pub struct SaveGuard {
    /// Each file that is not known to be safe, with the weights that are read from it.
    files: Mutex<Vec<Readers>>,
    spill_folder: PathBuf,
}

struct Readers {
    file: Weak<SourceFile>,
    weights: Vec<Weak<HostWeight>>,
    has_warned: bool,
}

impl SaveGuard {
    /// Absent if no weight is read from a checkpoint.
    pub fn of(weights: &[Arc<HostWeight>], host: &Host) -> Option<Self> {
        let mut files = std::collections::HashMap::new();
        for weight in weights {
            let sources = weight.extents().iter().flat_map(|extent| extent.region.files());
            for source in sources.filter(|source| !source.is_spill()) {
                let file = Arc::downgrade(source);
                let new = Readers { file, weights: Vec::new(), has_warned: false };
                let readers = files.entry(Arc::as_ptr(source)).or_insert(new);
                readers.weights.push(Arc::downgrade(weight));
            }
        }
        (!files.is_empty()).then(|| Self {
            files: Mutex::new(files.into_values().collect()),
            spill_folder: host.spill_folder(),
        })
    }

    /// Where there is no room it warns, once, and tries again at the next call.
    pub fn before_save(&self) {
        self.files.lock().retain_mut(|Readers { file, weights, has_warned }| {
            let is_needed = weights.iter().any(|weight| weight.strong_count() > 0);
            let Some(file) = file.upgrade().filter(|_| is_needed) else { return false };
            let copy = |original: &File| snapshot(original, &file, &self.spill_folder);
            let Err(error) = file.move_to_snapshot(copy) else { return false };
            if !std::mem::replace(has_warned, true) {
                tracing::warn!(
                    "could not copy {} to {} ({error}). Saving over that checkpoint would lose \
                     its weights: save to another path, or use `Offload::export`",
                    file.path.display(),
                    self.spill_folder.display()
                );
            }
            true
        });
    }
}

/// A file without a name, with the same bytes at the same offsets.
fn snapshot(mut original: &File, source: &SourceFile, spill_folder: &Path) -> io::Result<File> {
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
