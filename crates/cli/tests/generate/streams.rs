//! The standard streams, and the trace's file.

use std::fs::{self, File};
use std::io::{self, Seek, Write};

use crate::folder::{Folder, PROMPT};
use crate::program::bare;
use crate::{conversation, generate, run};

pub fn input(text: &str) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_bytes()).and_then(|()| file.rewind()).unwrap();
    file
}

#[test]
fn a_prompt_can_be_piped_in_and_one_that_is_passed_over_is_reported() {
    let folder = Folder::new().write();
    let piped = run(generate(folder.path()).stdin(input(&format!("{PROMPT}\n"))));
    assert_eq!(piped.tokens(), Folder::new().tokens());
    let both = run(generate(folder.path()).args(["--prompt", PROMPT]).stdin(input("w1")));
    assert_eq!(both.tokens(), piped.tokens());
    // Only on Unix can the program tell, without reading, that some input is waiting.
    #[cfg(unix)]
    both.assert_says(&["--prompt is given"]);
}

#[test]
fn stdout_has_only_the_reply_and_stderr_one_line_unless_a_report_is_asked_for() {
    let (folder, mut command) = (conversation::folder().write(), bare());
    command
        .args(["generate", "--backend", "cpu", "-n", "6", "-p", PROMPT, "-m"])
        .arg(folder.path());
    let [brief, full] = [&[][..], &["--report"]].map(|flags| command.args(flags).output().unwrap());
    let text = conversation::folder().run(PROMPT, &[]).json()["text"].as_str().unwrap().to_owned();
    for output in [&brief, &full] {
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{text}\n"));
    }
    let line = regex::Regex::new(
        r"^Prompt: 11 tokens, [\d.]+ tokens/s\. Reply: 6 tokens, [\d.]+ tokens/s\..*\n$",
    );
    let [brief, full] = [brief, full].map(|it| String::from_utf8(it.stderr).unwrap());
    assert!(line.unwrap().is_match(&brief), "{brief}");
    assert!(full.contains("budget"), "{full}");
}

#[test]
fn a_closed_stderr_changes_nothing() {
    let (folder, (_, closed)) = (Folder::new().write(), io::pipe().unwrap());
    let outcome = run(generate(folder.path()).args(["--prompt", PROMPT]).stderr(closed));
    assert_eq!(outcome.tokens(), Folder::new().tokens());
}

#[test]
fn a_trace_replaces_no_file_of_the_model() {
    let folder = Folder::new().write();
    let traced =
        |name: &str| run(generate(folder.path()).arg("--trace").arg(folder.path().join(name)));
    for (name, bytes) in Folder::new().files() {
        traced(&name).assert_fails(&["--trace would replace --model"]);
        assert!(fs::read(folder.path().join(name)).unwrap() == bytes);
    }
    (0..2).for_each(|_| _ = traced("trace.json").json());
}
