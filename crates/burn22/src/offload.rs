//! The handle through which users reach everything else.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burn::module::Module;
use burn::tensor::Device;
use burn_offload_core::error::NewError;
use burn_offload_core::runtime::Runtime;

use crate::device::{self, Onloaded, Transport};
use crate::kernels;
use crate::model::{self, Shortfalls};
use crate::{
    Adapter, AdapterHandle, DryRun, Error, Loader, MemorySize, ModelOptions, OffloadConfig,
    Refused, Report, WeightSource,
};

/// Owns one device's weight budget, and shares it among any number of models.
///
/// Clones refer to the same one, its models keep it alive, and every method may be called from
/// any thread at any time.
#[derive(Clone)]
pub struct Offload {
    pub(crate) runtime: Arc<Runtime<Onloaded>>,
    pub(crate) device: Device,
    pub(crate) shortfalls: Arc<Shortfalls>,
    outlived: Arc<AtomicU64>,
}

impl Offload {
    /// A device of CubeCL's needs its feature of this crate.
    pub fn new(device: &Device, config: OffloadConfig) -> Result<Self, Error> {
        let (device, outlived) = (device.clone().without_autodiff(), Arc::default());
        let transport = device::open(&device, &outlived).map_err(Error::device)?;
        Self::over(transport, device, outlived, &config)
    }

    pub(crate) fn over(
        transport: Transport,
        device: Device,
        outlived: Arc<AtomicU64>,
        config: &OffloadConfig,
    ) -> Result<Self, Error> {
        let runtime = Arc::new(Runtime::new(transport, config)?);
        runtime.host().check_budget()?;
        Ok(Self { runtime, device, shortfalls: Arc::default(), outlived })
    }

    /// Loads or applies a model with options of its own.
    pub fn with_options(&self, options: ModelOptions) -> Loader {
        Loader::new(self.clone(), options)
    }

    /// [`Loader::load`] with the default options.
    pub fn load<M: Module>(&self, model: M, source: impl WeightSource) -> Result<M, Error> {
        self.with_options(ModelOptions::new()).load(model, source)
    }

    /// [`Loader::load_with`] with the default options.
    pub fn load_with<M: Module, E: Display>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<M, E>,
    ) -> Result<M, Error> {
        self.with_options(ModelOptions::new()).load_with(model, load)
    }

    /// [`Loader::apply`] with the default options.
    pub fn apply<M: Module>(&self, model: M) -> Result<M, Refused<M>> {
        self.with_options(ModelOptions::new()).apply(model)
    }

    /// [`Loader::dry_run`] with the default options.
    pub fn dry_run<M: Module>(&self, model: &M) -> Result<DryRun, Error> {
        self.with_options(ModelOptions::new()).dry_run(model)
    }

    /// Adds a LoRA to a loaded model, on top of any others. A `strength` of 1 is what it was
    /// trained for. If any of its layers fits nothing, the model stays as it was.
    ///
    /// `val()` then gives each weight with the adapter merged in. The base is neither reloaded nor
    /// changed, and is all that saving gives. The adapter counts towards the budget.
    pub fn add_adapter<M: Module>(
        &self,
        model: &mut M,
        adapter: &Adapter,
        strength: f64,
    ) -> Result<AdapterHandle, Error> {
        model::add_adapter(self, model, adapter, strength)
    }

    /// Writes the model as one safetensors file, in which cast weights have their narrow type and
    /// a `<name>_scale` beside them if they need one. [`Checkpoint::open`](crate::Checkpoint::open)
    /// streams that file in place. A file at `path` is replaced only once the new one is whole.
    pub fn export<M: Module>(&self, model: &M, path: impl AsRef<Path>) -> Result<(), Error> {
        model::export(model, path.as_ref())
    }

    /// Turns the model's weights back into ordinary tensors, outside the budget. Cast weights keep
    /// their rounded values, and adapters stay attached. Clones of the model stay offloaded.
    pub fn restore<M: Module>(&self, model: M) -> Result<M, Refused<M>> {
        model::restore(model)
    }

    /// Changes the weight budget, or with `None` makes it automatic. A budget that is too small
    /// changes nothing.
    pub fn set_weight_budget(&self, budget: impl Into<Option<MemorySize>>) -> Result<(), Error> {
        self.runtime.set_budget(budget.into())
    }

    /// Frees the device memory of all but the kept weights. The models stay usable.
    pub fn release(&self) {
        self.runtime.evict_all();
    }

    /// Where the weights are, what has moved, and where the time went.
    pub fn report(&self) -> Report {
        let (mut report, outlived) = (self.runtime.report(), self.outlived.load(Relaxed));
        report.kernels = kernels::launches(&self.device);
        report.temporary_copies += outlived;
        report.limit += &self.shortfalls.describe(&report, outlived);
        report
    }

    /// Writes the latest copies, compute and stalls as a Chrome trace, which Perfetto opens.
    /// Needs [`OffloadConfig::with_trace`].
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.runtime.trace().ok_or(Error::NoTrace)?.write(path.as_ref())
    }
}

impl fmt::Debug for Offload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offload").field("device", &self.device).finish_non_exhaustive()
    }
}
