//! The program's version, help and completions.

use crate::program::bare;

fn stdout(arguments: &[&str]) -> String {
    let output = bare().args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_tells_its_version() {
    assert_eq!(stdout(&["--version"]), format!("burn-offload {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn the_examples_in_the_help_use_only_flags_that_their_commands_have() {
    for command in [&[][..], &["generate"], &["image"], &["inspect"]] {
        let help = stdout(&[command, &["--help"]].concat());
        let (_, examples) = help.split_once("Examples:").unwrap();
        for example in examples.split("  burn-offload ").skip(1) {
            let mut words = example.split_whitespace();
            let help = stdout(&[words.next().unwrap(), "--help"]);
            let (flags, _) = help.split_once("Examples:").unwrap();
            let flags = Vec::from_iter(flags.split_whitespace());
            assert!(
                words.filter(|it| it.starts_with("--")).all(|it| flags.contains(&it)),
                "{example}"
            );
        }
    }
}

#[test]
fn each_shell_gets_completions() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(stdout(&["completions", shell]).contains("host-budget"), "{shell}");
    }
}
