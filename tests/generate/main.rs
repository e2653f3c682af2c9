//! The `generate` example as a user runs it, on tiny models. `cargo test` builds it first.

mod folder;
mod hub;
mod text;
mod weights;

use std::ffi::OsStr;
use std::process::Command;

use serde_json::Value;

struct Outcome {
    /// Absent if it failed.
    json: Option<Value>,
    stderr: String,
}

impl Outcome {
    #[track_caller]
    fn tokens(&self) -> Vec<u64> {
        let json = self.json.as_ref().unwrap_or_else(|| panic!("it failed: {}", self.stderr));
        serde_json::from_value(json["tokens"].clone()).unwrap()
    }

    #[track_caller]
    fn assert_says(&self, words: &[&str]) {
        for word in words {
            assert!(self.stderr.contains(word), "no `{word}` in: {}", self.stderr);
        }
    }

    #[track_caller]
    fn assert_fails(&self, words: &[&str]) {
        assert!(self.json.is_none(), "it succeeded: {}", self.stderr);
        self.assert_says(words);
    }
}

/// With none of this process's environment, and so none of its hub or proxy settings.
fn generate(model: impl AsRef<OsStr>) -> Command {
    let tests = std::env::current_exe().unwrap();
    let name = format!("../examples/generate{}", std::env::consts::EXE_SUFFIX);
    let example = tests.with_file_name(name);
    assert!(example.exists(), "build the example first: cargo build --example generate");
    let mut command = Command::new(example);
    command
        .env_clear()
        .args(["--backend", "cpu", "--json", "--max-tokens", "6", "--model"])
        .arg(model);
    command
}

fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    Outcome {
        json: output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap()),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}
