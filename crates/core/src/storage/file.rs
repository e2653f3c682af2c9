//! A file that weights are read from. It is never mapped, so a file that shrinks is an error and
//! not a bus error.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use super::changes::ChangeDetector;
use super::read_lease::ReadLease;

/// Direct reads begin, end and land on multiples of this.
pub(super) const SECTOR: usize = 4096;

/// Every checkpoint that is open, as one model's save can overwrite another's file.
static CHECKPOINTS: Mutex<Vec<(Identity, Weak<SourceFile>)>> = Mutex::new(Vec::new());

#[cfg(unix)]
type Identity = (u64, u64);
#[cfg(not(unix))]
type Identity = PathBuf;

pub(super) struct SourceFile {
    pub path: PathBuf,
    /// Its length when it was opened.
    len: u64,
    /// Each read holds this until it has been checked.
    handles: RwLock<Handles>,
    is_in_snapshot: AtomicBool,
}

struct Handles {
    cached: File,
    direct: Option<File>,
    refuses_direct: AtomicBool,
    /// `None` for a file that nobody else can reach.
    changes: Option<ChangeDetector>,
}

impl Handles {
    fn new(file: File, changes: Option<ChangeDetector>) -> Self {
        let direct = reopen_direct(&file);
        Self { cached: file, direct, refuses_direct: AtomicBool::new(false), changes }
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let needed = into.len();
        self.check(offset, fill(&self.cached, offset, into, needed).map(|()| &*into))
    }

    fn check(&self, offset: u64, read: io::Result<&[u8]>) -> io::Result<()> {
        match &self.changes {
            Some(changes) => changes.check_read(&self.cached, offset, read),
            None => read.map(drop),
        }
    }
}

