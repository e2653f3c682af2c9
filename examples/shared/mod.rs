//! What the examples have in common and `burn-offload-support` cannot hold, because it names this
//! crate's types or features: flags, and the choice of a backend.

mod flags;

use std::io::{self, IsTerminal};

use anyhow::Result;
use burn::prelude::Backend;
use burn_flex::Flex;
use burn_offload::Loader;
use burn_offload_support::progress_bar;
use burn_offload_text::note;

#[allow(unused_imports, reason = "each example takes the flags that it has")]
pub use flags::{AllowUnused, Compute, KernelChoice, Loras, Precision, Processor, Storage};

/// Work that can run on any backend.
pub trait Task {
    fn run<B: Backend>(&self, device: &B::Device) -> Result<()>;
}

pub fn picks_gpu(processor: Processor) -> Result<bool> {
    if processor == Processor::Cpu {
        return Ok(false);
    }
    let Err(cause) = check_gpu() else { return Ok(true) };
    anyhow::ensure!(processor == Processor::Auto, "no usable GPU: {cause}. Pass `--backend cpu`");
    note!("No usable GPU ({cause}), so this runs on the CPU.");
    Ok(false)
}

pub fn run(task: &impl Task, is_on_gpu: bool) -> Result<()> {
    run_on_backend(task, is_on_gpu).map_err(|error| {
        let text = format!("{error:#}");
        match text.contains("ModelOptions::allow_unused") {
            true => anyhow::anyhow!("{text}. Here that is --allow-unused"),
            false => error,
        }
    })
}

/// Says that what has been piped in was not read, and `why`.
#[allow(dead_code, reason = "`embed` takes no prompt")]
pub fn warn_of_unread_input(why: &str) {
    // Reading it could wait for ever, or take lines that a shell's loop has yet to read.
    #[cfg(unix)]
    if !io::stdin().is_terminal() && rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|it| it > 0)
    {
        note!("warning: the text that was piped in is not read, as {why}.");
    }
}

fn run_on_backend(task: &impl Task, is_on_gpu: bool) -> Result<()> {
    if is_on_gpu {
        note!("Using CUDA. A first run spends some minutes compiling and tuning kernels.");
        #[cfg(feature = "cuda")]
        return task.run::<burn_cuda::Cuda>(&Default::default());
    }
    task.run::<Flex>(&Default::default())
}

#[cfg(feature = "cuda")]
fn check_gpu() -> Result<()> {
    use burn_offload::{Offload, OffloadConfig};
    use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

    // CubeCL keeps its tuning between runs, but its compiled kernels only when asked to.
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.compilation.cache.get_or_insert_default();
    CubeClRuntimeConfig::set(config);

    // Without a driver or a card this is an error, where the backend itself would panic.
    Offload::<burn_cuda::Cuda>::new(&Default::default(), OffloadConfig::new())?;
    Ok(())
}

#[cfg(not(feature = "cuda"))]
fn check_gpu() -> Result<()> {
    anyhow::bail!("built without the `cuda` feature")
}

pub fn with_progress_bar<B: Backend>(loader: Loader<B>) -> Result<Loader<B>> {
    let bar = progress_bar("Loading")?;
    Ok(loader.on_progress(move |progress| {
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    }))
}
