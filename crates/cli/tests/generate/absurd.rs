//! Input that would take all the time or memory there is gets a refusal.

use std::fs;

use burn_offload_support::testing::{File, Outcome, with_little_memory};
use serde_json::{Map, json};

use crate::families::family;
use crate::folder::{Folder, PROMPT, noise};
use crate::streams::input;
use crate::{generate, run};

fn capped(folder: &Folder, flags: &[&str], stdin: &str) -> Outcome {
    let folder = folder.write();
    run(with_little_memory(generate(folder.path()).args(flags)).stdin(input(stdin)))
}

#[test]
fn a_template_that_runs_on_or_grows() {
    for (template, cause) in [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "an end",
        ),
        ("{% set it = namespace() %}{% set it.own = it %}{{ it | tojson }}", "holds itself"),
        (
            "{% set it = namespace(text='a') %}{% for a in range(99) %}{% set it.text = it.text ~ it.text %}{% endfor %}",
            "huge",
        ),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "template failed"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ] {
        let folder = Folder::new().with_text("chat_template.jinja", template);
        capped(&folder, &[], PROMPT).assert_fails(&["template", cause]);
    }
}

#[test]
fn sizes_that_no_model_has() {
    let set = |folder: Folder, key, value: u64| folder.set("config.json", key, json!(value));
    capped(&set(family("qwen3"), "head_dim", 1 << 40), &[], PROMPT).assert_fails(&["`head_dim`"]);
    let experts = set(set(family("mixtral"), "num_local_experts", 1024), "num_hidden_layers", 1024);
    capped(&experts, &[], PROMPT).assert_fails(&["`num_local_experts`"]);
    let draft = set(Folder::new(), "vocab_size", 4_000_000_000).write();
    capped(&Folder::new(), &["--draft", draft.path().to_str().unwrap()], PROMPT)
        .assert_fails(&["`vocab_size`"]);
}

#[test]
fn a_line_of_30_mb() {
    let folder = Folder::new().with_text("chat_template.jinja", "{{ messages[0].content }}");
    for flags in [&["--chat"][..], &[]] {
        capped(&folder, flags, &"w1 ".repeat(10_000_000)).assert_fails(&["4 MiB"]);
    }
}

#[test]
fn a_thousand_heavy_patterns_of_an_adapter() {
    let (adapter, layer) = (tempfile::tempdir().unwrap(), "model.layers.0.self_attn.q_proj");
    let file = File::default().with(&format!("{layer}.lora_A.weight"), &noise(0, &[2, 32]));
    let file = file.with(&format!("{layer}.lora_B.weight"), &noise(1, &[32, 2]));
    file.write(adapter.path().join("adapter_model.safetensors"));
    let patterns =
        Map::from_iter((0..1000).map(|it| (format!(r"(\w{{200}}){{200}}{it}"), json!(1))));
    let config = json!({ "r": 2, "alpha_pattern": patterns });
    fs::write(adapter.path().join("adapter_config.json"), config.to_string()).unwrap();
    capped(&Folder::new(), &["--lora", adapter.path().to_str().unwrap()], PROMPT)
        .assert_fails(&["`alpha_pattern`"]);
}
