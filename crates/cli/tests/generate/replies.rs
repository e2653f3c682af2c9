//! Where a reply begins and ends.

use serde_json::{Value, json};

use crate::folder::{Folder, PROMPT};
use crate::{Outcome, conversation, program, run};

fn unlimited(folder: &Folder) -> Outcome {
    run(program("generate").args(["--prompt", PROMPT, "--model"]).arg(folder.write().path()))
}

fn ending(outcome: &Outcome) -> (usize, &Value) {
    (outcome.tokens().len(), &outcome.json()["stop_reason"])
}

#[test]
fn by_default_it_runs_until_the_model_ends_it_or_the_context_is_full() {
    let endless =
        Folder::always_saying("<pad>").set("config.json", "max_position_embeddings", json!(108));
    let outcome = unlimited(&endless);
    assert_eq!(ending(&outcome), (100, &json!("context_full")));
    outcome.assert_says(&["context is full"]);

    let ended = Folder::always_saying("<end>").set("config.json", "eos_token_id", json!(5));
    assert_eq!(ending(&unlimited(&ended)), (1, &json!("end")));
    let limited = endless.set("generation_config.json", "max_new_tokens", json!(3));
    assert_eq!(ending(&unlimited(&limited)), (3, &json!("max_tokens")));
}

#[test]
fn it_ends_before_a_stop_string_even_one_that_spans_tokens() {
    let whole = Folder::new().run(PROMPT, &[]);
    let text = whole.json()["text"].as_str().unwrap();
    let stop = text.split_whitespace().skip(2).take(2).collect::<Vec<_>>().join(" ");
    let stop = &stop[1..stop.len() - 1];
    let stopped = Folder::new().run(PROMPT, &["--stop", "never", "--stop", stop]);
    assert_eq!(stopped.json()["text"], text[..text.find(stop).unwrap()]);
    assert_eq!(stopped.json()["stop_reason"], "stop_string");
    assert!(stopped.tokens().len() < whole.tokens().len());
}

#[test]
fn a_system_message_comes_first_and_is_never_passed_over() {
    let outcome = conversation::folder().run("w1", &["--system", "w9"]);
    assert_eq!(
        Folder::words(&outcome.json()["prompt_tokens"]),
        "<bot> w9 <end> <user> w1 <end> <bot>"
    );

    let deaf = Folder::new().with_text("chat_template.jinja", "{{ messages[-1].content }}");
    for folder in [deaf, Folder::new()] {
        folder.run("w1", &["--system", "w9"]).assert_fails(&["system"]);
    }
}
