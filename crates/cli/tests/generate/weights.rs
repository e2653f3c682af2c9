//! Configs and checkpoints that disagree.

use serde_json::json;

use crate::folder::{Folder, PROMPT};

const MODES: [&[&str]; 2] = [&[], &["--no-offload"]];

#[test]
fn more_layers_than_the_config_says_are_refused_unless_allowed() {
    for flags in MODES {
        let outcome = Folder::with_layers(3).run(PROMPT, flags);
        outcome.assert_fails(&["layers.2.mlp.up_proj.weight", "--allow-unused"]);
        let flags = [flags, &["--allow-unused", r"^model\.layers\.2"]].concat();
        let allowed = Folder::with_layers(3).run(PROMPT, &flags);
        assert_eq!(allowed.tokens(), Folder::new().tokens());
        assert!(!allowed.stderr.contains("layers.2"), "{}", allowed.stderr);
    }
}

#[test]
fn a_tie_that_the_checkpoint_contradicts_is_treated_as_transformers_does() {
    let [table, head] = ["model.embed_tokens.weight", "lm_head.weight"];
    let tied =
        |folder: &Folder| folder.clone().set("config.json", "tie_word_embeddings", json!(true));
    let without = |folder: &Folder, name| {
        let mut folder = folder.clone();
        folder.tensors.remove(name);
        folder
    };
    let (distinct, mut alike) = (Folder::new(), Folder::new());
    alike.tensors.insert(head.to_owned(), alike.tensors[table].clone());
    assert_ne!(distinct.tokens(), alike.tokens());

    for flags in MODES {
        assert_eq!(tied(&distinct).run(PROMPT, flags).tokens(), distinct.tokens());
        for folder in [alike.clone(), without(&alike, head), without(&alike, table)] {
            let outcome = tied(&folder).run(PROMPT, flags);
            assert_eq!(outcome.tokens(), alike.tokens());
            assert!(!outcome.stderr.contains("does not use"), "{}", outcome.stderr);
        }
        without(&alike, head).run(PROMPT, flags).assert_fails(&["tie_word_embeddings"]);
    }
    let bytes = |folder: &Folder| {
        tied(folder).run(PROMPT, &[]).json.unwrap()["report"]["model_bytes"].clone()
    };
    assert_eq!(bytes(&alike), bytes(&without(&alike, head)));
}

#[test]
fn a_weight_that_is_not_a_number_gives_no_reply_and_no_perplexity() {
    let (mut folder, text) = (Folder::new(), tempfile::NamedTempFile::new().unwrap());
    folder.tensors.insert("model.norm.weight".to_owned(), [f32::NAN; 32].into());
    std::fs::write(&text, PROMPT).unwrap();
    let written = folder.write();
    for flags in MODES {
        folder.run(PROMPT, flags).assert_fails(&["not finite"]);
        let mut command = crate::program("generate");
        command.arg("--model").arg(written.path()).arg("--perplexity").arg(text.path());
        crate::run(command.args(flags)).assert_fails(&["not finite"]);
    }
}
