//! One repository's folder in the cache, laid out as `huggingface_hub` does it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::name::is_name;

const COMMIT_DIGITS: usize = 40;

pub struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    pub fn new(root: &Path, id: &str, revision: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
            revision: revision.to_owned(),
        }
    }

    /// The commit that the revision had when it was first fetched.
    pub fn commit(&self) -> Option<String> {
        let Self { folder, revision, .. } = self;
        if revision.len() == COMMIT_DIGITS && folder.join("snapshots").join(revision).is_dir() {
            return Some(revision.clone());
        }
        let commit = fs::read_to_string(folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_name(commit))
    }

    pub fn set_commit(&self, commit: &str) -> io::Result<()> {
        if self.revision == commit {
            return Ok(());
        }
        fs::write(with_parents(self.folder.join("refs").join(&self.revision))?, commit)
    }

    /// The names of a commit's cached files.
    pub fn names(&self, commit: &str) -> Vec<String> {
        let snapshot = self.file(commit, "");
        let name = |entry: walkdir::DirEntry| {
            let name = entry.path().strip_prefix(&snapshot).ok()?.to_str()?;
            entry.path().is_file().then(|| name.replace(std::path::MAIN_SEPARATOR, "/"))
        };
        WalkDir::new(&snapshot).into_iter().flatten().filter_map(name).collect()
    }

    pub fn file(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).is_file()
    }

    /// A cache that is read-only just asks again next time.
    pub fn note_absent(&self, commit: &str, name: &str) {
        let _ = with_parents(self.absence(commit, name)).and_then(File::create);
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// The blob's path, and a lock that keeps other processes from writing it until it is dropped.
    pub fn lock_blob(&self, blob: &str) -> io::Result<(PathBuf, File)> {
        let lock = File::create(with_parents(self.locks.join(format!("{blob}.lock")))?)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("Waiting for another program that is fetching the same file");
            lock.lock()?;
        }
        Ok((with_parents(self.folder.join("blobs").join(blob))?, lock))
    }

    /// Gives a blob its name in a commit.
    pub fn publish(&self, blob: &str, commit: &str, name: &str) -> io::Result<PathBuf> {
        let path = with_parents(self.file(commit, name))?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path)?;
        }
        #[cfg(unix)]
        {
            let target = format!("{}blobs/{blob}", "../".repeat(1 + name.split('/').count()));
            if std::os::unix::fs::symlink(target, &path).is_ok() {
                return Ok(path);
            }
        }
        // Windows and some file systems have no links.
        fs::rename(self.folder.join("blobs").join(blob), &path).map(|()| path)
    }
}

fn with_parents(path: PathBuf) -> io::Result<PathBuf> {
    fs::create_dir_all(path.parent().expect("it is inside the cache")).map(|()| path)
}
