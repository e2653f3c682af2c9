//! The ways in which a model joins an `Offload`.

use std::fmt::{self, Display};
use std::sync::Arc;

use burn::module::Module;
use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::Patterns;
use burn_offload_core::model::{
    Filled, Joining, Progress, ProgressCallback, Targets, name_of, refused,
};

use super::inventory::{Holds, Inventory};
use super::source::Sealed;
use super::ties::Ties;
use super::transfer::{keep_the_rest, move_to_host};
use super::{missing, packing, saving};
use crate::backend::{Capture, OnProgress, Weight};
use crate::runtime::Runtime;
use crate::{
    Checkpoint, DryRun, Error, LoadProgress, ModelOptions, OffloadBackend, Refused, StorageFormat,
    WeightSource,
};

/// An [`Offload`](crate::Offload) together with the options for a model.
#[derive(Clone)]
pub struct Loader<B: Backend> {
    pub(super) runtime: Runtime<B>,
    pub(super) options: ModelOptions,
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
    /// No initialiser runs for a weight that the source has. Of tied weights it need have only
    /// one, though a store must then allow a partial load. Any other missing weight is an error.
    /// So is an unused tensor inside one of the model's modules or lists, such as a bias or a layer.
    /// A whole part that the model does not have is named in the report.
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
        match self.check_budget(&model).map(|inventory| self.progress(&inventory)) {
            Ok(progress) => self.offload(model, &progress, self.rounds(), Vec::new()),
            Err(error) => Err(refused(error, model)),
        }
    }

    /// Tells the model's sizes and where its weights would go, without loading or initialising
    /// any. A weight that is not loaded yet is taken to have the device's default float type.
    pub fn dry_run<M: Module<OffloadBackend<B>>>(&self, model: &M) -> Result<DryRun, Error> {
        self.joining::<M>(&self.inspect(model)?)?.dry_run()
    }

    /// Like [`dry_run`](Self::dry_run), with each weight in the form that `checkpoint` has it in,
    /// such as GGUF's blocks or fp8. It refuses a checkpoint that does not fit the model.
    pub fn dry_run_from<M>(&self, model: M, checkpoint: &Checkpoint) -> Result<DryRun, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        let (model, ..) = self.fill(model, |model| checkpoint.fill(self, model))?;
        self.dry_run(&model)
    }

    /// Finds every mistake that can be found before any weight moves.
    fn inspect<M>(&self, model: &M) -> Result<Inventory<B>, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        let mut inventory = Inventory::of(model, self.runtime.padding());
        inventory.check_is_fresh_on(&self.runtime.device)?;
        Patterns::new(&self.options.allow_missing, inventory.paths())?;
        let targets = self.targets(&inventory)?;
        inventory.0.iter_mut().for_each(|entry| targets.predict_form(&mut entry.info));
        self.joining::<M>(&inventory)?.check_grouping()?;
        Ok(inventory)
    }

    fn capture<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<(M, Filled), Error>,
    ) -> Result<M, Error> {
        let (model, progress, unused) = self.fill(model, load)?;
        Ok(saving::guard(&self.runtime, self.offload(model, &progress, false, unused)?))
    }

    /// Also returns the names of the tensors that were left over. It is a function of its own as
    /// a debug build keeps each copy of the model, which can be large, on the stack.
    fn fill<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<(M, Filled), Error>,
    ) -> Result<(M, Progress, Vec<String>), Error> {
        // The budget is checked afterwards, as only the checkpoint knows the weights' types.
        let inventory = self.inspect(&model)?;
        let allowed = Patterns::new(&self.options.allow_missing, inventory.paths())?;
        let progress = self.progress(&inventory);
        drop(inventory);
        let ties = Ties::of(&model);

        let (model, filled) = Capture::run(
            self.runtime.core.weight_store(progress.total()),
            counter(&progress),
            || load(model),
        )??;
        let (model, doubts) = ties.restore(model, &allowed)?;
        let inventory = Inventory::of(&model, self.runtime.padding());
        inventory.check_is_fresh_on(&self.runtime.device)?;
        missing::check(&inventory, &filled, &doubts, &allowed)?;
        drop(inventory);
        filled.refuse_dropped()?;
        Ok((model, progress, filled.unused))
    }

    /// With `keeps_originals`, a refusal gives back the weights as they were before packing.
    fn offload<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        progress: &Progress,
        keeps_originals: bool,
        unused: Vec<String>,
    ) -> Result<M, Refused<M>> {
        let model = move_to_host(&self.runtime, model, &mut counter(progress))?;
        // Done before the kept weights return, which would each hold a large piece in place.
        self.runtime.core.free_pool();
        let original = keeps_originals.then(|| model.clone());
        let offloaded = self.pack(model, progress).and_then(|model| self.register(model, unused));
        let model = offloaded.map_err(|failure| match original {
            Some(original) => refused(failure.into(), original),
            None => failure,
        })?;
        progress.finish();
        Ok(model)
    }

    fn pack<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        progress: &Progress,
    ) -> Result<M, Refused<M>> {
        if self.options.storage == StorageFormat::Native {
            return Ok(model);
        }
        // Packing takes a while, so a budget that is sure to be too small is refused first.
        let is_sure = self.rounds();
        let checked = if is_sure { self.check_budget(&model).map(drop) } else { Ok(()) };
        let choose = |()| self.targets(&Inventory::of(&model, self.runtime.padding()));
        match checked.and_then(choose) {
            Ok(targets) => packing::pack(
                &targets,
                &self.runtime,
                model,
                progress.total(),
                &mut counter(progress),
            ),
            Err(error) => Err(refused(error, model)),
        }
    }

    fn register<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        unused: Vec<String>,
    ) -> Result<M, Refused<M>> {
        let inventory = Inventory::of(&model, self.runtime.padding());
        let has_matrices = inventory.0.iter().any(|it| it.form.is_some() && it.shape.len() > 1);
        let registered = self.joining::<M>(&inventory).and_then(|joining| {
            let weight = |index| host_weight(&inventory, index);
            let (handle, registrations) =
                joining.register(|index| weight(index).host().clone(), unused)?;
            registrations.into_iter().for_each(|(index, it)| weight(index).register(it));
            Ok(handle)
        });
        drop(inventory);
        match registered {
            Ok(model_handle) => keep_the_rest(&self.runtime, model, &model_handle, has_matrices),
            Err(error) => Err(refused(error, model)),
        }
    }

    fn check_budget<M: Module<OffloadBackend<B>>>(&self, model: &M) -> Result<Inventory<B>, Error> {
        let inventory = self.inspect(model)?;
        self.joining::<M>(&inventory)?.check_budget()?;
        Ok(inventory)
    }

    fn targets(&self, inventory: &Inventory<B>) -> Result<Targets, Error> {
        Targets::choose(&inventory.infos(), self.options.settings()?)
    }

    fn joining<'a, M>(
        &'a self,
        inventory: &'a Inventory<B>,
    ) -> Result<Joining<'a, TensorPrimitive<B>>, Error> {
        let (settings, float) = (self.options.settings()?, self.runtime.float_dtype());
        let (runtime, weights) = (&self.runtime.core, inventory.infos());
        Ok(Joining { runtime, name: name_of::<M>(settings), weights, settings, float })
    }

    fn rounds(&self) -> bool {
        self.options.settings().is_ok_and(|it| it.packing.rounds())
    }

    fn progress(&self, inventory: &Inventory<B>) -> Progress {
        Progress::new(self.on_progress.clone(), inventory.float_elements())
    }
}

fn counter(progress: &Progress) -> OnProgress {
    let progress = progress.clone();
    Box::new(move |elements| progress.add(elements))
}

fn host_weight<B: Backend>(inventory: &Inventory<B>, index: usize) -> &Weight<B> {
    match &inventory.0[index].holds {
        Holds::HostWeight(weight) => weight,
        _ => unreachable!("every offloadable weight has been moved to the host"),
    }
}

impl<B: Backend> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}
