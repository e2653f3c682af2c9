//! How the examples report errors and progress.

use std::process::ExitCode;
use std::{io, panic};

use anyhow::Result;
use burn_offload_core::device::Fault;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Writes a line on stderr. Unlike `eprintln!` it does not panic if nobody is listening.
#[macro_export]
macro_rules! note {
    ($($arguments:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($arguments)*);
    }};
}

/// Turns an error or a panic into one line and an exit code.
pub fn exit_with(main: fn() -> Result<()>) -> ExitCode {
    let warnings = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    let warnings = warnings.log_internal_errors(false);
    warnings.with_writer(io::stderr).without_time().with_target(false).init();
    // An op can only panic, and one on another thread comes back to this one with its cause.
    if std::env::var_os("RUST_BACKTRACE").is_none_or(|it| it == "0") {
        panic::set_hook(Box::new(|_| ()));
    }
    let error = match Fault::catch(|| Ok(main())) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => error,
        Err(panic) => panic.into(),
    };
    if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    note!("error: {error:#}");
    ExitCode::FAILURE
}

pub fn progress_bar(label: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(&format!("{label} {{wide_bar}} {{percent:>3}}%"))?;
    Ok(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
}
