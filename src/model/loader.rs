//! The ways in which a model joins an `Offload`.

use std::any::type_name;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::Module;
use burn_backend::Backend;

use super::arrangement::{Arrangement, Choices};
use super::inventory::{Holds, Inventory};
use super::options::Patterns;
use super::packing::Targets;
use super::residence::{keep_the_rest, move_to_host};
use super::source::Filled;
use super::ties::Ties;
use super::{dry_run, missing, saving};
use crate::backend::{Capture, OnProgress};
use crate::error::unused_warning;
use crate::runtime::{GroupContents, ModelContents, Runtime};
use crate::{DryRun, Error, ModelOptions, OffloadBackend, Refused, StorageFormat, WeightSource};

/// How far a load has come, counted in the elements of the model's float weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// Elements on the host so far.
    pub done: u64,
    /// Elements in all. The last call has `done == total`.
    pub total: u64,
}

type Callback = Arc<dyn Fn(LoadProgress) + Send + Sync>;

/// An [`Offload`](crate::Offload) together with the options for a model.
#[derive(Clone)]
pub struct Loader<B: Backend> {
    pub(super) runtime: Arc<Runtime<B>>,
    pub(super) options: ModelOptions,
    on_progress: Callback,
}

impl<B: Backend> Loader<B> {
    pub(crate) fn new(runtime: Arc<Runtime<B>>, options: ModelOptions) -> Self {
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
    /// Tensors that the model does not use are named in a warning and in the report.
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
        match self.check_budget(&model).map(|inventory| self.meter(&inventory)) {
            Ok(meter) => self.adopt(model, &meter, self.options.storage.rounds(), Vec::new()),
            Err(error) => Err(Refused::new(error, model)),
        }
    }

    /// Tells the model's sizes and where its weights would go, without loading or initialising
    /// any. A weight that is not loaded yet is taken to have the device's default float type.
    pub fn dry_run<M: Module<OffloadBackend<B>>>(&self, model: &M) -> Result<DryRun, Error> {
        let (inventory, choices) = self.survey(model)?;
        Ok(dry_run::describe(&self.runtime, self.name::<M>(), &inventory, choices))
    }

