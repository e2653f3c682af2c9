//! Prepares an image as DINOv2's own preprocessor does.

use std::path::Path;

use anyhow::{Context, Result};
use burn::tensor::TensorData;
use image::ImageReader;
use image::imageops::{self, FilterType};

const SHORTER_SIDE: u64 = 256;
const CROP: u32 = 224;
/// ImageNet's, for red, green and blue.
const MEANS: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];

/// The middle of the image, as `[1, 3, 224, 224]`.
pub fn read(path: &Path) -> Result<TensorData> {
    let decode = || anyhow::Ok(ImageReader::open(path)?.with_guessed_format()?.decode()?);
    let image = decode()
        .with_context(|| format!("could not read {} as a PNG or JPEG", path.display()))?
        .into_rgb8();
    let shortest = u64::from(image.width().min(image.height()));
    let [width, height] = [image.width(), image.height()]
        .map(|side| (u64::from(side) * SHORTER_SIDE / shortest) as u32);
    let resized = imageops::resize(&image, width, height, FilterType::CatmullRom);
    let middle = imageops::crop_imm(&resized, (width - CROP) / 2, (height - CROP) / 2, CROP, CROP)
        .to_image();

    let plane = |channel: usize| {
        middle
            .pixels()
            .map(move |it| (f32::from(it[channel]) / 255.0 - MEANS[channel]) / DEVIATIONS[channel])
    };
    Ok(TensorData::new((0..3).flat_map(plane).collect(), [1, 3, CROP as usize, CROP as usize]))
}
