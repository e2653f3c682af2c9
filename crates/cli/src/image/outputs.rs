//! The files that a run writes: their formats and names, and that they replace no input.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use burn_offload_core::storage::replace_file;

use super::Args;
use crate::inputs::Inputs;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Png,
    Jpeg,
    Latents,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(match &*extension {
            "png" => Self::Png,
            "jpg" | "jpeg" => Self::Jpeg,
            "safetensors" | "sft" | "st" | "latents" | "bin" | "" => Self::Latents,
            _ => {
                bail!("--output cannot be a `.{extension}`; name a .png, a .jpg or a .safetensors")
            }
        })
    }
}

/// Each seed, with its file. Several files get their seeds in their names.
pub fn planned(args: &Args) -> Vec<(u64, PathBuf)> {
    let output = args.output();
    let for_seed = |seed: u64| match args.count {
        1 => (seed, output.to_owned()),
        _ => (seed, with_suffix(output, &format!("-{seed}"))),
    };
    (0..args.count).map(|index| for_seed(args.seed.wrapping_add(index.into()))).collect()
}

/// Refuses outputs that cannot be written, or that would replace an input or each other.
pub fn check(args: &Args, weights: &[PathBuf]) -> Result<()> {
    Format::of(args.output())?;
    let mut inputs = Inputs::default();
    let named = [
        ("--model", &args.model),
        ("--transformer", &args.transformer),
        ("--embeddings", &args.embeddings),
        ("--latents", &args.latents),
    ];
    let loras = args.run.loras.iter().map(|lora| ("--lora", &lora.path));
    let named = named.into_iter().filter_map(|(flag, path)| Some((flag, path.as_ref()?)));
    named.chain(loras).for_each(|(flag, path)| inputs.add(flag, path));
    for file in weights {
        inputs.add_weights("--model", file);
        // A component's folder lies in the pipeline's.
        inputs.add_weights("--model", file.parent().unwrap_or(file));
    }
    if let Some(trace) = &args.run.trace {
        inputs.check_output("--trace", trace)?;
        inputs.add("--trace", trace);
    }
    for (_, path) in planned(args) {
        let mut names = names_like(&path).filter(|it| replaces(args) || !it.exists());
        inputs.check_output("--output", &names.next().expect("they never end"))?;
    }
    Ok(())
}

/// Returns the path that was written.
pub fn write(args: &Args, planned: &Path, bytes: &[u8]) -> Result<PathBuf> {
    let path = if replaces(args) { planned.to_owned() } else { reserve(planned)? };
    let written = replace_file(&path, |file| file.write_all(bytes));
    if written.is_err() && !replaces(args) {
        let _ = std::fs::remove_file(&path);
    }
    written.with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// A picture whose name was not given leaves earlier ones alone.
fn replaces(args: &Args) -> bool {
    args.output.is_some() || !args.draws()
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
    path.with_file_name(name)
}
