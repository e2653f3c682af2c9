//! Refuses an output that would replace one of a run's inputs, or that cannot be written.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

/// The names that models, pipelines and adapters have for their files.
static MODEL_FILE: LazyLock<Regex> = LazyLock::new(|| {
    let stems = "config|_config|^tokenizer|^vocab|^merges|^spiece|^chat_template|_tokens|^model|_model|_lora_";
    Regex::new(&format!(r"({stems}).*\.(json|jinja|txt|model|safetensors|gguf|bin)$"))
        .expect("it is valid")
});

/// Each is resolved, and has the flag that named it.
#[derive(Default)]
pub struct Inputs {
    files: Vec<(&'static str, PathBuf)>,
    folders: Vec<(&'static str, PathBuf)>,
}

impl Inputs {
    /// A file, or a folder with a model's files in it or in its subfolders.
    pub fn add(&mut self, flag: &'static str, path: &Path) {
        let list = if path.is_dir() { &mut self.folders } else { &mut self.files };
        list.extend(resolved(path).map(|path| (flag, path)));
    }

    /// A checkpoint's file, with the configs and tokenizers beside it.
    pub fn add_weights(&mut self, flag: &'static str, file: &Path) {
        self.add(flag, file);
        folder_of(file).into_iter().for_each(|folder| self.add(flag, &folder));
    }

    /// Changes nothing on the disk.
    pub fn check_output(&self, flag: &str, path: &Path) -> Result<()> {
        let unwritable = || format!("cannot write {}", path.display());
        let (target, folder) = (resolved(path).with_context(unwritable)?, folder_of(path)?);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_of_a_model = target.exists() && MODEL_FILE.is_match(&name);
        let folders = self.folders.iter().filter(|_| is_of_a_model);
        let holding = folders.filter(|(_, it)| folder.ancestors().take(2).any(|above| above == it));
        if let Some((input, _)) =
            self.files.iter().filter(|it| it.1 == target).chain(holding).next()
        {
            anyhow::bail!("{flag} would replace {input} ({}); name another file", path.display());
        }
        ensure!(!target.is_dir(), "{} is a folder; name a file", path.display());
        if target.exists() && !target.is_file() {
            return Ok(());
        }
        // The new file is written beside the old one, whose permissions still count.
        let earlier = target.exists().then(|| File::options().append(true).open(&target));
        let draft = earlier.transpose().and_then(|_| tempfile::tempfile_in(folder_of(&target)?));
        draft.map(drop).with_context(unwritable)
    }
}

/// Refuses a folder that can be neither written into nor made. Changes nothing on the disk.
pub fn check_folder(path: &Path) -> Result<()> {
    let unwritable = || format!("cannot write into {}", path.display());
    let whole =
        PathBuf::from_iter(std::path::absolute(path).with_context(unwritable)?.components());
    let nearest = whole.ancestors().find(|it| it.exists()).with_context(unwritable)?;
    tempfile::tempfile_in(nearest).map(drop).with_context(unwritable)
}

/// Without symbolic links, also for a file that does not exist yet.
fn resolved(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|_| Ok(folder_of(path)?.join(path.file_name().unwrap_or_default())))
}

fn folder_of(file: &Path) -> io::Result<PathBuf> {
    let file = std::path::absolute(file)?;
    file.parent().unwrap_or(&file).canonicalize()
}
