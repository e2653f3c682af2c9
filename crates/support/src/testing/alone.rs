//! Runs a test in a process of its own, for state that a process has only once.

use std::env;
use std::process::Command;

const IS_ALONE: &str = "BURN_OFFLOAD_TEST_IS_ALONE";

/// Whether this process is one that [`this_test`] has started.
pub fn is_alone() -> bool {
    env::var_os(IS_ALONE).is_some()
}

/// The test harness names a test's thread after the test.
pub fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(std::thread::current().name().unwrap());
    command.args(["--exact", "--include-ignored", "--nocapture"]).env(IS_ALONE, "1");
    command
}

/// Returns all that it has printed.
#[track_caller]
pub fn passes(test: &mut Command) -> String {
    let output = test.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(text.contains("1 passed"), "{test:?}: {text}");
    text
}

pub fn alone(test: impl FnOnce()) {
    if is_alone() { test() } else { drop(passes(&mut this_test())) }
}
