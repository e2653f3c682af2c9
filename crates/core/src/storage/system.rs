//! What the host has to offer.

use std::path::{Path, PathBuf};

use sysinfo::{MemoryRefreshKind, System};

/// Stands in where the system tells nothing.
const ASSUMED_TOTAL: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    /// Beyond this the process is killed.
    pub limit: u64,
    /// Beyond this it is killed or throttled.
    pub total: u64,
    pub available: u64,
}

impl HostMemory {
    /// What this process may use, within the limits of its cgroups.
    pub fn now() -> Self {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let memory = match system.total_memory() {
            0 => Self { limit: ASSUMED_TOTAL, total: ASSUMED_TOTAL, available: ASSUMED_TOTAL },
            total => Self { limit: total, total, available: system.available_memory() },
        };
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        memory.within_cgroups(Path::new("/sys/fs/cgroup"), &membership)
    }

    /// A limit anywhere above the process's own group binds it too.
    fn within_cgroups(mut self, mount: &Path, membership: &str) -> Self {
        for line in membership.lines() {
            let (root, files, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => (mount.to_owned(), ["memory.max", "memory.current", ""], group),
                [_, kinds, group] if kinds.split(',').any(|kind| kind == "memory") => {
                    let files = ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"];
                    (mount.join("memory"), files, group)
                }
                _ => continue,
            };
            for group in Path::new(group.trim_start_matches('/')).ancestors() {
                if let Some(limited) = Self::of_cgroup(&root.join(group), files) {
                    self.limit = self.limit.min(limited.limit);
                    self.total = self.total.min(limited.total);
                    self.available = self.available.min(limited.available);
                }
            }
        }
        self
    }

    fn of_cgroup(folder: &Path, [limit, usage, prefix]: [&str; 3]) -> Option<Self> {
        let read = |name| std::fs::read_to_string(folder.join(name)).ok();
        let number = |name| read(name)?.trim().parse::<u64>().ok();
        let statistics = read("memory.stat").unwrap_or_default();
        let statistic = |key: &str| {
            let mut lines = statistics.lines().filter_map(|line| line.split_once(' '));
            lines.find(|line| line.0 == key)?.1.parse::<u64>().ok()
        };
        // In version 1 this tells of a limit on a group above, which a container cannot see.
        let limit = number(limit).into_iter().chain(statistic("hierarchical_memory_limit")).min();
        let total = limit.into_iter().chain(number("memory.high")).min()?;
        // The page cache counts as used, but gives way.
        let cached =
            ["active_file", "inactive_file"].map(|key| statistic(&format!("{prefix}{key}")));
        let cached: u64 = cached.into_iter().flatten().sum();
        let used = number(usage).unwrap_or(0).saturating_sub(cached);
        Some(Self {
            limit: limit.unwrap_or(u64::MAX),
            total,
            available: total.saturating_sub(used),
        })
    }
}

/// The bytes of RAM that this process could still take, within the limits of its cgroups.
pub fn available_memory() -> u64 {
    HostMemory::now().available
}

/// The bytes that a process may pin, where the GPU's driver has a limit.
///
/// On Windows, and through it under WSL2, that is about half of RAM. CubeCL pins some of it, and at
/// the limit the card's own allocations can fail too.
pub fn pinnable_memory() -> Option<u64> {
    let is_under_wsl = Path::new("/dev/dxg").exists();
    (cfg!(windows) || is_under_wsl).then(|| HostMemory::now().total / 5 * 2)
}

/// The user's cache folder, unless that is in RAM, as the temporary folder often is.
pub(super) fn default_spill_folder() -> PathBuf {
    let cache = dirs::cache_dir().filter(|cache| !is_in_ram(cache));
    let fallback = || if cfg!(unix) { PathBuf::from("/var/tmp") } else { std::env::temp_dir() };
    cache.map_or_else(fallback, |cache| cache.join("burn-offload"))
}

#[cfg(target_os = "linux")]
fn is_in_ram(path: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    let nearest = path.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    nearest.is_some_and(|it| [TMPFS, RAMFS].contains(&(it.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_in_ram(_: &Path) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn within(membership: &str, files: &[(&str, &str)]) -> HostMemory {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mount.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        HostMemory { limit: 10_000, total: 10_000, available: 8000 }
            .within_cgroups(mount.path(), membership)
    }

    #[test]
    fn a_parent_groups_limit_binds_and_its_page_cache_is_available() {
        let files = [
            ("pod/job/memory.max", "max\n"),
            ("pod/memory.max", "4000\n"),
            ("pod/memory.current", "3000\n"),
            ("pod/memory.stat", "anon 500\nactive_file 1500\ninactive_file 1000\n"),
        ];
        assert_eq!(
            within("0::/pod/job\n", &files),
            HostMemory { limit: 4000, total: 4000, available: 3500 }
        );
    }

    #[test]
    fn version_one_limits_bind_too() {
        let files = [
            ("memory/memory.limit_in_bytes", "2000\n"),
            ("memory/memory.usage_in_bytes", "1500\n"),
            ("memory/memory.stat", "inactive_file 7\ntotal_inactive_file 1000\n"),
        ];
        let found = within("5:cpu:/\n4:memory:/outside\n", &files);
        assert_eq!(found, HostMemory { limit: 2000, total: 2000, available: 1500 });
    }

    #[test]
    fn the_level_at_which_a_group_is_throttled_bounds_the_default_but_is_no_limit() {
        let files = [
            ("job/memory.max", "max\n"),
            ("job/memory.high", "3000\n"),
            ("job/memory.current", "500\n"),
        ];
        let expected = HostMemory { limit: 10_000, total: 3000, available: 2500 };
        assert_eq!(within("0::/job\n", &files), expected);
    }

    #[test]
    fn a_version_one_limit_above_the_visible_groups_binds() {
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.usage_in_bytes", "400\n"),
            ("memory/memory.stat", "hierarchical_memory_limit 2000\nhierarchical_memsw_limit 9\n"),
        ];
        let found = within("4:memory:/outside\n", &files);
        assert_eq!(found, HostMemory { limit: 2000, total: 2000, available: 1600 });
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn shared_memory_is_known_to_be_ram() {
        assert!(is_in_ram(Path::new("/dev/shm/not/made/yet")));
        assert!(!is_in_ram(&default_spill_folder()));
    }
}
