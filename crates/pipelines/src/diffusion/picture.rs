//! A picture's pixels, and their encodings.

use std::path::Path;

use anyhow::{Context, Result, bail};
use burn::tensor::TensorData;
use burn_offload_core::storage::replace_file;
use image::ExtendedColorType::Rgb8;
use image::codecs::jpeg::JpegEncoder;

use super::tensors::check_finite;
use crate::Error;
use crate::error::caught;

const JPEG_QUALITY: u8 = 95;

/// A picture or a frame of a video, in 8-bit RGB.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Picture {
    /// In pixels.
    pub width: u32,
    /// In pixels.
    pub height: u32,
    /// Three bytes for each pixel, row by row from the top.
    pub rgb: Vec<u8>,
}

impl Picture {
    /// Each tile is `[rows, width, 3]` in f32, with values from -1 to 1.
    pub(super) fn of(tiles: impl IntoIterator<Item = TensorData>) -> Result<Self> {
        let (mut rgb, mut width) = (Vec::new(), 0);
        for tile in tiles {
            let values = tile.as_slice::<f32>().expect("they were read as f32");
            check_finite("picture has", values)?;
            width = tile.shape[1];
            // The conversion clamps, and rounds down.
            rgb.extend(values.iter().map(|it| (it * 127.5 + 128.0) as u8));
        }
        Ok(Self { width: width.try_into()?, height: (rgb.len() / 3 / width).try_into()?, rgb })
    }

    /// Writes a `.png` or a `.jpg`. A file of that name is replaced only once the new one is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        caught(|| {
            let bytes =
                match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
                    "png" => self.to_png(&[])?,
                    "jpg" | "jpeg" => self.to_jpeg()?,
                    _ => bail!("{} must end in .png or .jpg", path.display()),
                };
            replace_file(path, |file| file.write_all(&bytes))
                .with_context(|| format!("cannot write {}", path.display()))
        })
    }

    /// A JPEG file.
    pub fn to_jpeg(&self) -> Result<Vec<u8>, Error> {
        caught(|| {
            let mut file = Vec::new();
            JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY).encode(
                &self.rgb,
                self.width,
                self.height,
                Rgb8,
            )?;
            Ok(file)
        })
    }

    /// A PNG file, with a text chunk for each key and text of `notes`.
    pub fn to_png(&self, notes: &[(&str, String)]) -> Result<Vec<u8>, Error> {
        caught(|| {
            let mut file = Vec::new();
            let mut encoder = png::Encoder::new(&mut file, self.width, self.height);
            encoder.set_color(png::ColorType::Rgb);
            // The default takes longer than decoding the picture, and saves little on a photograph.
            encoder.set_compression(png::Compression::Fast);
            for (key, text) in notes.iter().cloned() {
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
        })
    }
}
