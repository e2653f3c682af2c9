//! Picks a backend at run time, so that the pipelines' API need not be generic over it.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use burn::prelude::Backend;
use burn::tensor::{DType, IntDType, get_device_settings, set_default_dtypes};
use burn_offload::{Loader, ModelOptions, Offload, OffloadBackend, OffloadConfig};
use burn_offload_core::device::Fault;
use burn_offload_core::storage::available_memory;

use crate::events::OnLoadEvent;
use crate::{Event, MemorySize, Precision, Processor, Report, RunOptions, StorageFormat};

/// Enough host memory for the buffers that files are read through.
const MIN_HOST_BUDGET: u64 = 64 << 20;

/// The backends that `Processor::Auto` tries, in order.
const GPUS: &[Processor] = match (cfg!(feature = "cuda"), cfg!(feature = "wgpu")) {
    (true, true) => &[Processor::Cuda, Processor::Wgpu],
    (false, true) => &[Processor::Wgpu],
    (_, false) => &[Processor::Cuda],
};

/// Work that can run on any backend.
pub(crate) trait Task {
    type Output;

    fn run<B: Backend>(self, device: &B::Device) -> Result<Self::Output>;
}

#[derive(Clone, Copy)]
pub(crate) struct Hardware {
    /// Never `Auto`.
    processor: Processor,
    pub precision: Precision,
}

impl Hardware {
    pub fn choose(options: &RunOptions) -> Result<Self> {
        let open = |processor| -> Result<Self> {
            let fastest = match processor {
                Processor::Cuda => open_cuda()?,
                Processor::Wgpu => open_wgpu(options.processor == Processor::Wgpu)?,
                Processor::Auto | Processor::Cpu => Precision::F32,
            };
            Ok(Self { processor, precision: options.precision.unwrap_or(fastest) })
        };
        if options.processor != Processor::Auto {
            let refusal = |cause| anyhow!("no usable GPU: {cause}. Use `Processor::Cpu`");
            return open(options.processor).map_err(refusal);
        }
        let mut causes = Vec::new();
        for &processor in GPUS {
            match open(processor) {
                Ok(hardware) => return Ok(hardware),
                Err(cause) => causes.push(cause.to_string()),
            }
        }
        tracing::info!("No usable GPU ({}), so this runs on the CPU.", causes.join("; "));
        open(Processor::Cpu)
    }

    pub fn is_gpu(self) -> bool {
        self.processor != Processor::Cpu
    }

    pub fn dtype(self) -> DType {
        match self.precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
            Precision::F16 => DType::F16,
        }
    }

    pub fn run<T: Task>(self, options: &RunOptions, task: T) -> Result<T::Output> {
        match self.processor {
            #[cfg(feature = "cuda")]
            Processor::Cuda => self.run_on::<burn_cuda::Cuda, T>(options, task),
            #[cfg(feature = "wgpu")]
            Processor::Wgpu => self.run_on::<burn_wgpu::Wgpu, T>(options, task),
            _ => self.run_on::<burn_flex::Flex, T>(options, task),
        }
    }

    pub fn offload<B: Backend>(
        self,
        options: &RunOptions,
        device: &B::Device,
    ) -> Result<Offload<B>> {
        let (mut budget, mut host_budget) = (options.budget, options.host_budget);
        if !self.is_gpu() && budget.is_none() {
            // On the CPU both budgets come out of RAM. A weight that is read from its file needs no
            // second copy there, but one that is packed at load has no file to go back to.
            let share = available_memory() / 4 * 3;
            let for_host =
                if options.storage == StorageFormat::Native { share / 16 } else { share / 2 };
            host_budget.get_or_insert(MemorySize::bytes(for_host.max(MIN_HOST_BUDGET)));
            budget = Some(MemorySize::bytes(share - for_host));
        }
        let mut config = OffloadConfig::new().with_trace(options.trace);
        if let Some(host_budget) = host_budget {
            config = config.with_host_budget(host_budget);
        }
        let offload = Offload::new(device, config)?;
        offload.set_weight_budget(budget)?;
        Ok(offload)
    }

    fn run_on<B: Backend, T: Task>(self, options: &RunOptions, task: T) -> Result<T::Output> {
        let device = B::Device::default();
        // A second pipeline finds the type set already, which is fine if it is the same.
        if let Err(cause) = set_default_dtypes::<B>(&device, self.dtype(), IntDType::I32) {
            let present = DType::from(get_device_settings::<B>(&device).float_dtype);
            ensure!(
                present == self.dtype(),
                "the device cannot compute in {}: {cause}. Set `RunOptions::precision` to {}",
                self.dtype().name(),
                present.name()
            );
        }
        OffloadBackend::<B>::set_kernels(&device, options.kernels);
        task.run::<B>(&device)
    }
}

