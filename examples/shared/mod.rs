//! What the example programs have in common: flags, the choice of a backend, and errors.

mod flags;

use std::path::Path;
use std::process::ExitCode;
use std::{io, panic};

use anyhow::{Context, Result};
use burn::prelude::Backend;
use burn_flex::Flex;
use burn_offload::Loader;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;

#[allow(unused_imports, reason = "each example takes the flags that it has")]
pub use flags::{AllowUnused, Compute, KernelChoice, Precision, Processor, Storage};

/// Work that can run on any backend.
pub trait Task {
    fn run<B: Backend>(&self, device: &B::Device) -> Result<()>;
}

/// Turns an error or a panic into one line and an exit code.
pub fn exit_with(main: fn() -> Result<()>) -> ExitCode {
    let warnings = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    warnings.with_writer(io::stderr).without_time().with_target(false).init();
    // An op can only panic, as it does if the checkpoint changes under it. Its message is enough.
    if std::env::var_os("RUST_BACKTRACE").is_none_or(|it| it == "0") {
        panic::set_hook(Box::new(|panic| {
            eprintln!("error: {}", panic.payload_as_str().unwrap_or("a panic"))
        }));
    }
    let Ok(outcome) = panic::catch_unwind(main) else { return ExitCode::FAILURE };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

pub fn picks_gpu(processor: Processor) -> Result<bool> {
    if processor == Processor::Cpu {
        return Ok(false);
    }
    let Err(cause) = check_gpu() else { return Ok(true) };
    anyhow::ensure!(processor == Processor::Auto, "no usable GPU: {cause}. Pass `--backend cpu`");
    eprintln!("No usable GPU ({cause}), so this runs on the CPU.");
    Ok(false)
}

pub fn run(task: &impl Task, is_on_gpu: bool) -> Result<()> {
    if is_on_gpu {
        eprintln!("Using CUDA. A first run spends some minutes compiling and tuning kernels.");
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

pub fn progress_bar(label: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(&format!("{label} {{wide_bar}} {{percent:>3}}%"))?;
    Ok(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
}

pub fn with_progress_bar<B: Backend>(loader: Loader<B>) -> Result<Loader<B>> {
    let bar = progress_bar("Loading")?;
    Ok(loader.on_progress(move |progress| {
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    }))
}

#[allow(dead_code, reason = "not every example has a config")]
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || -> Result<T> {
        let text = std::fs::read_to_string(path)?;
        Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
    };
    read().with_context(|| format!("could not read {}", path.display()))
}
