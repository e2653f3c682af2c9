//! The handle through which users reach everything else.

use std::fmt::{self, Display};
use std::path::Path;

use burn::module::Module;
use burn_backend::Backend;

use crate::device::health;
use crate::runtime::Runtime;
use crate::{
    Adapter, AdapterHandle, DryRun, Error, Loader, MemorySize, ModelOptions, OffloadBackend,
    OffloadConfig, Refused, Report, WeightSource, kernels, model,
};

/// Owns one device's weight budget, and shares it among any number of models.
///
/// Clones refer to the same one, its models keep it alive, and every method may be called from
/// any thread at any time. `B` is the inner backend.
#[derive(Clone)]
pub struct Offload<B: Backend> {
    pub(crate) runtime: Runtime<B>,
}

impl<B: Backend> Offload<B> {
    /// Opens `device` with the fastest transport that `B` can use.
    pub fn new(device: &B::Device, config: OffloadConfig) -> Result<Self, Error> {
        Ok(Self { runtime: Runtime::open(device, &config)? })
    }

    /// Loads or applies a model with options of its own.
    pub fn with_options(&self, options: ModelOptions) -> Loader<B> {
        Loader::new(self.runtime.clone(), options)
    }

    /// [`Loader::load`] with the default options.
    pub fn load<M>(&self, model: M, source: impl WeightSource) -> Result<M, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        self.with_options(ModelOptions::new()).load(model, source)
    }

    /// [`Loader::load_with`] with the default options.
    pub fn load_with<M, E: Display>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<M, E>,
    ) -> Result<M, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        self.with_options(ModelOptions::new()).load_with(model, load)
    }

    /// [`Loader::apply`] with the default options.
    pub fn apply<M: Module<OffloadBackend<B>>>(&self, model: M) -> Result<M, Refused<M>> {
        self.with_options(ModelOptions::new()).apply(model)
    }

    /// [`Loader::dry_run`] with the default options.
    pub fn dry_run<M: Module<OffloadBackend<B>>>(&self, model: &M) -> Result<DryRun, Error> {
        self.with_options(ModelOptions::new()).dry_run(model)
    }

    /// Adds a LoRA to a loaded model, on top of any others. A `strength` of 1 is what it was
    /// trained for. If any of its layers fits nothing, the model stays as it was.
    ///
    /// The base is neither reloaded nor changed, and is all that saving or reading a weight gives.
    /// The adapter counts towards the budget, as a model of its own. Matmuls and row lookups apply
    /// it, and any other op on an adapted weight panics.
    pub fn add_adapter<M: Module<OffloadBackend<B>>>(
        &self,
        model: &mut M,
        adapter: &Adapter,
        strength: f64,
    ) -> Result<AdapterHandle, Error> {
        model::add_adapter(&self.runtime, model, adapter, strength)
    }

    /// Turns the model's weights back into ordinary tensors on the device, outside the budget.
    /// Cast weights keep their rounded values. Clones of the model stay offloaded.
    pub fn restore<M: Module<OffloadBackend<B>>>(&self, model: M) -> Result<M, Refused<M>> {
        model::restore(&self.runtime, model)
    }

    /// Writes the model as one safetensors file, in which cast weights have their narrow type and
    /// a `<name>_scale` beside them if they need one. [`Checkpoint::open`](crate::Checkpoint::open)
    /// streams that file in place, with no casting left to do.
    ///
    /// Names and axes are those that Burn's stores write. Losslessly packed weights are written
    /// as ordinary floats. A file at `path` is replaced only once the new one is whole.
    pub fn export<M: Module<OffloadBackend<B>>>(
        &self,
        model: &M,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        model::export(model, path.as_ref())
    }

    /// Changes the weight budget, or with `None` makes it automatic. If the weights take more
    /// than the new budget, this also [releases](Self::release) them. A budget that is too small
    /// changes nothing.
    pub fn set_weight_budget(&self, budget: impl Into<Option<MemorySize>>) -> Result<(), Error> {
        self.runtime.core.set_budget(budget.into())
    }

    /// Gives the device memory of all but the kept weights back to the driver. The models stay
    /// usable, and bring their weights in again as they need them.
    ///
    /// After a read has reported that the device failed or was full, this also lets it be read
    /// again. The tensors that were being computed then are lost.
    pub fn release(&self) {
        self.runtime.core.evict_all();
        health::recover::<B>(&self.runtime.device);
    }

    /// Where the weights are, what has moved, and where the time went.
    pub fn report(&self) -> Report {
        let mut report = self.runtime.core.report();
        report.kernels = kernels::launches::<B>(&self.runtime.device);
        report
    }

    /// Writes the latest copies, compute and stalls as a Chrome trace, which Perfetto opens.
    /// Needs [`OffloadConfig::with_trace`].
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.runtime.core.trace().ok_or(Error::NoTrace)?.write(path.as_ref())
    }
}

impl<B: Backend> fmt::Debug for Offload<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offload").field("device", &self.runtime.device).finish_non_exhaustive()
    }
}
