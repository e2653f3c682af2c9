//! `burn-offload inspect`

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use burn_offload_core::size::{Rounded, size_of_at_least};
use burn_offload_pipelines::{Inspection, inspect};
use indicatif::HumanCount;

use crate::flags::ModelFlags;
use crate::terminal::{print, with_flags};

const EXAMPLES: &str = "\
Examples:
  burn-offload inspect HuggingFaceTB/SmolLM2-135M-Instruct
  burn-offload inspect model.gguf --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A language model, a diffusers pipeline or one file of weights, named as for --model
    #[arg(id = "name", value_name = "MODEL")]
    model: PathBuf,
    #[command(flatten)]
    flags: ModelFlags,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let mut found = inspect(&args.model, &args.flags.options())?;
    found.unsupported_because = found.unsupported_because.map(with_flags);
    Ok(print(if args.json { serde_json::to_string(&found)? + "\n" } else { table(&found)? })?)
}

fn table(found: &Inspection) -> Result<String> {
    let mut text = String::new();
    let mut row = |label: &str, value: String| writeln!(text, "{label:<16} {value}");
    row("architecture", found.architecture.clone().unwrap_or("unknown".to_owned()))?;
    row(
        "supported",
        found.unsupported_because.as_ref().map_or("yes".to_owned(), |it| format!("no: {it}")),
    )?;
    row("parameters", HumanCount(found.parameters).to_string())?;
    row("in its files", Rounded(found.file_bytes).to_string())?;
    for it in &found.types {
        let plural = if it.tensors == 1 { "" } else { "s" };
        row(
            &format!("  {}", it.name),
            format!("{} in {} tensor{plural}", Rounded(it.bytes), it.tensors),
        )?;
    }
    if let (Some(stored), Some(smallest)) = (found.stored_bytes, found.smallest_budget_bytes) {
        row("in memory", Rounded(stored).to_string())?;
        row("smallest budget", size_of_at_least(smallest).to_string())?;
    }
    Ok(text)
}
