//! `--draft`

use serde_json::{Value, json};

use crate::families::{expected, family};
use crate::folder::{Folder, PROMPT};
use crate::{Outcome, program, run};

fn drafted(model: &Folder, draft: &Folder, prompt: &str, flags: &[&str]) -> Outcome {
    let (model, draft, mut command) = (model.write(), draft.write(), program("generate"));
    command.arg("--model").arg(model.path()).arg("--draft").arg(draft.path());
    run(command.args(["--max-tokens", "12", "--prompt", prompt]).args(flags))
}

fn passes(outcome: &Outcome) -> u64 {
    outcome.json()["passes"].as_u64().unwrap()
}

/// A wrong mask, position or kept slot would change tokens, or reject the model's own guesses.
#[test]
fn a_model_that_drafts_for_itself_gives_its_tokens_in_few_passes() {
    let expected = expected();
    let prompt = Folder::words(&expected["prompt"]);
    for case in ["llama3", "mistral", "qwen2-window", "qwen3-moe"] {
        let flags = ["--draft-tokens", "100", "--budget", "40KiB"];
        let outcome = drafted(&family(case), &family(case), &prompt, &flags);
        assert_eq!(outcome.json()["tokens"], expected["cases"][case]["tokens"], "{case}");
        assert!(passes(&outcome) <= 6, "{case} took {}", passes(&outcome));
    }
}

#[test]
fn a_poor_draft_changes_no_token_at_any_size_sampled_or_not() {
    let (model, draft) = (family("mistral"), family("qwen3"));
    for sampling in [&[][..], &["--temperature", "0.8", "--top-p", "0.9", "--seed", "5"]] {
        let mut command = program("generate");
        let folder = model.write();
        command.arg("--model").arg(folder.path()).args(["--max-tokens", "12", "--prompt", PROMPT]);
        let plain = run(command.args(sampling));
        assert_eq!(passes(&plain), 12);
        for size in [&["--draft-tokens", "1"][..], &["--draft-tokens", "64", "--no-offload"], &[]] {
            let outcome = drafted(&model, &draft, PROMPT, &[sampling, size].concat());
            assert_eq!(outcome.tokens(), plain.tokens(), "{sampling:?} {size:?}");
        }
    }
}

#[test]
fn guesses_beyond_an_end_token_are_dropped() {
    let folder = Folder::always_saying("</s>").set("config.json", "eos_token_id", json!(2));
    assert_eq!(drafted(&folder, &folder, PROMPT, &["--draft-tokens", "8"]).tokens(), [2]);
}

#[test]
fn another_vocabulary_is_refused() {
    let tokenizer = &Folder::new().files()["tokenizer.json"];
    let mut model = serde_json::from_slice::<Value>(tokenizer).unwrap()["model"].take();
    (model["vocab"]["w0"], model["vocab"]["w1"]) = (json!(8), json!(7));
    let swapped = Folder::new().set("tokenizer.json", "model", model);
    let shorter = Folder::new().set("config.json", "vocab_size", json!(60));
    for (draft, cause) in [(swapped, "token 7 is `w1`"), (shorter, "token 60 is absent")] {
        drafted(&Folder::new(), &draft, PROMPT, &[]).assert_fails(&["another vocabulary", cause]);
    }
}
