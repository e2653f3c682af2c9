//! The ways in which a model joins an `Offload`.

use std::fmt::{self, Display};
use std::sync::Arc;

use burn::module::Module;
use burn_offload_core::error::NewError;
use burn_offload_core::model::{Filled, Load, ProgressCallback, Settings, refused};

use super::front_end::Walker;
use super::source::{Sealed, capture};
use super::ties::with_ties;
use crate::{
    Checkpoint, DryRun, Error, LoadProgress, ModelOptions, Offload, Refused, StorageFormat,
    WeightSource,
};

/// An [`Offload`] together with the options for a model.
#[derive(Clone)]
pub struct Loader {
    pub(super) walker: Walker,
    options: ModelOptions,
    on_progress: ProgressCallback,
}

impl Loader {
    pub(crate) fn new(offload: Offload, options: ModelOptions) -> Self {
        Self { walker: Walker(offload), options, on_progress: Arc::new(|_| ()) }
    }

    /// Calls `callback` as each weight is loaded or applied.
    #[must_use]
    pub fn on_progress(self, callback: impl Fn(LoadProgress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Arc::new(callback), ..self }
    }

    /// Fills a freshly initialised model from a checkpoint or a store, without the device ever
    /// holding it. Of tied weights the source need have only one. Any other missing weight is an
    /// error, and so is an unused tensor inside one of the model's modules.
    pub fn load<M: Module>(&self, model: M, source: impl WeightSource) -> Result<M, Error> {
        self.steps()?.load(model, |model, values, allowed_missing| {
            with_ties(model, allowed_missing, |model| source.fill(self, model, values))
        })
    }

    /// Like [`load`](Self::load), for a record or any other code that loads with
    /// `Param::transform_for_load`. That code must not change a weight once it has loaded it.
    pub fn load_with<M: Module, E: Display>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<M, E>,
    ) -> Result<M, Error> {
        let load = |model| Ok((load(model).map_err(Error::load)?, Filled::default()));
        self.steps()?.load(model, |model, values, allowed_missing| {
            with_ties(model, allowed_missing, |model| capture(model, values, load))
        })
    }

    /// Offloads a model that has its weights already. Parameters that are not yet initialised are
    /// initialised one at a time. A model that is refused has its weights unrounded.
    pub fn apply<M: Module>(&self, model: M) -> Result<M, Refused<M>> {
        match self.steps() {
            Ok(steps) => steps.apply(model),
            Err(error) => Err(refused(error, model)),
        }
    }

    /// Tells the model's sizes and where its weights would go, without loading or initialising any.
    pub fn dry_run<M: Module>(&self, model: &M) -> Result<DryRun, Error> {
        self.steps()?.dry_run(model)
    }

    /// Like [`dry_run`](Self::dry_run), with each weight in the form that `checkpoint` has it in,
    /// such as GGUF's blocks or fp8. It refuses a checkpoint that does not fit the model.
    pub fn dry_run_from<M: Module>(
        &self,
        model: M,
        checkpoint: &Checkpoint,
    ) -> Result<DryRun, Error> {
        self.steps()?.dry_run_filled(model, |model, values, allowed_missing| {
            with_ties(model, allowed_missing, |model| checkpoint.fill(self, model, values))
        })
    }

    pub(super) fn settings(&self) -> Result<Settings<'_>, Error> {
        Settings::of(&self.options, StorageFormat::packing)
    }

    fn steps<M: Module>(&self) -> Result<Load<'_, M, Walker>, Error> {
        Ok(Load::new(&self.walker, self.settings()?, &self.on_progress))
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}
