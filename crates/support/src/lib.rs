//! What burn-offload's examples, tests and benchmarks share, apart from models.

mod files;
mod hub;
mod terminal;
pub mod testing;
pub mod timing;

use anyhow::{Context, Result};

pub use files::{Files, read_json};
pub use terminal::{exit_with, progress_bar};

/// The bytes of this process's RAM that no file backs. It needs Linux.
pub fn anonymous_memory() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("no RssAnon")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
}
