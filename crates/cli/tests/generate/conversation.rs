//! `--chat`

use serde_json::{Value, json};

use crate::folder::Folder;
use crate::generate;

const TEMPLATE: &str = "{% for it in messages %}<{{ 'user' if it.role == 'user' else 'bot' }}> \
    {{ it.content }} <end> {% endfor %}<bot>";

/// The JSON of each turn, and the errors if it failed.
pub fn chat(folder: &Folder, input: &str, flags: &[&str]) -> (Vec<Value>, Option<String>) {
    let (folder, stdin) = (folder.write(), crate::streams::input(input));
    let mut command = generate(folder.path());
    let output =
        command.current_dir(&folder).arg("--chat").args(flags).stdin(stdin).output().unwrap();
    let turns = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let errors = String::from_utf8(output.stderr).unwrap();
    (turns.map(Result::unwrap).collect(), (!output.status.success()).then_some(errors))
}

pub fn folder() -> Folder {
    Folder::new().with_text("chat_template.jinja", TEMPLATE)
}

#[test]
fn a_later_turn_reads_only_what_is_new_and_replies_as_a_fresh_run_would() {
    for flags in [&[][..], &["--draft", ".", "--draft-tokens", "20"]] {
        let (turns, error) =
            chat(&folder(), "\r\nw4 w5\r\nw6", &[flags, &["--prompt", "w1 w2 w3"]].concat());
        assert_eq!((turns.len(), error), (3, None));
        for [earlier, later] in turns.windows(2).map(|it| [&it[0], &it[1]]) {
            let [before, now] = [earlier, later].map(|it| Folder::words(&it["prompt_tokens"]));
            assert!(now.starts_with(&format!(
                "{before} {} <end> <user>",
                earlier["text"].as_str().unwrap()
            )));
            let length = earlier["prompt_tokens"].as_array().unwrap().len() as u64;
            assert!(later["cached_tokens"].as_u64() > Some(length), "{later}");
            assert_eq!(later["tokens"], folder().run(&now, &["--raw"]).json()["tokens"]);
        }
    }
}

#[test]
fn it_needs_a_template() {
    assert!(chat(&Folder::new(), "w1", &[]).1.unwrap().contains("no chat template"));
}

#[test]
fn a_full_context_drops_the_oldest_turns_but_keeps_the_system_message_and_says_so() {
    let short = folder().set("config.json", "max_position_embeddings", json!(36)).write();
    let mut command = generate(short.path());
    command.args(["--chat", "--system", "w9"]).stdin(crate::streams::input("w1\nw2\nw3\nw4"));
    let output = command.output().unwrap();
    let turns = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let prompts = Vec::from_iter(turns.map(|it| Folder::words(&it.unwrap()["prompt_tokens"])));
    let [.., last] = &prompts[..] else { panic!("there is no turn") };
    assert_eq!(prompts.len(), 4);
    assert!(last.starts_with("<bot> w9 <end> <user> w2 <end>"), "{last}");
    assert!(last.ends_with("<user> w4 <end> <bot>"), "{last}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("the oldest turn is dropped"));
}

#[test]
fn a_turn_that_is_too_long_by_itself_is_refused() {
    let short = folder().set("config.json", "max_position_embeddings", json!(12));
    let (turns, error) = chat(&short, &format!("w1\n{}", "w2 ".repeat(12)), &[]);
    assert!(turns.len() == 1 && error.unwrap().contains("context"));
}
