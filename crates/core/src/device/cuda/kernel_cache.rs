//! The folder in which compiled kernels are kept between runs.
//!
//! CubeCL knows a cached kernel by its name and its parameters, and not by its source or the card
//! that it was compiled for. So each build of a program gets a new folder on each kind of card.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use super::Version;

/// The folders of the builds that have run last stay.
const MAX_FOLDERS: usize = 8;
/// CubeCL panics if it cannot add a kernel.
const MIN_FREE_BYTES: u64 = 256 << 20;
const LAST_USE: &str = "last-use";

/// Returns `None` if there is no room, or the cards differ, as one cache would serve them all.
pub fn kernel_cache() -> Option<PathBuf> {
    let mut cards = Version::of_cards().ok()?;
    cards.dedup();
    let [card] = cards[..] else { return None };
    let (program, driver) = (env::current_exe().ok()?, Version::of_driver().ok()?);
    let build = program.metadata().and_then(|it| Ok((it.len(), it.modified()?))).ok()?;
    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((program, build, card, driver));
    let folder = claim(&dirs::cache_dir()?.join("burn-offload/kernels"), key).ok()?;
    (fs4::available_space(&folder).ok()? >= MIN_FREE_BYTES).then_some(folder)
}

fn claim(root: &Path, key: u64) -> io::Result<PathBuf> {
    let own = root.join(format!("{key:016x}"));
    fs::create_dir_all(&own)?;
    fs::write(own.join(LAST_USE), "\n")?;
    let last_use = |folder: PathBuf| {
        Some((Reverse(folder.join(LAST_USE).metadata().ok()?.modified().ok()?), folder))
    };
    let others = fs::read_dir(root)?.flatten().map(|it| it.path()).filter(|it| *it != own);
    let mut others = Vec::from_iter(others.filter_map(last_use));
    others.sort();
    // Another process may be removing them too.
    others.iter().skip(MAX_FOLDERS - 1).for_each(|(_, it)| drop(fs::remove_dir_all(it)));
    Ok(own)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn only_the_folders_that_were_used_last_stay() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("not ours")).unwrap();
        let claim_at = |(seconds, key)| {
            let folder = claim(root.path(), key).unwrap();
            let marker = fs::File::options().write(true).open(folder.join(LAST_USE)).unwrap();
            marker.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
            folder
        };
        let folders = Vec::from_iter((1..).zip([0, 1, 2, 3, 4, 5, 6, 7, 0, 8, 9]).map(claim_at));
        let gone = Vec::from_iter((0..folders.len()).filter(|&it| !folders[it].exists()));
        assert!(gone == [1, 2] && root.path().join("not ours").exists(), "{gone:?}");
    }
}
