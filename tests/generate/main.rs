//! The `generate` example as a user runs it, on tiny models.

mod absurd;
mod conversation;
mod draft;
mod families;
mod folder;
mod gguf;
mod gguf_settings;
mod granite;
mod hub;
mod sampling;
mod streams;
mod text;
mod weights;

use std::ffi::OsStr;
use std::process::Command;

use burn_offload_support::testing::{Outcome, example};

fn generate(model: impl AsRef<OsStr>) -> Command {
    let mut command = example("generate");
    command.args(["--max-tokens", "6", "--model"]).arg(model);
    command
}

fn run(command: &mut Command) -> Outcome {
    Outcome::of(command)
}
