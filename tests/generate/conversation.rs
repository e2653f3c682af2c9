//! `--chat`

use serde_json::{Value, json};

use crate::folder::Folder;
use crate::generate;

const TEMPLATE: &str = "{% for it in messages %}<{{ 'user' if it.role == 'user' else 'bot' }}> \
    {{ it.content }} <end> {% endfor %}<bot>";

/// The JSON of each turn, and the errors if it failed.
fn chat(folder: &Folder, input: &str, flags: &[&str]) -> (Vec<Value>, Option<String>) {
    let (folder, stdin) = (folder.write(), crate::streams::input(input));
    let mut command = generate(folder.path());
    let output =
        command.current_dir(&folder).arg("--chat").args(flags).stdin(stdin).output().unwrap();
    let turns = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let errors = String::from_utf8(output.stderr).unwrap();
    (turns.map(Result::unwrap).collect(), (!output.status.success()).then_some(errors))
}

fn folder() -> Folder {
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
fn it_needs_a_template_and_room_in_the_context() {
    assert!(chat(&Folder::new(), "w1", &[]).1.unwrap().contains("no chat template"));
    let short = folder().set("config.json", "max_position_embeddings", json!(12));
    let (turns, error) = chat(&short, "w1\nw2 w3 w4 w5 w6 w7", &[]);
    assert!(turns.len() == 1 && error.unwrap().contains("context"));
}
