//! A chat on a pseudo-terminal.

use rexpect::session::{PtySession, spawn_command};
use serde_json::{Value, json};

use crate::folder::Folder;
use crate::{conversation, program};

const TIMEOUT_MS: u64 = 120_000;
const CURSOR_UP: &str = "\x1b[A";
const CURSOR_LEFT: &str = "\x1b[D";
const BACKSPACE: &str = "\x7f";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";

fn start(mut command: std::process::Command) -> PtySession {
    command.arg("--chat").env("TERM", "xterm");
    let mut chat = spawn_command(command, Some(TIMEOUT_MS)).unwrap();
    chat.exp_string("> ").unwrap();
    chat
}

fn press(chat: &mut PtySession, keys: &str) {
    chat.send(keys).and_then(|_| chat.flush()).unwrap();
}

/// Types the keys, and returns the prompt of the reply to them.
fn prompt_after(chat: &mut PtySession, keys: &str) -> String {
    press(chat, keys);
    let (_, reply) = chat.exp_regex(r#"\{".*\}\r\n"#).unwrap();
    chat.exp_string("> ").unwrap();
    Folder::words(&serde_json::from_str::<Value>(&reply).unwrap()["prompt_tokens"])
}

#[test]
fn a_line_can_be_edited_dropped_and_fetched_from_the_history() {
    let (folder, mut command) = (conversation::folder().write(), program("generate"));
    command.args(["-n", "2", "-m"]).arg(folder.path());
    let mut chat = start(command);
    let edited = prompt_after(&mut chat, &format!("w13{CURSOR_LEFT}{BACKSPACE}2\r"));
    assert_eq!(edited, "<user> w23 <end> <bot>");

    press(&mut chat, &format!("w7{CTRL_C}"));
    chat.exp_string("w7").and_then(|_| chat.exp_string("> ")).unwrap();
    let repeated = prompt_after(&mut chat, &format!("{CURSOR_UP} w5\r"));
    assert!(repeated.ends_with("<end> <user> w23 w5 <end> <bot>"), "{repeated}");
    assert_eq!(repeated.matches("<user> w").count(), 2);

    press(&mut chat, CTRL_D);
    assert!(matches!(chat.process.wait(), Ok(rexpect::process::wait::WaitStatus::Exited(_, 0))));
}

#[test]
fn ctrl_c_stops_the_reply_and_the_conversation_goes_on() {
    let endless =
        conversation::folder().set("config.json", "max_position_embeddings", json!(1 << 20));
    let (folder, mut command) = (endless.write(), program::bare());
    command.args(["generate", "--backend", "cpu", "-m"]).arg(folder.path());
    let mut chat = start(command);
    for _ in 0..2 {
        press(&mut chat, "<pad>\r");
        chat.exp_regex(r"w\d+ ").unwrap();
        press(&mut chat, CTRL_C);
        chat.exp_string("It was interrupted.").and_then(|_| chat.exp_string("> ")).unwrap();
    }
}
