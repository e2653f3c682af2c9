//! `burn-offload generate` as a user runs it, on tiny models.

mod absurd;
mod conversation;
mod draft;
mod families;
mod folder;
mod gguf;
mod gguf_settings;
mod granite;
mod hub;
mod hub_names;
mod inspect;
mod later_families;
#[path = "../program/mod.rs"]
mod program;
mod reasoning;
mod replies;
mod sampling;
mod streams;
#[cfg(unix)]
mod terminal;
mod text;
mod usage;
mod weights;

use std::ffi::OsStr;
use std::process::Command;

use burn_offload_support::testing::Outcome;

use program::program;

fn generate(model: impl AsRef<OsStr>) -> Command {
    let mut command = program("generate");
    command.args(["--max-tokens", "6", "--model"]).arg(model);
    command
}

fn run(command: &mut Command) -> Outcome {
    Outcome::of(command)
}
