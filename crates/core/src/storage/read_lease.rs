//! Linux's read lease on a file, which holds up every `open` for writing until it is given up.

use std::fs::File;
use std::time::Duration;

#[cfg(target_os = "linux")]
pub(super) use linux::ReadLease;
#[cfg(not(target_os = "linux"))]
pub(super) use other::ReadLease;

/// How long the kernel makes a writer wait. After that it takes the lease away.
pub(super) fn break_time() -> Duration {
    const DEFAULT_SECONDS: u64 = 45;
    let text = std::fs::read_to_string("/proc/sys/fs/lease-break-time").unwrap_or_default();
    match text.trim().parse().unwrap_or(DEFAULT_SECONDS) {
        0 => Duration::MAX,
        seconds => Duration::from_secs(seconds),
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::c_int;
    use std::fs::read_to_string;
    use std::os::fd::AsRawFd;

    use super::File;

    /// The `libc` crate does not have it for glibc.
    const F_SETSIG: c_int = 10;

    pub struct ReadLease(File);

    impl ReadLease {
        /// Returns `None` if the file is another user's or is open for writing, or if its file
        /// system has no leases.
        pub fn take(file: &File) -> Option<Self> {
            let lease = Self(file.try_clone().ok()?);
            // A writer's arrival is announced by SIGIO, which would end the process. SIGURG is
            // ignored by default.
            let is_taken = lease.fcntl(F_SETSIG, libc::SIGURG) == 0
                && lease.fcntl(libc::F_SETLEASE, libc::F_RDLCK) == 0;
            (is_taken && lease.is_held()).then_some(lease)
        }

        /// Whether someone has tried to open the file for writing.
        pub fn is_broken(&self) -> bool {
            self.fcntl(libc::F_GETLEASE, 0) != libc::F_RDLCK
        }

        /// Whether no writer has got past it yet, broken or not.
        pub fn is_held(&self) -> bool {
            self.entry().is_some()
        }

        /// Whether a thread of this process is waiting to write the file.
        pub fn holds_up_this_process(&self) -> bool {
            let Some([process, file]) = self.entry() else { return false };
            let Ok(locks) = read_to_string("/proc/locks") else { return true };
            // Each lock's line is followed by those of its waiters, which do not name the file.
            let mut is_this_file = false;
            locks.lines().any(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, "->", _, kind, _, waiter, ..] => {
                    is_this_file && kind == "BREAKER" && waiter == process
                }
                ref fields => {
                    is_this_file = fields.get(5) == Some(&&*file);
                    false
                }
            })
        }

        /// The kernel's names for this process and this file, if it lists the lease.
        fn entry(&self) -> Option<[String; 2]> {
            let info = read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd())).ok()?;
            info.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["lock:", _, "LEASE", _, _, process, file, ..] => {
                    Some([process, file].map(str::to_owned))
                }
                _ => None,
            })
        }

        fn fcntl(&self, command: c_int, argument: c_int) -> c_int {
            // SAFETY: the descriptor is open, and each command here takes an integer and no
            // pointer.
            unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) }
        }
    }

    impl Drop for ReadLease {
        /// The lease belongs to the open file, which other descriptors share.
        fn drop(&mut self) {
            self.fcntl(libc::F_SETLEASE, libc::F_UNLCK);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    pub enum ReadLease {}

    impl ReadLease {
        pub fn take(_: &super::File) -> Option<Self> {
            None
        }

        pub fn is_broken(&self) -> bool {
            match *self {}
        }

        pub fn is_held(&self) -> bool {
            match *self {}
        }

        pub fn holds_up_this_process(&self) -> bool {
            match *self {}
        }
    }
}
