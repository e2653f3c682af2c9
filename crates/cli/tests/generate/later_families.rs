//! Qwen3.5, Gemma and gpt-oss, from what `tests/fixtures/families/make_later.py` wrote.

use std::path::{Path, PathBuf};

use burn_offload_hub::read_json;
use burn_offload_support::testing::File;
use serde_json::{Map, Value, json};

use crate::conversation::chat;
use crate::families::{FIXTURE, assert_gives, expected, family};
use crate::folder::{Folder, PROMPT, noise};

fn cases() -> Map<String, Value> {
    read_json(&Path::new(FIXTURE).join("later.json")).unwrap()
}

/// `file` is within the case's folder, and may be empty.
fn assert_agrees(case: &str, file: &str, flags: &[&str]) {
    let model = PathBuf::from_iter([FIXTURE, case, file]);
    assert_gives(&cases()[case], case, &model, expected()["characters"].as_str().unwrap(), flags);
}

fn assert_all_agree(file: &str, flags: &[&str]) {
    cases().keys().for_each(|case| assert_agrees(case, file, flags));
}

#[test]
fn each_gives_transformers_tokens_and_loss() {
    assert_all_agree("", &["--budget", "40KiB"]);
}

#[test]
fn so_does_each_from_llama_cpps_converter() {
    assert_all_agree("model.gguf", &["--budget", "40KiB", "--batch-size", "16"]);
}

#[test]
fn so_do_files_whose_queries_keys_and_values_are_one_tensor() {
    for case in ["qwen3.5", "gemma4", "gemma4-moe", "gpt-oss"] {
        assert_agrees(case, "fused.gguf", &["--budget", "40KiB"]);
    }
}

#[test]
fn and_on_the_plain_backend() {
    assert_all_agree("", &["--no-offload", "--batch-size", "1"]);
    assert_all_agree("model.gguf", &["--no-offload"]);
}

#[test]
fn mxfp4_experts_stay_packed() {
    let outcome = family("gpt-oss-mxfp4").run(PROMPT, &[]);
    let [all, stored] = ["model_bytes", "stored_bytes"].map(|it| &outcome.json()["report"][it]);
    let experts = 2 * 4 * 3 * 64 * 32;
    assert_eq!(all.as_u64().unwrap() - stored.as_u64().unwrap(), experts * 4 - experts / 32 * 17);
}

#[test]
fn a_file_in_bf16_can_stream_as_it_is_under_f32() {
    assert_agrees("gpt-oss", "", &["--budget", "40KiB", "--storage", "bf16"]);
    let outcome = family("gpt-oss").run(PROMPT, &["--storage", "bf16"]);
    let report = &outcome.json()["report"];
    let [all, stored] = ["model_bytes", "stored_bytes"].map(|it| report[it].as_f64().unwrap());
    assert!(stored < 0.6 * all, "{report}");
}

#[test]
fn gemmas_configs_are_also_read_as_google_publishes_them() {
    let published = |case: &str, dropped: &[&str], added: Value| {
        let config: Value = read_json(&PathBuf::from_iter([FIXTURE, case, "config.json"])).unwrap();
        let mut text = config["text_config"].as_object().unwrap().clone();
        dropped.iter().for_each(|key| drop(text.remove(*key).expect(key)));
        text.extend(added.as_object().unwrap().clone());
        let outcome = family(case).set("config.json", "text_config", text.into()).run(PROMPT, &[]);
        assert!(!outcome.stderr.contains("warn"), "{}", outcome.stderr);
        assert_eq!(outcome.tokens(), family(case).tokens(), "{case}");
    };
    let scaling = json!({ "rope_scaling": { "rope_type": "linear", "factor": 8 } });
    published("gemma3", &["rope_parameters", "layer_types", "hidden_activation"], scaling);
    let heads = json!({ "global_head_dim": 16, "num_global_key_value_heads": 1 });
    published("gemma4-moe", &["per_layer_config"], heads);
}

