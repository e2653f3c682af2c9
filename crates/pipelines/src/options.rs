//! The options that every pipeline has.

use std::path::PathBuf;
use std::sync::Arc;

use burn_offload_hub::{Download, HubOptions};

use crate::events::OnLoadEvent;
use crate::{Cancel, Event, Kernels, MemorySize, StorageFormat};

/// Where and how a pipeline runs. The defaults do the best that the machine allows.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunOptions {
    /// Where to compute.
    pub processor: Processor,
    /// The type of weights and activations. The default is bf16 on CUDA, f16 on a card that is older
    /// than the RTX 30, and otherwise f32. Burn allows a process only one for each device.
    pub precision: Option<Precision>,
    /// Device memory for weights. By default a GPU gives them what activations leave, and the CPU
    /// three quarters of the available RAM.
    pub budget: Option<MemorySize>,
    /// Host memory for weights. The rest is read from disk. The default follows what is available.
    pub host_budget: Option<MemorySize>,
    /// The format that the largest model's weights rest and travel in.
    pub storage: StorageFormat,
    /// Whose kernels run.
    pub kernels: Kernels,
    /// Adapters to add to the models.
    pub loras: Vec<Lora>,
    /// Regular expressions for the tensors of a checkpoint that may go unused.
    pub allow_unused: Vec<String>,
    /// The main model's branch, tag or commit on the hub, unless its name has one after an `@`.
    pub revision: Option<String>,
    /// Whether to record a timeline, for `write_trace`.
    pub trace: bool,
    /// Stops opening and loading. A request has a flag of its own.
    pub cancel: Cancel,
}

/// Where to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Processor {
    /// A CUDA card if there is one that works, then a GPU that wgpu finds, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU, through Burn's Flex backend.
    Cpu,
    /// The first CUDA card.
    Cuda,
    /// wgpu's default adapter, even a software one. It needs the `wgpu` feature.
    Wgpu,
}

/// A float type to compute in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Single precision.
    F32,
    /// bfloat16.
    Bf16,
    /// Half precision.
    F16,
}

/// A LoRA file or folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// Where it is.
    pub path: PathBuf,
    /// 1 is what it was trained for.
    pub strength: f64,
}

impl RunOptions {
    /// For the main model. Any other has only the revision that its name gives.
    pub(crate) fn hub(&self, on_event: &OnLoadEvent) -> HubOptions {
        let (on_event, cancel) = (on_event.clone(), self.cancel.clone());
        let on_download = move |Download { file, done, total }: Download| {
            on_event(Event::Download { file, done, total });
            cancel.flow()
        };
        HubOptions { revision: self.revision.clone(), on_download: Some(Arc::new(on_download)) }
    }
}
