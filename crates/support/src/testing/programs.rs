//! Runs a program as a user does.

use std::process::Command;

use serde_json::Value;

/// `command` under the shell's `ulimit` with these flags. Writing too large a file is an error
/// there, as on a full disk. Windows has no such limits, and runs it without them.
pub fn limited(command: &Command, limits: &[&str]) -> Command {
    let limits = String::from_iter(limits.iter().map(|it| format!("ulimit {it} && ")));
    let mut shell = Command::new(command.get_program());
    if cfg!(unix) {
        let script = format!(r#"trap "" XFSZ; {limits}exec "$0" "$@""#);
        shell = Command::new("/bin/sh");
        shell.arg("-c").arg(script).arg(command.get_program());
    }
    shell.env_clear().args(command.get_args());
    command.get_current_dir().inspect(|folder| _ = shell.current_dir(folder));
    shell
}

/// With 4 GiB, and ended after two minutes of processor time.
pub fn with_little_memory(command: &Command) -> Command {
    limited(command, &["-d 4194304", "-t 120"])
}

pub struct Outcome {
    /// `None` if it failed.
    pub json: Option<Value>,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            json: output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap()),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// It must have succeeded.
    #[track_caller]
    pub fn json(&self) -> &Value {
        self.json.as_ref().unwrap_or_else(|| panic!("it failed: {}", self.stderr))
    }

    /// What `generate` chose.
    #[track_caller]
    pub fn tokens(&self) -> Vec<u64> {
        serde_json::from_value(self.json()["tokens"].clone()).unwrap()
    }

    #[track_caller]
    pub fn assert_says(&self, words: &[&str]) {
        for word in words {
            assert!(self.stderr.contains(word), "no `{word}` in: {}", self.stderr);
        }
    }

    #[track_caller]
    pub fn assert_fails(&self, words: &[&str]) {
        assert!(self.json.is_none(), "it succeeded: {}", self.stderr);
        self.assert_says(words);
    }
}
