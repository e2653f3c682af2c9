//! A loaded picture pipeline.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::stages::AnyStages;
use super::{ImageModel, ImageOptions, ImageRequest, Latents, Picture};
use crate::error::caught;
use crate::hardware::AnyOffload;
use crate::{Error, Event, Precision, Report};

/// Draws pictures. It remembers the last prompt's embeddings, so another seed costs no encoding.
pub struct ImagePipeline {
    pub(super) model: ImageModel,
    pub(super) stages: Box<dyn AnyStages>,
    pub(super) offload: Box<dyn AnyOffload>,
    pub(super) files: Vec<PathBuf>,
}

impl ImagePipeline {
    /// [`ImageModel::open`] and then [`ImageModel::load`].
    pub fn load(
        options: ImageOptions,
        on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        ImageModel::open(options, on_event)?.load()
    }

    /// Draws a picture. `on_event` gets the start and the end of each model's work, and each step.
    pub fn draw(
        &mut self,
        request: &ImageRequest,
        mut on_event: impl FnMut(Event),
    ) -> Result<Picture, Error> {
        if !self.model.has_decoder() {
            return Err(Error::Failed("a picture needs `ImageOptions::decoder`".to_owned()));
        }
        let latents = self.denoise(request, &mut on_event)?;
        request.cancel.check()?;
        self.run(|stages| stages.decode(latents, &mut on_event))
    }

    /// The same without the last stage.
    pub fn denoise(
        &mut self,
        request: &ImageRequest,
        mut on_event: impl FnMut(Event),
    ) -> Result<Latents, Error> {
        let inputs = caught(|| self.model.inputs(request))?;
        self.run(|stages| stages.denoise(request, inputs, &mut on_event))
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

    /// After a failure of the device, the next request can try again.
    fn run<T>(&mut self, work: impl FnOnce(&mut dyn AnyStages) -> Result<T>) -> Result<T, Error> {
        let outcome = caught(|| work(&mut *self.stages));
        if let Err(Error::Failed(_)) = outcome {
            self.offload.recover();
        }
        outcome
    }
}
