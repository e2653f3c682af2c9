//! The files that a run writes: their names, and a picture's encoding.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::DType;

use crate::Args;

/// Each seed, with its file. Several files get their seeds in their names.
pub fn planned(args: &Args) -> Vec<(u64, PathBuf)> {
    let output = args.output();
    let for_seed = |seed: u64| {
        let mut name = output.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{seed}"));
        output.extension().into_iter().for_each(|it| name.extend([".".as_ref(), it]));
        (seed, if args.count == 1 { output.to_owned() } else { output.with_file_name(name) })
    };
    (0..args.count).map(|index| for_seed(args.seed.wrapping_add(index.into()))).collect()
}

/// Changes nothing on the disk.
pub fn check_writable(path: &Path, args: &Args) -> Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let loras = args.adapters.loras.iter().map(|(path, _)| ("lora", Some(path)));
    let files = [("latents", args.latents.as_ref()), ("transformer", args.transformer.as_ref())];
    for (flag, input) in loras.chain(files) {
        let input = input.and_then(|it| it.canonicalize().ok());
        ensure!(
            input.as_ref() != Some(&path),
            "--output would replace --{flag}; name another file"
        );
    }
    ensure!(!path.is_dir(), "{} is a folder; name a file", path.display());
    let opened = match path.exists() {
        true => File::options().append(true).open(&path),
        false => tempfile::tempfile_in(path.parent().unwrap_or(&path)),
    };
    opened.map(drop).with_context(|| format!("cannot write {}", path.display()))
}

pub struct Picture {
    rgb: Vec<u8>,
    width: usize,
}

impl Picture {
    /// Each tile is `[rows, width, 3]`, with values from -1 to 1.
    pub fn of<B: Backend>(tiles: Vec<Tensor<B, 3>>) -> Result<Self> {
        let (mut rgb, width) = (Vec::new(), tiles[0].dims()[1]);
        for tile in tiles {
            let values: Vec<f32> = tile.cast(DType::F32).try_into_data()?.iter().collect();
            ensure!(
                values.iter().all(|it| it.is_finite()),
                "the picture has values that are not finite. Check the weights and the inputs, and \
                 if `--dtype` is f16, use bf16"
            );
            // The conversion clamps.
            rgb.extend(values.iter().map(|it| ((it / 2.0 + 0.5) * 255.0).round() as u8));
        }
        Ok(Self { rgb, width })
    }

    pub fn write(&self, path: &Path, notes: Vec<(&str, String)>) -> Result<()> {
        let (mut file, height) = (Vec::new(), self.rgb.len() / 3 / self.width);
        let mut encoder = png::Encoder::new(&mut file, self.width.try_into()?, height.try_into()?);
        encoder.set_color(png::ColorType::Rgb);
        for (key, text) in notes {
            // More programs read the older chunk, but it has no UTF-8.
            match text.is_ascii() {
                true => encoder.add_text_chunk(key.to_owned(), text)?,
                false => encoder.add_itxt_chunk(key.to_owned(), text)?,
            }
        }
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&self.rgb)?;
        writer.finish()?;
        std::fs::write(path, file).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// What it takes to draw the picture again, under the flags' names.
pub fn notes(args: &Args, seed: u64, dtype: DType) -> Vec<(&'static str, String)> {
    let path = |path: &Option<PathBuf>| path.as_ref().map(|it| it.display().to_string());
    let storage = clap::ValueEnum::to_possible_value(&args.storage);
    let loras = args.adapters.loras.iter();
    let loras =
        Vec::from_iter(loras.map(|(path, strength)| format!("{}:{strength}", path.display())));
    let notes = [
        ("prompt", args.prompt.clone()),
        ("text-tokens", args.prompt.as_ref().map(|_| args.text_tokens.to_string())),
        ("model", path(&args.model)),
        ("transformer", path(&args.transformer)),
        ("lora", Some(loras.join("\n")).filter(|it| !it.is_empty())),
        ("embeddings", path(&args.embeddings)),
        ("latents", path(&args.latents)),
        ("seed", Some(seed.to_string())),
        ("height", Some(args.height.to_string())),
        ("width", Some(args.width.to_string())),
        ("steps", Some(args.steps.to_string())),
        ("guidance", Some(args.guidance.to_string())),
        ("dtype", Some(dtype.name().to_owned())),
        ("storage", storage.map(|it| it.get_name().to_owned())),
    ];
    notes.into_iter().filter_map(|(key, text)| Some((key, text?))).collect()
}
