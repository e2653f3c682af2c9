//! A file that weights are read from. It is never mapped, so a file that shrinks is an error and
//! not a bus error.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

/// Direct reads begin, end and land on multiples of this.
pub(super) const SECTOR: usize = 4096;

pub(super) struct SourceFile {
    pub path: PathBuf,
    pub file: File,
    direct: Option<File>,
    refuses_direct: AtomicBool,
    /// Absent for a spill file, which nobody else can reach.
    opened_as: Option<Stamp>,
}

impl SourceFile {
    /// Opens someone else's file, for reading only.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let file = File::open(path)?;
        Ok(Self { opened_as: Some(Stamp::of(&file.metadata()?)), ..Self::private(file, path) })
    }

    pub fn private(file: File, folder: &Path) -> Self {
        let (path, direct) = (folder.to_owned(), reopen_direct(&file));
        Self { path, file, direct, refuses_direct: AtomicBool::new(false), opened_as: None }
    }

    pub fn len(&self) -> u64 {
        self.opened_as.as_ref().map_or(0, |stamp| stamp.len)
    }

    pub fn is_spill(&self) -> bool {
        self.opened_as.is_none()
    }

    pub fn allows_direct(&self) -> bool {
        self.direct.is_some() && !self.refuses_direct.load(Relaxed)
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let needed = into.len();
        self.vouch_for(fill(&self.file, offset, into, needed))
    }

    /// Reads `len` bytes past the page cache if it can, and returns where in `scratch` they are.
    /// That must be page-aligned, with two sectors to spare.
    pub fn read_direct<'a>(
        &self,
        offset: u64,
        len: usize,
        scratch: &'a mut [u8],
    ) -> io::Result<&'a [u8]> {
        let lead = (offset % SECTOR as u64) as usize;
        let sectors = &mut scratch[..(lead + len).next_multiple_of(SECTOR)];
        let read =
            self.direct.as_ref().map(|it| fill(it, offset - lead as u64, sectors, lead + len));
        if let Some(Ok(())) = read {
            self.vouch_for(Ok(()))?;
        } else {
            // Some file systems open a file for direct I/O and then refuse it.
            self.refuses_direct.store(true, Relaxed);
            self.read(offset, &mut sectors[lead..][..len])?;
        }
        Ok(&scratch[lead..][..len])
    }

    /// A write changes the stamp before the bytes, so looking after a read covers that read.
    fn vouch_for(&self, read: io::Result<()>) -> io::Result<()> {
        let Some(opened_as) = &self.opened_as else { return read };
        let now = Stamp::of(&self.file.metadata()?);
        let change = if now.len < opened_as.len { "truncated" } else { "changed" };
        match opened_as.matches(&now) {
            true => read,
            false => Err(io::Error::other(format!(
                "it has been {change} since it was opened; load the model again"
            ))),
        }
    }
}

struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// The links to the file, and the time of its last change, which a writer cannot set back.
    status: Option<(u64, [i64; 2])>,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let status = {
            use std::os::unix::fs::MetadataExt;
            Some((metadata.nlink(), [metadata.ctime(), metadata.ctime_nsec()]))
        };
        #[cfg(not(unix))]
        let status = None;
        Self { len: metadata.len(), modified: metadata.modified().ok(), status }
    }

    /// Deleting the file, or moving another over it, leaves the open one as it was.
    fn matches(&self, now: &Self) -> bool {
        let statuses = self.status.zip(now.status);
        (self.len, self.modified) == (now.len, now.modified)
            && statuses.is_none_or(|(then, now)| then.0 != now.0 || then.1 == now.1)
    }
}

/// Reads until `into` has at least `needed` bytes.
fn fill(file: &File, offset: u64, into: &mut [u8], needed: usize) -> io::Result<()> {
    let mut done = 0;
    while done < needed {
        #[cfg(unix)]
        let read =
            std::os::unix::fs::FileExt::read_at(file, &mut into[done..], offset + done as u64);
        #[cfg(windows)]
        let read =
            std::os::windows::fs::FileExt::seek_read(file, &mut into[done..], offset + done as u64);
        match read {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Goes through the descriptor, as the path may by now lead elsewhere, or never have existed.
#[cfg(target_os = "linux")]
fn reopen_direct(file: &File) -> Option<File> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{Mode, OFlags, open};
    let flags = OFlags::RDONLY | OFlags::DIRECT | OFlags::CLOEXEC;
    open(format!("/proc/self/fd/{}", file.as_raw_fd()), flags, Mode::empty()).ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn reopen_direct(_: &File) -> Option<File> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::Pages;

    #[test]
    fn direct_reads_of_unaligned_bytes_are_right_and_so_is_their_fallback() {
        let bytes: Vec<_> = (0..3 * SECTOR + 11).map(|index| (index % 251) as u8).collect();
        let path = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&path, &bytes).unwrap();
        let mut scratch = Pages::new(6 * SECTOR, None).unwrap();
        for is_refused in [false, true] {
            let mut file = SourceFile::open(path.path()).unwrap();
            if is_refused {
                // Every read of this one fails.
                file.direct = Some(File::options().write(true).open(&path).unwrap());
            }
            for range in [0..SECTOR, 5..9, SECTOR - 1..2 * SECTOR + 1, 7..bytes.len()] {
                let read = file.read_direct(range.start as u64, range.len(), &mut scratch);
                assert_eq!(read.unwrap(), &bytes[range]);
            }
            assert!(!(is_refused && file.allows_direct()));
        }
    }
}
