//! Z-Image and Wan as a user runs them, on what `tests/fixtures/diffusion/make.py` wrote.

mod files;
#[path = "../program/mod.rs"]
mod program;
mod refusals;
mod results;
mod videos;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use burn_offload_hub::read_json;
use burn_offload_support::testing::{Outcome, stored};
use serde_json::{Value, json};
use tempfile::TempDir;

use program::program;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/diffusion");
const Z_IMAGE: &str = "z-image";
const WAN: &str = "wan";
/// The flags of a run that is soon over.
const BRIEF: [&str; 6] = ["--prompt", "a red kite", "--steps", "1", "--text-tokens", "24"];

fn fixture(name: &str) -> PathBuf {
    Path::new(FIXTURE).join(name)
}

/// A working folder with a copy of a pipeline as `model`.
struct User {
    folder: TempDir,
    family: &'static str,
}

impl User {
    fn new(family: &'static str) -> Self {
        let user = Self { folder: tempfile::tempdir().unwrap(), family };
        copy(&fixture(family), &user.path("model"));
        copy(&fixture("lora.safetensors"), &user.path("lora.safetensors"));
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let path = self.path("model").join(name);
        let mut config = read_json(&path).unwrap();
        change(&mut config);
        fs::write(path, config.to_string()).unwrap();
    }

    /// With the size that the fixture's results have.
    fn command(&self) -> Command {
        let mut command = program(if self.family == WAN { "video" } else { "image" });
        command
            .current_dir(&self.folder)
            .args(["--model", "model", "--height", "32", "--width", "48"]);
        command
    }

    /// From the fixture's noise.
    fn run(&self, flags: &[&str]) -> Outcome {
        let mut command = self.command();
        command.args(["--frames", "9"].iter().filter(|_| self.family == WAN));
        Outcome::of(command.arg("--latents").arg(self.tensors()).args(flags))
    }

    fn tensors(&self) -> PathBuf {
        fixture(&format!("{}.safetensors", self.family))
    }

    /// Of a picture, or of all the frames in a folder.
    fn pixels(&self, name: &str) -> Vec<u8> {
        let listed =
            fs::read_dir(self.path(name)).map(|all| all.map(|it| it.unwrap().path()).collect());
        let mut files: Vec<_> = listed.unwrap_or(vec![self.path(name)]);
        files.sort();
        files.iter().flat_map(|it| image::open(it).unwrap().into_rgb8().into_raw()).collect()
    }

    /// The names in the working folder that a run has made.
    fn outputs(&self) -> Vec<String> {
        let names = fs::read_dir(&self.folder).unwrap().map(|it| it.unwrap().file_name());
        let mut names = Vec::from_iter(names.map(|it| it.into_string().unwrap()));
        names.retain(|it| !["model", "lora.safetensors"].contains(&&**it));
        names.sort();
        names
    }
}

fn copy(from: &Path, to: &Path) {
    let Ok(entries) = fs::read_dir(from) else { return fs::copy(from, to).map(drop).unwrap() };
    fs::create_dir(to).unwrap();
    entries.map(Result::unwrap).for_each(|it| copy(&it.path(), &to.join(it.file_name())));
}