/// Returns the type that the card is fastest in.
#[cfg(feature = "cuda")]
fn open_cuda() -> Result<Precision> {
    use burn_offload_core::device::cuda::Version;

    /// Tensor cores have had bf16 since the RTX 30 and the A100.
    const AMPERE: Version = Version(8, 0);
    // Without a driver or a card this is an error, where the backend itself would panic.
    Offload::<burn_cuda::Cuda>::new(&Default::default(), OffloadConfig::new())?;
    Ok(if Version::of_cards()?[0] >= AMPERE { Precision::Bf16 } else { Precision::F16 })
}

#[cfg(not(feature = "cuda"))]
fn open_cuda() -> Result<Precision> {
    anyhow::bail!("built without the `cuda` feature")
}

/// WGSL has no bf16, and f16 overflows in some models, so the default type is f32.
#[cfg(feature = "wgpu")]
fn open_wgpu(accepts_software: bool) -> Result<Precision> {
    use burn::tensor::backend::Device as _;
    use burn_wgpu::graphics::{AutoGraphicsApi, GraphicsApi};
    use burn_wgpu::{WgpuDevice, WgpuRuntime};
    use cubecl::Runtime;

    let adapters = WgpuRuntime::enumerate_all_devices(&AutoGraphicsApi::backend());
    ensure!(!adapters.is_empty(), "wgpu finds no adapter, as when there is no Vulkan driver");
    let has_gpu = adapters.iter().any(|&it| it != WgpuDevice::Cpu.to_id());
    ensure!(has_gpu || accepts_software, "wgpu finds only a software adapter");
    // The fast transport needs an `Offload` to be the first that uses the device.
    Offload::<burn_wgpu::Wgpu>::new(&Default::default(), OffloadConfig::new())?;
    Ok(Precision::F32)
}

#[cfg(not(feature = "wgpu"))]
fn open_wgpu(_: bool) -> Result<Precision> {
    anyhow::bail!("built without the `wgpu` feature")
}

/// A loader that names its model in the report and in the events of its progress.
pub(crate) fn loader<B: Backend>(
    offload: &Offload<B>,
    options: ModelOptions,
    name: &str,
    on_event: &OnLoadEvent,
) -> Loader<B> {
    let (model, on_event) = (name.to_owned(), on_event.clone());
    offload.with_options(options.with_name(name)).on_progress(move |progress| {
        on_event(Event::Load { model: &model, done: progress.done, total: progress.total });
    })
}

/// An `Offload` of any backend.
pub(crate) trait AnyOffload: Send {
    fn report(&self) -> Report;

    fn write_trace(&self, path: &Path) -> Result<()>;

    /// Lets a device that has failed be used again, if it can be.
    fn recover(&self);
}

impl<B: Backend> AnyOffload for Offload<B> {
    fn report(&self) -> Report {
        Offload::report(self)
    }

    fn write_trace(&self, path: &Path) -> Result<()> {
        Ok(Offload::write_trace(self, path)?)
    }

    fn recover(&self) {
        // If this fails too, the next request reports it.
        let _ = Fault::catch(|| {
            self.release();
            Ok(())
        });
    }
}
