//! Tells a write to an open checkpoint from events that leave its bytes alone.
//!
//! A file's times move for both: `chmod`, a rename and a hard link move the time of its last
//! change, and `touch` that of its last modification too. So each block gets a checksum when it is
//! first read, and once either time has moved, every read is checked against those.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::sync::OnceLock;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::file::fill;

const BLOCK: u64 = 128 << 10;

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
    opened_as: Stamp,
    /// By the block's index.
    checksums: Mutex<HashMap<u64, u32>>,
    /// The modification time at which all the checksums were last found to hold.
    checked_at: Mutex<Option<SystemTime>>,
    /// What has happened to the file, once that is known.
    verdict: OnceLock<&'static str>,
}

impl ChangeDetector {
    pub fn new(metadata: &Metadata) -> Self {
        let opened_as = Stamp::of(metadata);
        let checked_at = Mutex::new(opened_as.modified);
        Self { opened_as, checksums: Mutex::default(), checked_at, verdict: OnceLock::new() }
    }

    /// Judges `bytes`, which have just been read from `offset`, or have failed to be.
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
        let now = self.look(file)?;
        let (bytes, new) = read?;
        if now.modified != self.opened_as.modified && !new.is_empty() {
            return Err(self.condemn("changed, or touched before all of it had been read,"));
        }
        if now == self.opened_as {
            self.checksums.lock().extend(new);
            return Ok(());
        }
        self.compare(checksums(bytes, &|_| true)?)
    }

    /// Judges `copy`, which has just been made of `file`. Returns whether its bytes need no more
    /// checks, which is not so if the file has been touched.
    pub fn check_copy(&self, file: &File, copy: &File) -> io::Result<bool> {
        let now = self.look(file)?;
        if now != self.opened_as {
            self.compare_all(copy)?;
        }
        Ok(now.modified == self.opened_as.modified)
    }

    /// Fails if the file is known to have changed, or shows it now.
    fn look(&self, file: &File) -> io::Result<Stamp> {
        if let Some(verdict) = self.verdict.get() {
            return Err(self.condemn(verdict));
        }
        let now = Stamp::of(&file.metadata()?);
        if now.len != self.opened_as.len {
            let verdict = if now.len < self.opened_as.len { "truncated" } else { "changed" };
            return Err(self.condemn(verdict));
        }
        let mut checked_at = self.checked_at.lock();
        if *checked_at != now.modified {
            self.compare_all(file)?;
            *checked_at = now.modified;
        }
        Ok(now)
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

    /// Of a block, as far as it can from `bytes`, which lie at `offset`, and otherwise from `file`.
    fn checksum(&self, file: &File, block: u64, offset: u64, bytes: &[u8]) -> io::Result<u32> {
        let (start, end) = (block * BLOCK, self.opened_as.len.min((block + 1) * BLOCK));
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
