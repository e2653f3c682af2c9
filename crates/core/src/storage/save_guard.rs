//! Keeps a save from destroying the checkpoint that its weights are read from.
//!
//! Burn's stores truncate their file before they read a weight, and do not say which file that is.
//! A read lease holds such a writer up while a thread here copies the checkpoint. Where the system
//! gives no lease, every save makes that copy first, whatever its path.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::file::SourceFile;
use super::read_lease::{ReadLease, break_time};
use super::snapshot::snapshot;
use super::{Host, HostWeight};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A copy must end this long before the kernel lets the writer through.
const SAFETY_MARGIN: Duration = Duration::from_secs(3);

/// The thread that watches the leases runs while this is not empty.
static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

struct Watched {
    checkpoint: Arc<Streamed>,
    /// Whether the last poll found the lease broken by someone else.
    was_broken: bool,
}

/// A checkpoint's file, and the weights that are read from it. It keeps none of them alive.
struct Streamed {
    file: Weak<SourceFile>,
    weights: Vec<Weak<HostWeight>>,
    spill_folder: PathBuf,
}

/// Protects a model's checkpoints from a save over them. Their read leases last as long as the
/// weights do, even if this is dropped.
pub struct SaveGuard(Vec<Arc<Streamed>>);

impl SaveGuard {
    /// Returns `None` if no weight is read from a checkpoint.
    pub fn of(weights: &[Arc<HostWeight>], host: &Host) -> Option<Self> {
        let (mut files, spill_folder) = (HashMap::new(), host.spill_folder());
        for weight in weights {
            let regions =
                weight.extents().iter().flat_map(|it| [Some(&it.region), it.exponents.as_ref()]);
            let sources = regions.flatten().flat_map(|region| region.files());
            for source in sources.filter(|source| !source.is_spill()) {
                let streamed = files.entry(Arc::as_ptr(source)).or_insert_with(|| Streamed {
                    file: Arc::downgrade(source),
                    weights: Vec::new(),
                    spill_folder: spill_folder.clone(),
                });
                streamed.weights.push(Arc::downgrade(weight));
            }
        }
        let guard = Self(files.into_values().map(Arc::new).collect());
        guard.0.iter().for_each(watch);
        (!guard.0.is_empty()).then_some(guard)
    }

    /// Copies each checkpoint that this process could overwrite without being held up.
    ///
    /// # Panics
    ///
    /// If that fails. The save has then not touched its file yet.
    pub fn before_save(&self) {
        let _no_lease_is_given_up = WATCHED.lock();
        for checkpoint in &self.0 {
            let is_exposed = |file: &Arc<SourceFile>| !file.take_lease() && file.is_writable();
            if let Some(file) = checkpoint.file_in_use().filter(is_exposed)
                && let Err(error) = checkpoint.move_to_snapshot(&file)
            {
                panic!(
                    "the save was stopped, as it may overwrite {}",
                    checkpoint.at_risk(&file, error)
                );
            }
        }
    }
}

impl Streamed {
    /// Returns `None` once no weight depends on the checkpoint itself.
    fn file_in_use(&self) -> Option<Arc<SourceFile>> {
        let is_needed = self.weights.iter().any(|weight| weight.strong_count() > 0);
        self.file.upgrade().filter(|file| is_needed && !file.is_spill() && !file.is_in_snapshot())
    }

    fn move_to_snapshot(&self, file: &SourceFile) -> io::Result<()> {
        if file.has_been_touched() {
            // The file has been touched, so blocks without a checksum cannot be trusted. A save
            // would fail when it came to one.
            let mut weights = self.weights.iter().filter_map(Weak::upgrade);
            weights.try_for_each(|weight| weight.bytes().map(drop))?;
        }
        file.move_to_snapshot(|original| snapshot(original, file, &self.spill_folder))
    }

    fn at_risk(&self, file: &SourceFile, cause: io::Error) -> String {
        format!(
            "{}, which weights stream from and which could not be copied to {} first ({cause}). \
             The file is whole. Use `Offload::export`, which needs no copy, or name another folder \
             with `OffloadConfig::with_spill_folder`",
            file.path.display(),
            self.spill_folder.display()
        )
    }

    /// For a writer in this process that the lease is holding up. Nothing can make its `open` fail,
    /// so without a copy the only way to keep the file is to end the process.
    fn rescue(self: &Arc<Self>, file: &Arc<SourceFile>) {
        let (sender, outcome) = mpsc::channel();
        let (checkpoint, copied) = (self.clone(), file.clone());
        let copy = move || drop(sender.send(checkpoint.move_to_snapshot(&copied)));
        let limit = break_time().saturating_sub(SAFETY_MARGIN).max(break_time() / 2);
        let too_slow = || io::Error::other(format!("the system gives that only {limit:?}"));
        let outcome = thread::Builder::new()
            .spawn(copy)
            .and_then(|_| outcome.recv_timeout(limit).unwrap_or_else(|_| Err(too_slow())));
        // Weights that another program has overwritten are past saving.
        if let Some(error) = outcome.err().filter(|_| !file.has_been_overwritten()) {
            let risk = self.at_risk(file, error);
            let _ = writeln!(
                io::stderr(),
                "error: this process ends, as it was about to overwrite {risk}"
            );
            std::process::exit(1);
        }
    }
}

fn watch(checkpoint: &Arc<Streamed>) {
    let mut watched = WATCHED.lock();
    let start = || thread::Builder::new().name("offload-leases".into()).spawn(watch_leases);
    // A lease that nobody tends would only make writers wait.
    if cfg!(target_os = "linux") && (!watched.is_empty() || start().is_ok()) {
        checkpoint.file_in_use().inspect(|file| _ = file.take_lease());
        watched.push(Watched { checkpoint: checkpoint.clone(), was_broken: false });
    }
}

fn watch_leases() {
    loop {
        thread::sleep(POLL_INTERVAL);
        let mut watched = WATCHED.lock();
        for Watched { checkpoint, was_broken } in watched.iter_mut() {
            let Some(file) = checkpoint.file_in_use() else { continue };
            if !file.lease_is(ReadLease::is_broken) {
                *was_broken = false;
            } else if file.lease_is(ReadLease::holds_up_this_process) {
                checkpoint.rescue(&file);
                file.give_up_lease();
            // A waiter is missing from the kernel's list for a moment whenever it wakes.
            } else if std::mem::replace(was_broken, true) {
                file.give_up_lease();
                *was_broken = false;
            }
        }
        // Models that were loaded from one `Checkpoint` share its lease.
        let unused = watched.extract_if(.., |it| it.checkpoint.file_in_use().is_none());
        let unused = Vec::from_iter(unused.filter_map(|it| it.checkpoint.file.upgrade()));
        let in_use = Vec::from_iter(watched.iter().filter_map(|it| it.checkpoint.file_in_use()));
        for file in unused.iter().filter(|file| !in_use.iter().any(|it| Arc::ptr_eq(it, file))) {
            file.give_up_lease();
        }
        in_use.iter().for_each(|file| _ = file.take_lease());
        if watched.is_empty() {
            return;
        }
    }
}
