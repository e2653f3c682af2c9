//! The ways in which a model joins an `Offload`.

use std::fmt::{self, Display};
use std::sync::Arc;

use burn::module::Module;
use burn_backend::Backend;
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::Patterns;
use burn_offload_core::model::{
    Filled, Load, Loaded, Progress, ProgressCallback, Settings, refused,
};

use super::front_end::counter;
use super::saving;
use super::source::Sealed;
use super::ties;
use crate::backend::Capture;
use crate::runtime::Runtime;
use crate::{
    Checkpoint, DryRun, Error, LoadProgress, ModelOptions, OffloadBackend, Refused, StorageFormat,
    WeightSource,
};

/// An [`Offload`](crate::Offload) together with the options for a model.
#[derive(Clone)]
pub struct Loader<B: Backend> {
    pub(super) runtime: Runtime<B>,
    options: ModelOptions,
    on_progress: ProgressCallback,
}

impl<B: Backend> Loader<B> {
    pub(crate) fn new(runtime: Runtime<B>, options: ModelOptions) -> Self {
        Self { runtime, options, on_progress: Arc::new(|_| ()) }
    }

    /// Calls `callback` as each weight is loaded or applied.
    #[must_use]
    pub fn on_progress(self, callback: impl Fn(LoadProgress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Arc::new(callback), ..self }
    }

    /// Fills a freshly initialised model from a checkpoint or a store, without the device
    /// ever holding it.
    ///
    /// No initialiser runs for a weight that the source has. Of tied weights it need have only one,
    /// though a store must then allow a partial load. Any other missing weight is an error. So is
    /// an unused tensor inside one of the model's modules or lists, such as a bias or a layer. A
    /// whole part that the model does not have is named in the report.
    pub fn load<M>(&self, model: M, source: impl WeightSource) -> Result<M, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        self.capture(model, |model| source.fill(self, model))
    }

    /// Like [`load`](Self::load), for a recorder or any other loading code. The tensors that
    /// `load` makes from data on this thread go to host memory, or beyond its budget to a
    /// spill file.
    pub fn load_with<M, E: Display>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<M, E>,
    ) -> Result<M, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        self.capture(model, |model| Ok((load(model).map_err(Error::load)?, Filled::default())))
    }

    /// Offloads a model that has its weights already. Parameters that are not yet initialised
    /// are initialised one at a time, so the model need never be whole on the device. A model
    /// that is refused has its weights unrounded.
    pub fn apply<M: Module<OffloadBackend<B>>>(&self, model: M) -> Result<M, Refused<M>> {
        match self.steps() {
            Ok(steps) => steps.apply(model),
            Err(error) => Err(refused(error, model)),
        }
    }

    /// Tells the model's sizes and where its weights would go, without loading or initialising
    /// any. A weight that is not loaded yet is taken to have the device's default float type.
    pub fn dry_run<M: Module<OffloadBackend<B>>>(&self, model: &M) -> Result<DryRun, Error> {
        self.steps()?.dry_run(model)
    }

    /// Like [`dry_run`](Self::dry_run), with each weight in the form that `checkpoint` has it in,
    /// such as GGUF's blocks or fp8. It refuses a checkpoint that does not fit the model.
    pub fn dry_run_from<M>(&self, model: M, checkpoint: &Checkpoint) -> Result<DryRun, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        self.steps()?.dry_run_filled(model, self.filling(|model| checkpoint.fill(self, model)))
    }

    pub(super) fn settings(&self) -> Result<Settings<'_>, Error> {
        Settings::of(&self.options, StorageFormat::packing)
    }

    fn steps<M: Module<OffloadBackend<B>>>(&self) -> Result<Load<'_, M, Runtime<B>>, Error> {
        Ok(Load::new(&self.runtime, self.settings()?, &self.on_progress))
    }

    fn capture<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<(M, Filled), Error>,
    ) -> Result<M, Error> {
        Ok(saving::guard(&self.runtime, self.steps()?.load(model, self.filling(load))?))
    }

    /// Runs `load` so that the tensors which it makes go to the host, and ties weights again after
    /// it.
    fn filling<M: Module<OffloadBackend<B>>>(
        &self,
        load: impl FnOnce(M) -> Result<(M, Filled), Error>,
    ) -> impl FnOnce(M, Progress, &Patterns) -> Loaded<M, Progress> {
        |model, progress, allowed_missing| {
            let (transposed, store) =
                (ties::transposed(&model), self.runtime.core.weight_store(progress.total()));
            let (model, filled) = Capture::run(store, counter(&progress), || load(model))??;
            let (model, doubts) = ties::restore(model, transposed, allowed_missing)?;
            Ok((Box::new(model), progress, Filled { doubts, ..filled }))
        }
    }
}

impl<B: Backend> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}