    /// Finds every mistake that can be found before any weight moves.
    fn survey<M>(&self, model: &M) -> Result<(Inventory<B>, Choices), Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        let mut inventory = Inventory::of(model, self.runtime.padding());
        inventory.check_is_fresh_on(self.runtime.device())?;
        Patterns::new(&self.options.allow_missing, inventory.paths())?;
        Targets::choose(&inventory, &self.options)?.foresee(&mut inventory);
        let choices = Choices::new(&inventory, &self.options)?;
        Ok((inventory, choices))
    }

    fn capture<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<(M, Filled), Error>,
    ) -> Result<M, Error> {
        let (model, meter, unused) = self.fill(model, load)?;
        Ok(saving::guard(&self.runtime, self.adopt(model, &meter, false, unused)?))
    }

    /// Also returns the names of the tensors that were left over. It is a function of its own as
    /// a debug build keeps each copy of the model, which can be large, on the stack.
    fn fill<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<(M, Filled), Error>,
    ) -> Result<(M, Meter, Vec<String>), Error> {
        // The budget is checked afterwards, as only the checkpoint knows the weights' types.
        let (inventory, _) = self.survey(&model)?;
        let allowed = Patterns::new(&self.options.allow_missing, inventory.paths())?;
        let meter = self.meter(&inventory);
        drop(inventory);
        let ties = Ties::of(&model);

        let (model, filled) =
            Capture::run(self.runtime.keeper(meter.total), meter.counter(), || load(model))??;
        let (model, doubts) = ties.restore(model, &allowed)?;
        let inventory = Inventory::of(&model, self.runtime.padding());
        inventory.check_is_fresh_on(self.runtime.device())?;
        missing::check(&inventory, &filled, &doubts, &allowed)?;
        drop(inventory);
        if !filled.unused.is_empty() {
            tracing::warn!("{}", unused_warning(&self.name::<M>(), &filled.unused));
        }
        Ok((model, meter, filled.unused))
    }

    /// With `keeps_originals`, a refusal gives back the weights as they were before packing.
    fn adopt<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        meter: &Meter,
        keeps_originals: bool,
        unused: Vec<String>,
    ) -> Result<M, Refused<M>> {
        let model = move_to_host(&self.runtime, model, &mut meter.counter())?;
        // Done before the kept weights return, which would each hold a large piece in place.
        self.runtime.free_pool();
        let original = keeps_originals.then(|| model.clone());
        let adopted = self.pack(model, meter).and_then(|model| self.register(model, unused));
        let model = adopted.map_err(|refused| match original {
            Some(original) => Refused::new(refused.into(), original),
            None => refused,
        })?;
        (meter.callback)(LoadProgress { done: meter.total, total: meter.total });
        tracing::info!(model = self.name::<M>(), "offloaded");
        Ok(model)
    }

    fn pack<M: Module<OffloadBackend<B>>>(&self, model: M, meter: &Meter) -> Result<M, Refused<M>> {
        if self.options.storage == StorageFormat::Native {
            return Ok(model);
        }
        // Packing takes a while, so a budget that is sure to be too small is refused first.
        let is_sure = self.options.storage.rounds();
        let checked = if is_sure { self.check_budget(&model).map(drop) } else { Ok(()) };
        let choose =
            |()| Targets::choose(&Inventory::of(&model, self.runtime.padding()), &self.options);
        match checked.and_then(choose) {
            Ok(targets) => targets.pack(&self.runtime, model, meter.total, &mut meter.counter()),
            Err(error) => Err(Refused::new(error, model)),
        }
    }

    fn register<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        unused: Vec<String>,
    ) -> Result<M, Refused<M>> {
        let inventory = Inventory::of(&model, self.runtime.padding());
        let has_matrices = inventory.0.iter().any(|it| it.form.is_some() && it.shape.len() > 1);
        let registered = Choices::new(&inventory, &self.options).and_then(|choices| {
            let others = self.runtime.commitments();
            let arrangement = choices.pick(&others);
            arrangement.joining(&others).check()?;
            self.runtime.make_room(arrangement.kept_bytes)?;
            self.runtime.register(self.contents::<M>(&inventory, arrangement, unused))
        });
        drop(inventory);
        match registered {
            Ok(claim) => keep_the_rest(model, &claim, has_matrices),
            Err(error) => Err(Refused::new(error, model)),
        }
    }

    fn check_budget<M: Module<OffloadBackend<B>>>(&self, model: &M) -> Result<Inventory<B>, Error> {
        let ((inventory, choices), others) = (self.survey(model)?, self.runtime.commitments());
        choices.pick(&others).joining(&others).check()?;
        Ok(inventory)
    }

    fn contents<M>(
        &self,
        inventory: &Inventory<B>,
        arrangement: Arrangement,
        unused_tensors: Vec<String>,
    ) -> ModelContents<B> {
        let entries = &inventory.0;
        let weight = |&index: &usize| match &entries[index].holds {
            Holds::HostWeight(weight) => (entries[index].path.clone(), weight.clone()),
            _ => unreachable!("every offloadable weight has been moved to the host"),
        };
        let groups = arrangement.groups.into_iter().map(|group| GroupContents {
            weights: group.members.iter().map(weight).collect(),
            scratch_bytes: group.scratch_bytes(),
            name: group.name,
            is_table: group.is_table,
        });
        ModelContents {
            name: self.name::<M>(),
            groups: groups.collect(),
            kept_data_bytes: arrangement.kept.iter().map(|&index| entries[index].data_bytes).sum(),
            kept_bytes: arrangement.kept_bytes,
            has_native_storage: self.options.storage == StorageFormat::Native,
            unused_tensors,
        }
    }

    fn name<M>(&self) -> String {
        let without_generics = type_name::<M>().split('<').next().unwrap_or_default();
        let of_type = || without_generics.rsplit("::").next().unwrap_or_default().to_owned();
        self.options.name.clone().unwrap_or_else(of_type)
    }

    fn meter(&self, inventory: &Inventory<B>) -> Meter {
        let (callback, total) = (self.on_progress.clone(), inventory.float_elements());
        Meter { callback, total, done: Arc::default() }
    }
}

impl<B: Backend> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}

#[derive(Clone)]
struct Meter {
    callback: Callback,
    done: Arc<AtomicU64>,
    total: u64,
}

impl Meter {
    fn counter(&self) -> OnProgress {
        let Self { callback, done, total } = self.clone();
        Box::new(move |elements| {
            let done = done.fetch_add(elements, Ordering::Relaxed) + elements;
            callback(LoadProgress { done: done.min(total), total });
        })
    }
}
