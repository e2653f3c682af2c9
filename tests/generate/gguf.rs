//! What `tests/fixtures/gguf/make.py` wrote with llama.cpp and PEFT.

use std::path::Path;

use burn_offload_support::read_json;
use burn_offload_support::testing::{Gguf, Outcome, example};
use serde_json::{Value, json};

use crate::folder::noise;
use crate::{generate, run};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gguf");
/// It is in Q5_1, and has Llama 3's rotary scaling.
const LLAMA: &str = "llama-00001-of-00002.gguf";

fn expected() -> Value {
    read_json(&Path::new(FIXTURE).join("expected.json")).unwrap()
}

#[test]
fn a_split_file_gives_the_tokens_of_transformers_offloaded_or_not() {
    let expected = expected();
    for flags in [&["--budget", "48KiB"][..], &["--no-offload"]] {
        let mut command = generate(Path::new(FIXTURE).join(LLAMA));
        command.args(["--raw", "--prompt", expected["prompt"].as_str().unwrap()]).args(flags);
        let outcome = run(&mut command);
        assert_eq!(outcome.json()["tokens"], expected["tokens"]);
        assert!(!outcome.stderr.to_lowercase().contains("warn"), "{}", outcome.stderr);
    }
}

fn scored(loras: &[&str]) -> Outcome {
    let text = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&text, expected()["prompt"].as_str().unwrap()).unwrap();
    let mut command = example("generate");
    command.current_dir(FIXTURE).args(["--model", LLAMA, "--perplexity"]).arg(text.path());
    run(command.args(loras.iter().flat_map(|lora| ["--lora", lora])))
}

#[test]
fn it_gives_the_loss_of_transformers_and_with_adapters_that_of_peft() {
    for (loras, case) in [
        (&[][..], ""),
        (&["layers"], "layers"),
        (&["layers.gguf"], "layers"),
        (&["layers/adapter_model.safetensors:1"], "layers"),
        (&["head"], "head"),
        (&["table"], "table"),
        (&["layers", "head:-0.5"], "layers head"),
        (&["head:0"], ""),
    ] {
        let loss = scored(loras).json()["perplexity"].as_f64().unwrap().ln();
        let wanted = expected()["losses"][case].as_f64().unwrap();
        assert!((loss - wanted).abs() < 1e-4, "{loras:?} gives {loss} for {wanted}");
    }
}

#[test]
fn an_adapter_that_cannot_be_used_is_named() {
    scored(&["absent"]).assert_fails(&["absent"]);
    scored(&["layers:much"]).assert_fails(&["layers:much", "no finite number"]);
    scored(&["../pipeline/variants/kohya.safetensors"])
        .assert_fails(&["kohya.safetensors", "which the model does not have"]);
}

/// A model of one layer, with the fixture's `words` or `pieces`.
fn with_vocabulary(name: &str) -> Gguf {
    let vocabulary = &expected()[name];
    let mut file = Gguf::default()
        .with_value("general.architecture", "llama")
        .with_value("llama.context_length", 512)
        .with_value("llama.attention.layer_norm_rms_epsilon", 1e-5)
        .with_value("tokenizer.ggml.model", if name == "words" { "gpt2" } else { "llama" })
        .with_value("tokenizer.ggml.pre", "smollm")
        .with_value("tokenizer.ggml.token_type", vocabulary["types"].clone())
        .with_value("tokenizer.ggml.bos_token_id", vocabulary["ends"][0].clone())
        .with_value("tokenizer.ggml.eos_token_id", vocabulary["ends"][1].clone());
    for list in ["tokens", "merges", "scores"] {
        file = file.with_value(&format!("tokenizer.ggml.{list}"), vocabulary[list].clone());
    }
    let sizes = [
        ("embedding_length", 4),
        ("feed_forward_length", 4),
        ("block_count", 1),
        ("attention.head_count", 1),
    ];
    for (key, size) in sizes {
        file = file.with_value(&format!("llama.{key}"), size);
    }
    let matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    let norms = ["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"];
    let shapes = (matrices.map(|it| (format!("blk.0.{it}"), vec![4, 4])).into_iter())
        .chain(norms.map(|it| (it.to_owned(), vec![4])))
        .chain([("token_embd".to_owned(), vec![400, 4])]);
    shapes.fold(file, |file, (name, shape)| {
        file.with_tensor(&format!("{name}.weight"), 0, &shape, &noise(0, &shape).bytes)
    })
}

fn prompted(file: &Gguf, flags: &[&str]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    file.write(folder.path().join("model.gguf"));
    let mut command = example("generate");
    run(command
        .current_dir(&folder)
        .args(["--model", "model.gguf", "--max-tokens", "0"])
        .args(flags))
}

#[test]
fn every_vocabulary_gives_the_ids_of_llama_cpp() {
    let expected = expected();
    for (kind, ids) in expected["ids"].as_object().unwrap() {
        let file = match &**kind {
            "pieces" => with_vocabulary("pieces"),
            _ => with_vocabulary("words").with_value("tokenizer.ggml.pre", &**kind),
        };
        for (text, ids) in expected["texts"].as_array().unwrap().iter().zip(ids.as_array().unwrap())
        {
            let outcome = prompted(&file, &["--raw", "--prompt", text.as_str().unwrap()]);
            assert_eq!(outcome.json()["prompt_tokens"], *ids, "{kind} on {text}");
        }
    }
}

#[test]
fn the_chat_template_is_the_files_and_adds_no_second_start_token() {
    let file = with_vocabulary("pieces");
    let template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}";
    let chat = file.clone().with_value("tokenizer.chat_template", template);
    let [chat, raw] =
        [(chat, "Why"), (file, "Why</s>")].map(|(it, text)| prompted(&it, &["--prompt", text]));
    assert_eq!(chat.json()["prompt_tokens"], raw.json()["prompt_tokens"]);
}

#[test]
fn what_is_not_known_is_refused_by_name() {
    for (key, value, cause) in [
        ("tokenizer.ggml.pre", json!("novel"), "pre-tokenizer `novel`"),
        ("tokenizer.ggml.model", json!("bert"), "`bert`"),
        ("tokenizer.ggml.eos_token_id", json!(400), "eos_token_id"),
        ("general.architecture", json!("mamba"), "`mamba`"),
        ("llama.rope.scaling.type", json!("longrope"), "`longrope`"),
        ("llama.attention.clamp_kqv", json!(4), "clamp_kqv"),
        ("llama.block_count", json!(4_000_000_000u32), "block_count"),
        ("llama.attention.head_count", json!(0), "above zero"),
    ] {
        let file = with_vocabulary("words").with_value(key, value);
        prompted(&file, &[]).assert_fails(&["model.gguf", cause]);
    }
}