#[test]
fn settings_that_cannot_be_run_are_refused_by_name() {
    for (case, key, value) in [
        ("qwen3.5", "linear_num_key_heads", json!(4)),
        ("qwen3.5", "linear_conv_kernel_dim", json!(0)),
        ("qwen3.5", "linear_value_head_dim", json!(1u64 << 40)),
        ("qwen3.5", "layer_types", json!(["linear_attention"])),
        ("qwen3.5", "attn_output_gate", json!(false)),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "attn_logit_softcapping", json!(50)),
        ("gemma4", "per_layer_config", json!({ "1": { "sliding_window": 3 } })),
        ("gemma4", "num_hidden_layers", json!(1u64 << 40)),
        ("gpt-oss", "num_local_experts", json!(0)),
    ] {
        let folder = family(case).set("config.json", key, value);
        folder.run(PROMPT, &[]).assert_fails(&["config.json", key]);
    }
}

/// As in Qwen3.5's, a reply is opened with tokens that the history does not have.
#[test]
fn a_chat_goes_back_to_the_state_before_the_last_reply() {
    let template = "{% for it in messages %}<{{ 'user' if it.role == 'user' else 'bot' }}> \
        {{ it.content }} <end> {% endfor %}{% if add_generation_prompt %}<bot> <pad>{% endif %}";
    let folder = family("qwen3.5").with_text("chat_template.jinja", template);
    let (turns, error) = chat(&folder, "w1 w2 w3\nw4 w5\nw6", &[]);
    assert_eq!((turns.len(), error), (3, None));
    for [earlier, later] in turns.windows(2).map(|it| [&it[0], &it[1]]) {
        assert_eq!(later["cached_tokens"], earlier["prompt_tokens"].as_array().unwrap().len() - 2);
        let fresh = folder.run(&Folder::words(&later["prompt_tokens"]), &["--raw"]);
        assert_eq!(later["tokens"], fresh.json()["tokens"]);
    }
}

#[test]
fn a_draft_changes_no_token_or_is_refused_for_recurrent_layers() {
    let with_draft = |case: &str| {
        let draft = family(case).write();
        family(case)
            .run(PROMPT, &["--draft", draft.path().to_str().unwrap(), "--draft-tokens", "9"])
    };
    for case in ["gemma4", "gpt-oss"] {
        assert_eq!(with_draft(case).tokens(), family(case).tokens(), "{case}");
    }
    with_draft("qwen3.5").assert_fails(&["recurrent layers", "--draft"]);
}

#[test]
fn an_adapter_reaches_a_gated_query_and_is_refused_where_heads_are_in_another_order() {
    let adapter = |module: &str, outputs: usize| {
        let (file, name) = (
            tempfile::NamedTempFile::new().unwrap().into_temp_path(),
            format!("model.layers.{module}"),
        );
        let [down, up] = [noise(1, &[1, 16]), noise(2, &[outputs, 1])];
        let factors = File::default().with(&format!("{name}.lora_A.weight"), &down);
        factors.with(&format!("{name}.lora_B.weight"), &up).write(&file);
        let [down, up] = [down, up].map(|it| it.convert::<f32>().into_vec::<f32>().unwrap());
        let mut merged = family("qwen3.5");
        let weight = merged.tensors.get_mut(&format!("{name}.weight")).unwrap();
        *weight = weight.clone().convert::<f32>();
        let values = weight.as_mut_slice::<f32>().unwrap().iter_mut().enumerate();
        values.for_each(|(at, it)| *it += 8.0 * up[at / 16] * down[at % 16]);
        (format!("{}:8", file.display()), merged, file)
    };
    let (lora, merged, _file) = adapter("3.self_attn.q_proj", 128);
    assert_ne!(merged.tokens(), family("qwen3.5").tokens());
    assert_eq!(family("qwen3.5").run(PROMPT, &["--lora", &lora]).tokens(), merged.tokens());

    let (lora, merged, _file) = adapter("0.linear_attn.in_proj_z", 24);
    assert_eq!(family("qwen3.5").run(PROMPT, &["--lora", &lora]).tokens(), merged.tokens());
    let mut command = crate::generate(format!("{FIXTURE}/qwen3.5/model.gguf"));
    crate::run(command.args(["-p", "A", "--lora", &lora])).assert_fails(&["another order"]);
}
