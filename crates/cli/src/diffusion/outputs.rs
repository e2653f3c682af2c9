//! The files that a run writes: their names, and that they replace no input.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burn_offload_core::storage::replace_file;
use burn_offload_pipelines::VideoWriter;

use super::Flags;
use crate::inputs::{Inputs, check_folder};

pub struct Outputs<'a> {
    flags: &'a Flags,
    path: &'a Path,
    /// A picture or a video whose name was not given leaves earlier ones alone.
    replaces: bool,
    /// Each with its flag.
    inputs: Vec<(&'static str, PathBuf)>,
}

impl<'a> Outputs<'a> {
    /// Without a name or a default, the output is latents.
    pub fn new(
        flags: &'a Flags,
        named: &'a Option<PathBuf>,
        default: Option<&'static str>,
        inputs: Vec<(&'static str, PathBuf)>,
    ) -> Self {
        let path = named.as_deref().unwrap_or(default.unwrap_or("latents.safetensors").as_ref());
        Self { flags, path, replaces: named.is_some() || default.is_none(), inputs }
    }

    pub fn path(&self) -> &Path {
        self.path
    }

    /// Each seed, with its path. Several get their seeds in their names.
    pub fn planned(&self) -> Vec<(u64, PathBuf)> {
        let Flags { seed, count, .. } = *self.flags;
        let for_seed = |seed: u64| match count {
            1 => (seed, self.path.to_owned()),
            _ => (seed, with_suffix(self.path, &format!("-{seed}"))),
        };
        (0..count).map(|index| for_seed(seed.wrapping_add(index.into()))).collect()
    }

    /// Refuses outputs that cannot be written, or that would replace an input or each other.
    pub fn check(&self, weights: &[PathBuf]) -> Result<()> {
        let mut inputs = Inputs::default();
        self.inputs.iter().for_each(|(flag, path)| inputs.add(flag, path));
        for file in weights {
            inputs.add_weights("--model", file);
            // A component's folder lies in the pipeline's.
            inputs.add_weights("--model", file.parent().unwrap_or(file));
        }
        if let Some(trace) = &self.flags.run.trace {
            inputs.check_output("--trace", trace)?;
            inputs.add("--trace", trace);
        }
        for (_, path) in self.planned() {
            let mut names = names_like(&path).filter(|it| self.replaces || !it.exists());
            match VideoWriter::is_folder(&path) {
                true => check_folder(&path)?,
                false => inputs.check_output("--output", &names.next().expect("they never end"))?,
            }
        }
        Ok(())
    }

    /// Returns the path that was written.
    pub fn write(
        &self,
        planned: &Path,
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        match self.replaces {
            true => write(planned).map(|()| planned.to_owned()),
            false => write_beside(planned, write),
        }
    }

    pub fn write_bytes(&self, planned: &Path, bytes: &[u8]) -> Result<PathBuf> {
        self.write(planned, |path| write_bytes(path, bytes))
    }
}

/// In lower case.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub fn is_for_latents(path: &Path) -> bool {
    ["safetensors", "sft", "st", "latents", "bin"].contains(&&*extension(path))
        && !VideoWriter::is_folder(path)
}

/// Writes latents beside the output that they are for, or else among the temporary files.
pub fn keep(output: &Path, latents: &[u8]) -> Result<PathBuf> {
    let mut name = output.file_stem().unwrap_or_default().to_owned();
    name.push("-latents.safetensors");
    let write = |path: PathBuf| write_beside(&path, |path| write_bytes(path, latents));
    write(output.with_file_name(&name)).or_else(|_| write(std::env::temp_dir().join(name)))
}

fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_file(path, |file| file.write_all(bytes))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Under the first free name.
fn write_beside(planned: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let path = reserve(planned)?;
    write(&path).inspect_err(|_| drop(fs::remove_file(&path)))?;
    Ok(path)
}

/// Creates the first free name, so that another run cannot take it too.
fn reserve(path: &Path) -> Result<PathBuf> {
    let mut attempts = names_like(path).map(|name| File::create_new(&name).map(|_| name));
    let is_settled = |it: &std::io::Result<_>| {
        !it.as_ref().is_err_and(|it| it.kind() == ErrorKind::AlreadyExists)
    };
    let reserved = attempts.find(is_settled).expect("they never end");
    reserved.with_context(|| format!("cannot write {}", path.display()))
}

/// `picture.png`, `picture_2.png` and so on.
fn names_like(path: &Path) -> impl Iterator<Item = PathBuf> {
    [path.to_owned()]
        .into_iter()
        .chain((2u64..).map(|number| with_suffix(path, &format!("_{number}"))))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(suffix);
    path.extension().into_iter().for_each(|it| name.extend([".".as_ref(), it]));
    if VideoWriter::is_folder(path) {
        name.push("/");
    }
    path.with_file_name(name)
}
