//! Starts the program as a user does.

use std::process::Command;

/// With no flags, and with none of this process's hub or proxy settings.
pub fn bare() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_burn-offload"));
    // Windows opens no socket without that variable.
    command.env_clear().envs(std::env::var_os("SystemRoot").map(|it| ("SystemRoot", it)));
    command
}

/// On the CPU, and with `--json`.
pub fn program(subcommand: &str) -> Command {
    let mut command = bare();
    command.args([subcommand, "--backend", "cpu", "--json"]);
    command
}
