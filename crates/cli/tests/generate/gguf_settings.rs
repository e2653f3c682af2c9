//! Tokens and settings of GGUF files, which must mean what they mean to llama.cpp.

use std::process::Command;

use burn_offload_support::testing::Gguf;
use serde_json::{Value, json};

use crate::gguf::{expected, saying, with_vocabulary};
use crate::program::bare;
use crate::{program, run};

const CHAT: &str = "{{ messages[0].content }}<|im_end|>";
const NORMAL: u8 = 1;

fn with_command<T>(file: &Gguf, flags: &[&str], work: impl FnOnce(&mut Command) -> T) -> T {
    let path = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap().into_temp_path();
    file.write(&path);
    let mut command = bare();
    command.args([
        "generate",
        "--backend",
        "cpu",
        "--max-tokens",
        "12",
        "--prompt",
        "a",
        "--model",
    ]);
    work(command.arg(&path).args(flags))
}

fn reply(file: &Gguf, flags: &[&str]) -> Value {
    with_command(file, flags, |command| run(command.arg("--json")).json().clone())
}

fn printed(file: &Gguf, flags: &[&str]) -> String {
    with_command(file, flags, |it| String::from_utf8(it.output().unwrap().stdout).unwrap())
}

fn perplexity(file: &Gguf) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let [model, text] = ["model.gguf", "text"].map(|it| folder.path().join(it));
    file.write(&model);
    std::fs::write(&text, "the llama and the tool with a start").unwrap();
    let mut command = program("generate");
    command.arg("--model").arg(model).arg("--perplexity").arg(text);
    run(&mut command).json()["perplexity"].as_f64().unwrap()
}

/// The fixture's pieces, and these with the type of ordinary text.
fn pieces_and(more: &[&str]) -> Value {
    let mut vocabulary = expected()["pieces"].take();
    for text in more {
        for (list, value) in
            [("tokens", json!(text)), ("types", json!(NORMAL)), ("scores", json!(0.0))]
        {
            vocabulary[list].as_array_mut().unwrap().push(value);
        }
    }
    vocabulary
}

#[test]
fn a_turn_starts_with_one_start_token_whether_or_not_the_template_writes_it() {
    for (start, adds, count) in [("", true, 1), ("{{ bos_token }}", true, 1), ("", false, 0)] {
        let file = with_vocabulary("pieces").with_value("tokenizer.ggml.add_bos_token", adds);
        let file = file.with_value("tokenizer.chat_template", format!("{start}{CHAT}"));
        let prompt = reply(&file, &[])["prompt_tokens"].take();
        assert_eq!(prompt.as_array().unwrap().iter().take_while(|it| **it == 1).count(), count);
    }
}

#[test]
fn an_end_of_turn_is_known_by_its_text_whatever_its_type() {
    for end in ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|fim_pad|>"] {
        let file = saying(&pieces_and(&[end]), &["▁the", end, "▁llama"]);
        let file = file.with_value("tokenizer.chat_template", format!("{end}a"));
        let reply = reply(&file, &[]);
        assert_eq!((&reply["text"], &reply["tokens"][1]), (&json!("the"), &json!(400)), "{end}");
        assert_eq!(reply["prompt_tokens"][1], 400, "{end}");
    }
}

#[test]
fn an_end_of_turn_is_known_by_its_id_too() {
    let file = saying(&pieces_and(&["stop"]), &["▁the", "stop", "▁llama", "</s>"]);
    let length = |file: &Gguf| reply(file, &[])["tokens"].as_array().unwrap().len();
    assert_eq!(length(&file), 4);
    for key in ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"] {
        assert_eq!(length(&file.clone().with_value(key, 400)), 2, "{key}");
    }
}

#[test]
fn the_old_key_for_linear_scaling_means_what_the_new_ones_do() {
    let file = with_vocabulary("pieces");
    let new = file.clone().with_value("llama.rope.scaling.type", "linear");
    let new = new.with_value("llama.rope.scaling.factor", 4.0);
    let old = file.clone().with_value("llama.rope.scale_linear", 4.0);
    let [plain, new, old] = [&file, &new, &old].map(perplexity);
    assert!(old == new && old != plain, "{plain}, {new} and {old}");
}

#[test]
fn its_sampling_settings_are_the_defaults() {
    let file = with_vocabulary("pieces");
    let own = file
        .clone()
        .with_value("general.sampling.temp", 2.0)
        .with_value("general.sampling.top_k", 9);
    let flags = ["--seed", "1", "--temperature", "2", "--top-k", "9"];
    assert_eq!(reply(&own, &flags[..2])["tokens"], reply(&file, &flags)["tokens"]);
    assert_ne!(reply(&own, &flags[..2])["tokens"], reply(&file, &[])["tokens"]);
}

#[test]
fn the_printed_reply_goes_on_after_a_stray_byte_and_joins_the_bytes_of_a_character() {
    let says = ["▁the", "<0x0A>", "<0x80>", "▁a", "<0xC3>", "<0xA9>", "</s>"];
    let file = saying(&pieces_and(&[]), &says).with_value("tokenizer.chat_template", CHAT);
    let text = printed(&file, &[]);
    assert!(text.starts_with("the\n\u{fffd} aé\n"), "{text}");
}

#[test]
fn a_raw_prompts_continuation_keeps_its_first_space() {
    let file = saying(&pieces_and(&[]), &["▁the", "▁llama", "</s>"]);
    assert_eq!(printed(&file, &["--raw"]).lines().next(), Some(" the llama"));
    assert_eq!(reply(&file, &["--raw"])["text"], " the llama");
}

#[test]
fn llamas_queries_keys_and_values_may_be_one_tensor() {
    let apart = with_vocabulary("pieces");
    let mut fused = apart.clone();
    // The three follow each other in the file.
    fused.tensors.retain(|it| !it.name.contains("attn_k") && !it.name.contains("attn_v"));
    let first = fused.tensors.iter_mut().find(|it| it.name.contains("attn_q")).unwrap();
    first.name = "blk.0.attn_qkv.weight".to_owned();
    first.shape[0] *= 3;
    assert_eq!(perplexity(&fused), perplexity(&apart));
}
