//! This process's RAM, in bytes. It needs Linux.

use anyhow::{Context, Result};

pub fn resident_memory() -> Result<u64> {
    status("VmRSS:")
}

/// The part that no file backs.
pub fn anonymous_memory() -> Result<u64> {
    status("RssAnon:")
}

fn status(label: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(label));
    let line = line.with_context(|| format!("the process's status has no {label}"))?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
}
