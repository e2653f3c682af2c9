//! A picture's pixels, and their encodings.

use std::path::PathBuf;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::DType;
use image::ExtendedColorType::Rgb8;
use image::codecs::jpeg::JpegEncoder;

use crate::Args;
use crate::tensors::finite;

const JPEG_QUALITY: u8 = 95;

pub struct Picture {
    rgb: Vec<u8>,
    width: usize,
}

impl Picture {
    /// Each tile is `[rows, width, 3]`, with values from -1 to 1.
    pub fn of<B: Backend>(tiles: Vec<Tensor<B, 3>>) -> Result<Self> {
        let (mut rgb, width) = (Vec::new(), tiles[0].dims()[1]);
        for tile in tiles {
            let values: Vec<f32> = finite("picture has", tile)?.iter().collect();
            // The conversion clamps.
            rgb.extend(values.iter().map(|it| ((it / 2.0 + 0.5) * 255.0).round() as u8));
        }
        Ok(Self { rgb, width })
    }

    fn size(&self) -> Result<[u32; 2]> {
        Ok([self.width.try_into()?, (self.rgb.len() / 3 / self.width).try_into()?])
    }

    pub fn jpeg(&self) -> Result<Vec<u8>> {
        let (mut file, [width, height]) = (Vec::new(), self.size()?);
        JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY)
            .encode(&self.rgb, width, height, Rgb8)?;
        Ok(file)
    }

    pub fn png(&self, notes: Vec<(&str, String)>) -> Result<Vec<u8>> {
        let (mut file, [width, height]) = (Vec::new(), self.size()?);
        let mut encoder = png::Encoder::new(&mut file, width, height);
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
        Ok(file)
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
