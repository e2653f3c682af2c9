//! `burn-offload image` as a user runs it, on what `tests/fixtures/pipeline/make.py` wrote.

mod hub;
mod inspect;
mod outputs;
mod pictures;
#[path = "../program/mod.rs"]
mod program;
mod refusals;
mod variants;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use burn_offload_hub::read_json;
use burn_offload_support::testing::{Outcome, limited, stored};
use serde_json::Value;
use tempfile::TempDir;

use program::program;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/pipeline");
const TENSORS: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/pipeline/tensors.safetensors");
const PROMPT: &str = "a red kite";
/// The flags for diffusers' `picture_0`.
const KITE: [&str; 4] = ["--prompt", PROMPT, "--latents", TENSORS];

/// A working folder with a copy of the pipeline as `model`.
struct User(TempDir);

impl User {
    fn new() -> Self {
        let user = Self(tempfile::tempdir().unwrap());
        for (name, bytes) in files_in(&Path::new(FIXTURE).join("model")) {
            fs::create_dir_all(user.in_model(&name).parent().unwrap()).unwrap();
            fs::write(user.in_model(&name), bytes).unwrap();
        }
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn in_model(&self, name: &str) -> PathBuf {
        self.path("model").join(name)
    }

    fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut config = read_json(&self.in_model(name)).unwrap();
        change(&mut config);
        fs::write(self.in_model(name), config.to_string()).unwrap();
    }

    /// Leaves CLIP's tokenizer in the files that published pipelines have.
    fn split_clips_tokenizer(&self) {
        let whole = self.in_model("tokenizer/tokenizer.json");
        let model = read_json::<Value>(&whole).unwrap()["model"].take();
        let merges: Vec<[String; 2]> = serde_json::from_value(model["merges"].clone()).unwrap();
        let lines = String::from_iter(merges.iter().map(|pair| pair.join(" ") + "\n"));
        fs::write(self.in_model("tokenizer/merges.txt"), format!("#version: 0.2\n{lines}"))
            .unwrap();
        fs::write(self.in_model("tokenizer/vocab.json"), model["vocab"].to_string()).unwrap();
        fs::remove_file(whole).unwrap();
    }

    fn command(&self, model: &str) -> Command {
        self.command_of_steps(model, 3)
    }

    fn command_of_steps(&self, model: &str, steps: u16) -> Command {
        let mut command = program("image");
        let size = ["--height", "32", "--width", "48", "--steps", &steps.to_string()];
        command.current_dir(&self.0).args(size).args(["--model", model]);
        command
    }

    fn run(&self, flags: &[&str]) -> Outcome {
        Outcome::of(self.command("model").args(flags))
    }

    /// Asks for more steps than its limit of processor time allows. A run that begins to draw is
    /// killed, and so gives no error message.
    fn run_endless(&self, flags: &[&str]) -> Outcome {
        let command = self.command_of_steps("model", u16::MAX);
        Outcome::of(limited(&command, &["-t 20"]).args(flags))
    }

    fn pixels(&self, name: &str) -> Vec<u8> {
        let image::DynamicImage::ImageRgb8(picture) = image::open(self.path(name)).unwrap() else {
            panic!("it is not 8-bit RGB")
        };
        assert_eq!(picture.dimensions(), (48, 32));
        picture.into_raw()
    }

    /// The run must have drawn the picture that diffusers did in this `case`.
    #[track_caller]
    fn assert_drew(&self, outcome: &Outcome, case: &str) {
        self.assert_drew_as_in(outcome, TENSORS, case);
    }

    #[track_caller]
    fn assert_drew_as_in(&self, outcome: &Outcome, pictures: &str, case: &str) {
        let found = self.pixels(outcome.json()["outputs"][0].as_str().unwrap());
        let expected = stored(pictures, &format!("picture_{case}"));
        let furthest = expected.iter::<u8>().zip(found).map(|(a, b)| a.abs_diff(b)).max();
        assert!(furthest <= Some(1), "case {case} is off by {furthest:?}");
    }
}

/// By their names within `folder`.
fn files_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let of_entry = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_file() {
            return vec![(name, fs::read(entry.path()).unwrap())];
        }
        let inner = files_in(&entry.path()).into_iter();
        inner.map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)).collect()
    };
    fs::read_dir(folder).unwrap().map(Result::unwrap).flat_map(of_entry).collect()
}
