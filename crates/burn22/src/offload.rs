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
use crate::model::{self, Shortfalls};
use crate::{
    DryRun, Error, Loader, MemorySize, ModelOptions, OffloadConfig, Refused, Report, WeightSource,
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

    /// Turns the model's weights back into ordinary tensors, outside the budget. Cast weights keep
    /// their rounded values. Clones of the model stay offloaded.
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
