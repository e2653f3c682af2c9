//! A loaded pipeline for pictures or videos.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::stages::{AnyStages, Watcher};
use super::{DiffusionModel, DiffusionOptions, DiffusionRequest, Latents, Picture};
use crate::error::caught;
use crate::hardware::AnyOffload;
use crate::{Cancel, Error, Event, Precision, Report};

/// Makes pictures or videos. It remembers the last prompt's embeddings, so another seed costs no
/// encoding.
pub struct DiffusionPipeline {
    pub(super) model: DiffusionModel,
    pub(super) stages: Box<dyn AnyStages>,
    pub(super) offload: Box<dyn AnyOffload>,
    pub(super) files: Vec<PathBuf>,
}

impl DiffusionPipeline {
    /// [`DiffusionModel::open`] and then [`DiffusionModel::load`].
    pub fn load(
        options: DiffusionOptions,
        on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        DiffusionModel::open(options, on_event)?.load()
    }

    /// Draws a picture. `on_event` gets the start and the end of each model's work, and each step.
    pub fn draw(
        &mut self,
        request: &DiffusionRequest,
        mut on_event: impl FnMut(Event),
    ) -> Result<Picture, Error> {
        if self.model.makes_videos() {
            return Err(Error::Failed("a video takes `denoise` and then `decode`".to_owned()));
        }
        self.check_decoder()?;
        let (latents, mut picture) = (self.denoise(request, &mut on_event)?, None);
        self.decode(&latents, &request.cancel, on_event, |it| {
            picture = Some(it);
            Ok(())
        })?;
        Ok(picture.expect("a decoder gives a picture"))
    }

    /// All of a picture or a video but its decoding.
    pub fn denoise(
        &mut self,
        request: &DiffusionRequest,
        mut on_event: impl FnMut(Event),
    ) -> Result<Latents, Error> {
        let inputs = caught(|| self.model.inputs(request))?;
        let watcher = Watcher { cancel: &request.cancel, on_event: &mut on_event };
        self.run(|stages| stages.denoise(inputs, request.seed, watcher))
    }

    /// Gives `on_picture` the picture, or each frame of the video as soon as it is made.
    pub fn decode(
        &mut self,
        latents: &Latents,
        cancel: &Cancel,
        mut on_event: impl FnMut(Event),
        mut on_picture: impl FnMut(Picture) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.check_decoder()?;
        let watcher = Watcher { cancel, on_event: &mut on_event };
        self.run(|stages| stages.decode(latents, watcher, &mut |it| Ok(on_picture(it)?)))
    }

    /// The type that it computes in.
    pub fn precision(&self) -> Precision {
        self.model.hardware.precision
    }

    /// Where the weights are, what has moved, and where the time went.
    pub fn report(&self) -> Report {
        self.offload.report()
    }

    /// The files that its weights are read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Writes a timeline that Perfetto opens. It needs
    /// [`RunOptions::trace`](crate::RunOptions::trace).
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        caught(|| self.offload.write_trace(path.as_ref()))
    }

    fn check_decoder(&self) -> Result<(), Error> {
        let lacking = || Error::Failed("decoding needs `DiffusionOptions::decoder`".to_owned());
        self.model.has_decoder().then_some(()).ok_or_else(lacking)
    }

    /// After a failure of the device, the next request can try again.
    fn run<T>(&mut self, work: impl FnOnce(&mut dyn AnyStages) -> Result<T>) -> Result<T, Error> {
        let outcome = caught(|| work(&mut *self.stages));
        if let Err(Error::Failed(_)) = outcome {
            self.offload.recover();
        }
        outcome
    }
}
