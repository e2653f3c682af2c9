//! Writes a video's frames as they come.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf, is_separator};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use burn_offload_core::storage::replace_file;
use tempfile::TempDir;

use super::Picture;
use crate::Error;
use crate::error::caught;

const MAX_FPS: u32 = 240;
/// GIF counts in hundredths of a second, and browsers slow down a frame that lasts only one.
const MAX_GIF_FPS: u32 = 50;
/// About this many pixels train a frame's palette. The encoder takes at least one in 30.
const PALETTE_PIXELS: u32 = 40_000;
/// The files in the writer's own folder.
const DRAFT: &str = "video";
const LOG: &str = "log";

/// Writes a video. What was at its path is replaced only once the new one is whole.
pub struct VideoWriter {
    path: PathBuf,
    format: Format,
    fps: u32,
    frames: u32,
    size: Option<[u32; 2]>,
    // It must end before its folder goes.
    encoder: Option<Encoder>,
    drafts: TempDir,
}

#[derive(Clone, Copy)]
enum Format {
    /// With ffmpeg's flags for the container.
    Ffmpeg(&'static str),
    Gif,
    Frames,
}

enum Encoder {
    Ffmpeg(Ffmpeg),
    Gif(gif::Encoder<BufWriter<File>>),
}

impl VideoWriter {
    /// A `.mp4` or a `.webm` needs `ffmpeg` on the PATH, and a `.gif` needs nothing. A path that ends
    /// in a slash gets `0001.png` and so on. Nothing there changes before [`finish`](Self::finish).
    pub fn new(path: impl Into<PathBuf>, fps: u32) -> Result<Self, Error> {
        let path: PathBuf = path.into();
        caught(|| {
            let format =
                match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
                    _ if Self::is_folder(&path) => Format::Frames,
                    "mp4" => Format::Ffmpeg("-movflags +faststart -f mp4"),
                    "webm" => Format::Ffmpeg("-b:v 0 -f webm"),
                    "gif" => Format::Gif,
                    _ => bail!("{} must end in .mp4, .webm, .gif or /", path.display()),
                };
            let most = if matches!(format, Format::Gif) { MAX_GIF_FPS } else { MAX_FPS };
            ensure!(
                (1..=most).contains(&fps),
                "this format takes from 1 to {most} frames a second"
            );
            if let Format::Ffmpeg(_) = format {
                Command::new("ffmpeg").arg("-version").stdin(Stdio::null()).output().context(
                    "a .mp4 or a .webm needs ffmpeg on the PATH. Install it, or name a .gif or a \
                     folder that ends in /",
                )?;
            }
            let drafts = tempfile::tempdir().context("cannot make a temporary folder")?;
            Ok(Self { path, format, fps, frames: 0, size: None, encoder: None, drafts })
        })
    }

    /// Whether a path asks for numbered frames.
    pub fn is_folder(path: &Path) -> bool {
        path.to_string_lossy().ends_with(is_separator)
    }

    /// Adds the next frame, which must have the size of the first.
    pub fn write(&mut self, frame: &Picture) -> Result<(), Error> {
        caught(|| self.add(frame).with_context(|| self.failure()))
    }

    /// Puts the video at its path.
    pub fn finish(mut self) -> Result<(), Error> {
        caught(|| self.complete().with_context(|| self.failure()))
    }

    fn add(&mut self, frame: &Picture) -> Result<()> {
        let size @ [width, height] = [frame.width, frame.height];
        ensure!(*self.size.get_or_insert(size) == size, "its frames differ in size");
        self.frames += 1;
        if self.frames == 1 {
            self.encoder = self.start(size)?;
        }
        match &mut self.encoder {
            Some(Encoder::Ffmpeg(ffmpeg)) => {
                let written =
                    ffmpeg.0.stdin.as_mut().context("ffmpeg has ended")?.write_all(&frame.rgb);
                // If it has stopped reading, its own words say why.
                if written.is_err() {
                    ffmpeg.wait(self.drafts.path())?;
                }
                Ok(written?)
            }
            Some(Encoder::Gif(encoder)) => {
                let spacing = (width * height / PALETTE_PIXELS).clamp(1, 30) as i32;
                let (width, height) = (width.try_into()?, height.try_into()?);
                let mut frame = gif::Frame::from_rgb_speed(width, height, &frame.rgb, spacing);
                let [start, end] =
                    [self.frames - 1, self.frames].map(|it| (100 * it + self.fps / 2) / self.fps);
                frame.delay = (end - start).try_into()?;
                Ok(encoder.write_frame(&frame)?)
            }
            None => {
                Ok(fs::write(self.drafts.path().join(frame_name(self.frames)), frame.to_png(&[])?)?)
            }
        }
    }

    fn start(&self, [width, height]: [u32; 2]) -> Result<Option<Encoder>> {
        let (folder, fps) = (self.drafts.path(), self.fps);
        Ok(match self.format {
            Format::Ffmpeg(container) => {
                let input = format!("-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -");
                // Players would guess the colour matrix from the size, and wrongly for large frames.
                let output = "-pix_fmt yuv420p -colorspace smpte170m -crf 18";
                let flags = ["-loglevel error", &input, output, container];
                let mut command = Command::new("ffmpeg");
                command.args(flags.iter().flat_map(|it| it.split(' ')));
                command.arg(std::path::absolute(folder.join(DRAFT))?).stdin(Stdio::piped());
                command.stdout(Stdio::null()).stderr(File::create(folder.join(LOG))?);
                Some(Encoder::Ffmpeg(Ffmpeg(command.spawn().context("could not start ffmpeg")?)))
            }
            Format::Gif => {
                let file = BufWriter::new(File::create(folder.join(DRAFT))?);
                let mut encoder =
                    gif::Encoder::new(file, width.try_into()?, height.try_into()?, &[])?;
                encoder.set_repeat(gif::Repeat::Infinite)?;
                Some(Encoder::Gif(encoder))
            }
            Format::Frames => None,
        })
    }

    fn complete(&mut self) -> Result<()> {
        ensure!(self.frames > 0, "it has no frames");
        let place = |draft: &str, path: &Path| {
            let mut draft = File::open(self.drafts.path().join(draft))?;
            replace_file(path, |file| io::copy(&mut draft, file).map(drop))
        };
        match self.encoder.take() {
            Some(Encoder::Ffmpeg(mut ffmpeg)) => ffmpeg.wait(self.drafts.path())?,
            Some(Encoder::Gif(encoder)) => encoder.into_inner()?.flush()?,
            None => {
                fs::create_dir_all(&self.path)?;
                (1..=self.frames)
                    .map(frame_name)
                    .try_for_each(|it| place(&it, &self.path.join(&it)))?;
                let later = self.path.join(frame_name(self.frames + 1));
                if later.exists() {
                    tracing::warn!(
                        "{} and those after it are frames of an earlier video",
                        later.display()
                    );
                }
                return Ok(());
            }
        }
        Ok(place(DRAFT, &self.path)?)
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

fn frame_name(number: u32) -> String {
    format!("{number:04}.png")
}

struct Ffmpeg(Child);

impl Ffmpeg {
    /// Ends its input.
    fn wait(&mut self, folder: &Path) -> Result<()> {
        let (status, said) = (self.0.wait()?, fs::read(folder.join(LOG))?);
        ensure!(
            status.success(),
            "ffmpeg failed ({status}): {}",
            String::from_utf8_lossy(&said).trim()
        );
        Ok(())
    }
}

impl Drop for Ffmpeg {
    fn drop(&mut self) {
        // It has ended already, unless the video was given up.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
