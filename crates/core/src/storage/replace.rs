//! Writes a file so that a failure leaves the earlier one as it was.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

/// Writes a new file beside the one that `path` leads to, and renames it once it is whole. It gets
/// the earlier file's permissions. A device or a pipe is written directly.
pub fn replace_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    if path.metadata().is_ok_and(|it| !it.is_file()) {
        return write_to(&File::options().write(true).open(path)?, write);
    }
    replace_entry(&path.canonicalize().or_else(|_| std::path::absolute(path))?, write)
}

/// The same for the entry in the folder: a symbolic link is replaced, and not followed.
pub(super) fn replace_entry(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    #[cfg_attr(not(unix), expect(unused_mut))]
    let mut builder = tempfile::Builder::new();
    let earlier = path.metadata().ok().map(|it| it.permissions());
    // As for any new file, the umask narrows this.
    #[cfg(unix)]
    if earlier.is_none() {
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    }
    let draft = builder.tempfile_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
    write_to(draft.as_file(), write)?;
    earlier.into_iter().try_for_each(|it| draft.as_file().set_permissions(it))?;
    draft.as_file().sync_all()?;
    // On Windows, `persist` cannot replace a file that is open, as a checkpoint in use is.
    let (_, draft) = draft.keep()?;
    fs::rename(&draft, path).inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn write_to(file: &File, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut file = BufWriter::new(file);
    write(&mut file).and_then(|()| file.flush())
}
