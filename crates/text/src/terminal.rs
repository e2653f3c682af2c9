//! How the examples report errors and progress.

use std::process::ExitCode;
use std::{io, panic};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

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

pub fn progress_bar(label: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(&format!("{label} {{wide_bar}} {{percent:>3}}%"))?;
    Ok(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
}
