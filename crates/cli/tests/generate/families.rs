//! What the scripts in `tests/fixtures/families` wrote with transformers.

use std::path::Path;

use burn_offload_hub::read_json;
use burn_offload_support::testing::Outcome;
use serde_json::{Value, json};

use crate::folder::{Folder, PROMPT};
use crate::{program, run};

pub const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/families");

pub fn expected() -> Value {
    read_json(&Path::new(FIXTURE).join("expected.json")).unwrap()
}

pub fn family(case: &str) -> Folder {
    Folder::saved(&format!("{FIXTURE}/{case}"), str::to_owned)
}

/// Each run is offloaded unless `flags` say otherwise.
fn assert_agrees(case: &str, model: &Path, prompt: &str, flags: &[&str]) {
    assert_gives(&expected()["cases"][case], case, model, prompt, flags);
}

pub fn assert_gives(wanted: &Value, case: &str, model: &Path, prompt: &str, flags: &[&str]) {
    let text = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&text, prompt).unwrap();
    let with = |work: &[&str]| -> Outcome {
        let outcome = run(program("generate").arg("--model").arg(model).args(work).args(flags));
        assert!(!outcome.stderr.to_lowercase().contains("warn"), "{case}: {}", outcome.stderr);
        outcome
    };
    let tokens = with(&["--raw", "--prompt", prompt, "--max-tokens", "12"]);
    assert_eq!(tokens.json()["tokens"], wanted["tokens"], "{case}");
    let scored = with(&["--perplexity", text.path().to_str().unwrap()]);
    let loss = scored.json()["perplexity"].as_f64().unwrap().ln();
    assert!((loss - wanted["loss"].as_f64().unwrap()).abs() < 1e-4, "{case} gives {loss}");
}

#[test]
fn each_gives_the_same_when_read_a_token_at_a_time() {
    let expected = expected();
    let prompt = Folder::words(&expected["prompt"]);
    for case in expected["cases"].as_object().unwrap().keys() {
        assert_agrees(case, family(case).write().path(), &prompt, &["--batch-size", "1"]);
    }
}

#[test]
fn each_gives_transformers_tokens_and_loss_from_the_configs_of_both_versions() {
    let (expected, small) = (expected(), ["--budget", "16KiB"]);
    let prompt = Folder::words(&expected["prompt"]);
    for case in expected["cases"].as_object().unwrap().keys() {
        assert_agrees(case, family(case).write().path(), &prompt, &small);
        let older = family(case).with_config(&format!("{FIXTURE}/{case}/config-4.json"));
        assert_agrees(case, older.write().path(), &prompt, &["--no-offload"]);
    }
}

#[test]
fn so_does_each_from_gguf() {
    let expected = expected();
    let prompt = expected["characters"].as_str().unwrap();
    for case in
        ["llama3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3-moe", "granite", "granite-moe"]
    {
        let path = Path::new(FIXTURE).join(case).join("model.gguf");
        assert_agrees(case, &path, prompt, &["--budget", "16KiB"]);
    }
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let rope = |settings| ("rope_scaling", settings);
    for ((key, value), cause) in [
        (("model_type", json!("gemma2")), "`gemma2`"),
        (("hidden_act", json!("gelu")), "`hidden_act` is \"gelu\""),
        (("partial_rotary_factor", json!(0.5)), "partial_rotary_factor"),
        (("final_logit_softcapping", json!(30)), "final_logit_softcapping"),
        (("layer_types", json!(["full_attention", "chunked_attention"])), "chunked_attention"),
        (("layer_types", json!(["full_attention", "sliding_attention"])), "sliding_window"),
        (("layer_types", json!(["full_attention"])), "every layer"),
        (("hidden_size", json!("wide")), "`hidden_size`"),
        (("num_hidden_layers", json!(1u64 << 40)), "num_hidden_layers"),
        (rope(json!({ "type": "longrope", "factor": 2 })), "`longrope`"),
        (rope(json!({ "rope_type": "llama3", "factor": 2 })), "`low_freq_factor`"),
        (rope(json!({ "rope_type": "linear", "factor": 0 })), "frequency"),
    ] {
        let folder = family("qwen3").set("config.json", key, value);
        folder.run(PROMPT, &[]).assert_fails(&["config.json", cause]);
    }
}

#[test]
fn rotary_and_generation_settings_give_the_tokens_of_transformers() {
    let cases: Vec<Value> = read_json(&Path::new(FIXTURE).join("settings.json")).unwrap();
    let prompt = Folder::words(&expected()["prompt"]);
    for case in cases {
        let mut folder = family("qwen2");
        for (file, settings) in
            [("config.json", "config"), ("generation_config.json", "generation")]
        {
            for (key, value) in case[settings].as_object().unwrap() {
                folder = folder.set(file, key, value.clone());
            }
        }
        let (folder, mut command) = (folder.write(), program("generate"));
        command.arg("--model").arg(folder.path()).args(["--max-tokens", "12", "--prompt", &prompt]);
        assert_eq!(run(&mut command).json()["tokens"], case["tokens"], "{case}");
        let drafted = run(command.arg("--draft").arg(folder.path()));
        assert_eq!(drafted.json()["tokens"], case["tokens"], "with a draft, {case}");
    }
}

#[test]
fn a_rotary_key_that_transformers_ignores_has_no_effect_and_is_reported() {
    let mut yarn =
        json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8 });
    let run = |rope: &Value| {
        Folder::new().set("config.json", "rope_scaling", rope.clone()).run(PROMPT, &[])
    };
    let plain = run(&yarn);
    yarn["attn_factor"] = json!(0.1);
    assert_eq!(run(&yarn).tokens(), plain.tokens());
    run(&yarn).assert_says(&["attn_factor", "no effect"]);
}

#[test]
fn a_key_of_another_family_has_no_effect_and_is_reported() {
    let outcome = Folder::new().set("config.json", "sliding_window", json!(2)).run(PROMPT, &[]);
    assert_eq!(outcome.tokens(), Folder::new().tokens());
    outcome.assert_says(&["`sliding_window`", "no effect"]);
}

#[test]
fn the_context_bounds_the_prompt_and_the_reply() {
    let run = |length| {
        Folder::new().set("config.json", "max_position_embeddings", json!(length)).run(PROMPT, &[])
    };
    run(8).assert_fails(&["8 tokens", "context"]);
    assert_eq!(run(11).tokens(), Folder::new().tokens()[..3]);
    run(11).assert_says(&["is full"]);
}
