//! Tells a write to an open checkpoint from events that leave its bytes alone.
//!
//! A file's times move for both: `chmod`, a rename and a hard link move the time of its last
//! change, and `touch` that of its last modification too. So each block gets a checksum when it is
//! first read, and once either time has moved, every read is checked against those. Under a read
//! lease nobody can have written, so the times are simply accepted.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::sync::OnceLock;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::file::fill;
use super::read_lease::ReadLease;

const BLOCK: u64 = 128 << 10;
const TOUCHED: &str = "changed, or touched before all of it had been read,";

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// The time of the last change, which a writer cannot set back.
    changed: Option<[i64; 2]>,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let changed = {
            use std::os::unix::fs::MetadataExt;
            Some([metadata.ctime(), metadata.ctime_nsec()])
        };
        #[cfg(not(unix))]
        let changed = None;
        Self { len: metadata.len(), modified: metadata.modified().ok(), changed }
    }
}

pub(super) struct ChangeDetector {
    len: u64,
    known: Mutex<Known>,
    /// By the block's index.
    checksums: Mutex<HashMap<u64, u32>>,
    /// The modification time at which all the checksums were last found to hold.
    checked_at: Mutex<Option<SystemTime>>,
    /// What has happened to the file, once that is known.
    verdict: OnceLock<&'static str>,
}

struct Known {
    /// The latest stamp at which the file's bytes were certain to be unchanged.
    stamp: Stamp,
    lease: Option<ReadLease>,
    /// Whether the lease has been held ever since that stamp.
    is_covered: bool,
}

impl Known {
    /// Returns the file's present stamp. That also becomes the known one, if the read lease rules
    /// out a write since the last.
    fn follow(&mut self, file: &File) -> io::Result<Stamp> {
        let now = Stamp::of(&file.metadata()?);
        if now != self.stamp && self.is_covered && self.lease.iter().any(ReadLease::is_held) {
            self.stamp = now;
        }
        Ok(now)
    }
}

impl ChangeDetector {
    pub fn new(metadata: &Metadata) -> Self {
        let stamp = Stamp::of(metadata);
        let known = Mutex::new(Known { stamp, lease: None, is_covered: false });
        let (checksums, verdict) = Default::default();
        Self { len: stamp.len, known, checksums, checked_at: Mutex::new(stamp.modified), verdict }
    }

    /// Returns whether it has a lease now.
    pub fn take_lease(&self, file: &File) -> bool {
        let mut known = self.known.lock();
        if known.lease.is_none() {
            known.lease = ReadLease::take(file);
            known.is_covered = file.metadata().is_ok_and(|now| Stamp::of(&now) == known.stamp);
        }
        known.lease.is_some()
    }

    pub fn give_up_lease(&self, file: &File) {
        let mut known = self.known.lock();
        drop(known.follow(file));
        known.lease = None;
    }

    pub fn lease_is(&self, state: fn(&ReadLease) -> bool) -> bool {
        self.known.lock().lease.iter().any(state)
    }

    pub fn has_been_touched(&self, file: &File) -> bool {
        !self.stamps(file).is_ok_and(|[now, known]| now.modified == known.modified)
    }

    pub fn has_seen_a_write(&self) -> bool {
        self.verdict.get().is_some_and(|&verdict| verdict != TOUCHED)
    }

    /// The file's present stamp, and the latest at which its bytes were certain to be unchanged.
    fn stamps(&self, file: &File) -> io::Result<[Stamp; 2]> {
        let mut known = self.known.lock();
        Ok([known.follow(file)?, known.stamp])
    }

    /// Checks that the file had not changed when these bytes were read from `offset`, or when that
    /// read failed.
    pub fn check_read(&self, file: &File, offset: u64, read: io::Result<&[u8]>) -> io::Result<()> {
        let blocks = |bytes: &[u8]| offset / BLOCK..(offset + bytes.len() as u64).div_ceil(BLOCK);
        let checksums = |bytes: &[u8], is_wanted: &dyn Fn(u64) -> bool| {
            let wanted = blocks(bytes).filter(|&block| is_wanted(block));
            let sum = |block| Ok((block, self.checksum(file, block, offset, bytes)?));
            wanted.map(sum).collect::<io::Result<Vec<_>>>()
        };
        let is_new = |block| !self.checksums.lock().contains_key(&block);
        let read = read.and_then(|bytes| Ok((bytes, checksums(bytes, &is_new)?)));
        // A write moves the times before the bytes, so looking after a read covers that read.
        let [now, known] = self.look(file)?;
        let (bytes, new) = read?;
        if now.modified != known.modified && !new.is_empty() {
            return Err(self.condemn(TOUCHED));
        }
        if now == known {
            self.checksums.lock().extend(new);
            return Ok(());
        }
        self.compare(checksums(bytes, &|_| true)?)
    }

    /// Checks that `file` had not changed when `copy` was made of it. Returns false if the file had
    /// been touched, in which case reads from the copy still need their checksums.
    pub fn check_copy(&self, file: &File, copy: &File) -> io::Result<bool> {
        let [now, known] = self.look(file)?;
        if now != known {
            self.compare_all(copy)?;
        }
        Ok(now.modified == known.modified)
    }

    /// Fails if the file is known to have changed, or shows it now.
    fn look(&self, file: &File) -> io::Result<[Stamp; 2]> {
        if let Some(verdict) = self.verdict.get() {
            return Err(self.condemn(verdict));
        }
        let [now, known] = self.stamps(file)?;
        if now.len != self.len {
            let verdict = if now.len < self.len { "truncated" } else { "changed" };
            return Err(self.condemn(verdict));
        }
        let mut checked_at = self.checked_at.lock();
        if now.modified != known.modified && *checked_at != now.modified {
            self.compare_all(file)?;
            *checked_at = now.modified;
        }
        Ok([now, known])
    }

    fn compare_all(&self, file: &File) -> io::Result<()> {
        let mut blocks: Vec<_> = self.checksums.lock().keys().copied().collect();
        blocks.sort_unstable();
        let check = |block| self.compare([(block, self.checksum(file, block, 0, &[])?)]);
        blocks.into_iter().try_for_each(check)
    }

    fn compare(&self, found: impl IntoIterator<Item = (u64, u32)>) -> io::Result<()> {
        let mut checksums = self.checksums.lock();
        let mut found = found.into_iter();
        match found.all(|(block, sum)| *checksums.entry(block).or_insert(sum) == sum) {
            true => Ok(()),
            false => Err(self.condemn("changed")),
        }
    }

    /// A block's checksum. It uses `bytes`, which were read from `offset`, and reads the rest of
    /// the block from `file`.
    fn checksum(&self, file: &File, block: u64, offset: u64, bytes: &[u8]) -> io::Result<u32> {
        let (start, end) = (block * BLOCK, self.len.min((block + 1) * BLOCK));
        let [from, to] = [offset, offset + bytes.len() as u64].map(|it| it.clamp(start, end));
        let read = |start, end| {
            let mut part = vec![0; (end - start) as usize];
            fill(file, start, &mut part, (end - start) as usize).map(|()| part)
        };
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&read(start, from)?);
        if from < to {
            hasher.update(&bytes[(from - offset) as usize..(to - offset) as usize]);
        }
        hasher.update(&read(to, end)?);
        Ok(hasher.finalize())
    }

    fn condemn(&self, verdict: &'static str) -> io::Error {
        let verdict = self.verdict.get_or_init(|| verdict);
        io::Error::other(format!("it has been {verdict} since it was opened; load the model again"))
    }
}
