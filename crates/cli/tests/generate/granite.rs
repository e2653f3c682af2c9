//! A tiny random mixture of experts, which transformers saved.

use burn_offload_support::testing::Outcome;
use serde_json::{Value, json};

use crate::folder::{Folder, PROMPT};
use crate::program;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/granite");

fn read(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(format!("{FIXTURE}/{name}")).unwrap()).unwrap()
}

fn granite(rename: impl Fn(&str) -> String) -> Folder {
    Folder::saved(FIXTURE, rename)
}

#[test]
fn it_gives_transformers_tokens_under_either_naming_and_a_small_budget() {
    let newer = |name: &str| {
        name.replace("input_linear.weight", "experts.gate_up_proj")
            .replace("output_linear.weight", "experts.down_proj")
            .replace("router.layer", "router")
    };
    for folder in [granite(str::to_owned), granite(newer)] {
        let [offloaded, resident] =
            [&["--budget", "56KiB"][..], &["--no-offload"]].map(|it| folder.run(PROMPT, it));
        assert_eq!(offloaded.json()["tokens"], read("expected.json")["tokens"]);
        assert_eq!(offloaded.tokens(), resident.tokens());
        assert!(offloaded.json()["report"]["cache_hit_rate"].as_f64() > Some(0.0));
    }
}

/// Tokens alone would not show a wrong `logits_scaling`.
#[test]
fn it_gives_transformers_loss() {
    let folder = granite(str::to_owned).with_text("text", PROMPT).write();
    let flags = ["--model", ".", "--perplexity", "text"];
    let outcome = Outcome::of(program("generate").current_dir(folder.path()).args(flags));
    let loss = outcome.json()["perplexity"].as_f64().unwrap().ln();
    assert!((loss - read("expected.json")["loss"].as_f64().unwrap()).abs() < 1e-4, "{loss}");
}

#[test]
fn more_experts_for_a_token_than_there_are_is_refused() {
    let folder = granite(str::to_owned).set("config.json", "num_experts_per_tok", json!(9));
    folder.run(PROMPT, &[]).assert_fails(&["config.json", "num_experts_per_tok"]);
}