impl SourceFile {
    /// Opens someone else's file, for reading only.
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        // Opening a pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut options = File::options();
        // Readers may share it, and it may be renamed or deleted. A writer is refused.
        #[cfg(windows)]
        std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 0b101);
        let file = options.read(true).open(path)?;
        let metadata = file.metadata()?;
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            (metadata.dev(), metadata.ino())
        };
        #[cfg(not(unix))]
        let identity = path.canonicalize()?;

        let handles = Handles::new(file, Some(ChangeDetector::new(&metadata)));
        let opened = Arc::new(Self::new(path, metadata.len(), handles));
        let mut checkpoints = CHECKPOINTS.lock();
        checkpoints.retain(|(_, file)| file.strong_count() > 0);
        checkpoints.push((identity, Arc::downgrade(&opened)));
        Ok(opened)
    }

    pub fn private(file: File, folder: &Path) -> Self {
        Self::new(folder, 0, Handles::new(file, None))
    }

    fn new(path: &Path, len: u64, handles: Handles) -> Self {
        Self { path: path.to_owned(), len, handles: handles.into(), is_in_snapshot: false.into() }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it is a spill file or a snapshot, which nobody else can reach.
    pub fn is_spill(&self) -> bool {
        self.handles.read().changes.is_none()
    }

    /// Whether it reads from a private copy. One of a touched file still has its reads checked.
    pub fn is_in_snapshot(&self) -> bool {
        self.is_in_snapshot.load(Relaxed)
    }

    /// Returns whether it has a lease now.
    pub fn take_lease(&self) -> bool {
        self.ask(ChangeDetector::take_lease)
    }

    pub fn give_up_lease(&self) {
        self.ask(ChangeDetector::give_up_lease);
    }

    /// False without a lease.
    pub fn lease_is(&self, state: fn(&ReadLease) -> bool) -> bool {
        self.ask(|changes, _| changes.lease_is(state))
    }

    /// Whether its modification time has moved at a moment when it could have been written.
    pub fn has_been_touched(&self) -> bool {
        self.ask(ChangeDetector::has_been_touched)
    }

    pub fn has_been_overwritten(&self) -> bool {
        self.ask(|changes, _| changes.has_seen_a_write())
    }

    /// Whether this process could open it for writing.
    pub fn is_writable(&self) -> bool {
        #[cfg(target_os = "linux")]
        return self.ask(|_, file| {
            use rustix::fs::{Access, AtFlags, CWD, accessat};
            use rustix::io::Errno;
            let allowed = accessat(CWD, descriptor_path(file), Access::WRITE_OK, AtFlags::EACCESS);
            !matches!(allowed, Err(Errno::ACCESS | Errno::ROFS))
        });
        #[cfg(not(target_os = "linux"))]
        true
    }

    /// Asks the change detector. A private file has none, and gets the default answer.
    fn ask<T: Default>(&self, question: impl FnOnce(&ChangeDetector, &File) -> T) -> T {
        let handles = self.handles.read();
        handles.changes.as_ref().map(|it| question(it, &handles.cached)).unwrap_or_default()
    }

    pub fn allows_direct(&self) -> bool {
        let handles = self.handles.read();
        handles.direct.is_some() && !handles.refuses_direct.load(Relaxed)
    }

    /// Adds to a spill file, and returns the offset.
    pub fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        // On Windows a read would move the cursor in between.
        let mut file = &self.handles.write().cached;
        let offset = io::Seek::seek(&mut file, io::SeekFrom::End(0))?;
        io::Write::write_all(&mut file, bytes).map(|()| offset)
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.handles.read().read(offset, into)
    }

    /// Reads `len` bytes past the page cache if it can, and returns where in `scratch` they are.
    /// That must be page-aligned, with two sectors to spare.
    pub fn read_direct<'a>(
        &self,
        offset: u64,
        len: usize,
        scratch: &'a mut [u8],
    ) -> io::Result<&'a [u8]> {
        let (handles, lead) = (self.handles.read(), (offset % SECTOR as u64) as usize);
        let sectors = &mut scratch[..(lead + len).next_multiple_of(SECTOR)];
        let read =
            handles.direct.as_ref().map(|it| fill(it, offset - lead as u64, sectors, lead + len));
        if let Some(Ok(())) = read {
            handles.check(offset, Ok(&sectors[lead..][..len]))?;
        } else {
            // Some file systems open a file for direct I/O and then refuse it.
            handles.refuses_direct.store(true, Relaxed);
            handles.read(offset, &mut sectors[lead..][..len])?;
        }
        Ok(&scratch[lead..][..len])
    }

    /// From now on, reads from what `copy` makes of the file. So does every other `SourceFile`
    /// over the same one, unless it has seen that change.
    pub fn move_to_snapshot(&self, copy: impl FnOnce(&File) -> io::Result<File>) -> io::Result<()> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        if self.is_in_snapshot() {
            return Ok(());
        }
        let snapshot = copy(&self.handles.read().cached)?;
        let others: Vec<_> = {
            let all = CHECKPOINTS.lock();
            let own = all.iter().find(|it| std::ptr::eq(it.1.as_ptr(), self)).map(|it| &it.0);
            all.iter().filter(|it| Some(&it.0) == own).filter_map(|it| it.1.upgrade()).collect()
        };
        // Its own lease goes last, so that the file stays as it is while the others check the copy.
        let others = others.iter().filter(|it| !std::ptr::eq(&***it, self) && !it.is_in_snapshot());
        others.for_each(|other| drop(other.switch_to(&snapshot)));
        self.switch_to(&snapshot)
    }

    fn switch_to(&self, snapshot: &File) -> io::Result<()> {
        let handles = self.handles.read();
        let Some(changes) = &handles.changes else { return Ok(()) };
        let is_trusted = changes.check_copy(&handles.cached, snapshot)?;
        drop(handles);
        let (snapshot, mut handles) = (snapshot.try_clone()?, self.handles.write());
        let changes = handles.changes.take().inspect(|it| it.give_up_lease(&handles.cached));
        *handles = Handles::new(snapshot, changes.filter(|_| !is_trusted));
        self.is_in_snapshot.store(true, Relaxed);
        Ok(())
    }
}

/// Reads until `into` has at least `needed` bytes.
pub(super) fn fill(file: &File, offset: u64, into: &mut [u8], needed: usize) -> io::Result<()> {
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

/// The file's own path may by now lead elsewhere, or never have existed.
#[cfg(target_os = "linux")]
fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file))
}

#[cfg(target_os = "linux")]
fn reopen_direct(file: &File) -> Option<File> {
    use rustix::fs::{Mode, OFlags, open};
    let flags = OFlags::RDONLY | OFlags::DIRECT | OFlags::CLOEXEC;
    open(descriptor_path(file), flags, Mode::empty()).ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn reopen_direct(_: &File) -> Option<File> {
    None
}

#[cfg(all(test, target_os = "linux"))]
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
            let file = SourceFile::open(path.path()).unwrap();
            if is_refused {
                // Every read of this one fails.
                file.handles.write().direct =
                    Some(File::options().write(true).open(&path).unwrap());
            }
            for range in [0..SECTOR, 5..9, SECTOR - 1..2 * SECTOR + 1, 7..bytes.len()] {
                let read = file.read_direct(range.start as u64, range.len(), &mut scratch);
                assert_eq!(read.unwrap(), &bytes[range]);
            }
            assert!(!(is_refused && file.allows_direct()));
        }
    }
}
