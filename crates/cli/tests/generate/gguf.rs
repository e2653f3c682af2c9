//! What `tests/fixtures/gguf/make.py` wrote with llama.cpp and PEFT.

use std::path::Path;

use burn::tensor::TensorData;
use burn_offload_hub::read_json;
use burn_offload_support::testing::{Gguf, Outcome};
use serde_json::{Value, json};

use crate::folder::noise;
use crate::{generate, program, run};

pub const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/gguf");
/// It is in Q5_1, and has Llama 3's rotary scaling.
pub const LLAMA: &str = "llama-00001-of-00002.gguf";

pub fn expected() -> Value {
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

#[test]
fn a_dry_run_counts_its_packing_and_the_smallest_budget_that_it_gives_is_enough() {
    let with = |flags: &[&str]| run(generate(Path::new(FIXTURE).join(LLAMA)).args(flags));
    let plan = with(&["--dry-run"]);
    let smallest = plan.json()["smallest_budget_bytes"].as_u64().unwrap();
    let tight = with(&["--budget", &format!("{smallest}B")]);
    assert_eq!(plan.json()["stored_bytes"], tight.json()["report"]["stored_bytes"]);
    assert!(plan.json()["stored_bytes"].as_u64() > Some(0));
    with(&["--budget", &format!("{}B", smallest - 1)]).assert_fails(&["budget"]);
}

fn scored(loras: &[&str]) -> Outcome {
    let text = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&text, expected()["prompt"].as_str().unwrap()).unwrap();
    let mut command = program("generate");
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

/// With the fixture's `words` or `pieces`.
pub fn with_vocabulary(name: &str) -> Gguf {
    saying(&expected()[name], &[])
}

/// A model of one layer. It answers any prompt with the distinct tokens `says`, if there are any.
pub fn saying(vocabulary: &Value, says: &[&str]) -> Gguf {
    const WIDTH: usize = 8;
    let tokens = vocabulary["tokens"].as_array().unwrap();
    let has_scores = vocabulary["scores"].as_array().is_some_and(|it| !it.is_empty());
    let mut file = Gguf::default()
        .with_value("general.architecture", "llama")
        .with_value("llama.context_length", 512)
        .with_value("llama.attention.layer_norm_rms_epsilon", 1e-5)
        .with_value("tokenizer.ggml.model", if has_scores { "llama" } else { "gpt2" })
        .with_value("tokenizer.ggml.pre", "smollm")
        .with_value("tokenizer.ggml.token_type", vocabulary["types"].clone())
        .with_value("tokenizer.ggml.bos_token_id", vocabulary["ends"][0].clone())
        .with_value("tokenizer.ggml.eos_token_id", vocabulary["ends"][1].clone());
    for list in ["tokens", "merges", "scores"] {
        file = file.with_value(&format!("tokenizer.ggml.{list}"), vocabulary[list].clone());
    }
    let sizes = [
        ("embedding_length", WIDTH),
        ("feed_forward_length", WIDTH),
        ("block_count", 1),
        ("attention.head_count", 1),
    ];
    for (key, size) in sizes {
        file = file.with_value(&format!("llama.{key}"), size);
    }
    let matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    let norms = ["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"];
    let shape = [tokens.len(), WIDTH];
    let [mut table, mut head] = [1, 2].map(|seed| noise(seed, &shape).to_vec::<f32>().unwrap());
    if !says.is_empty() {
        // Each axis stands for a place in the reply.
        let axis =
            |index: usize| std::array::from_fn::<_, WIDTH, _>(|it| 1e3 * f32::from(it == index));
        table = axis(0).repeat(tokens.len());
        for (place, text) in says.iter().enumerate() {
            let row = WIDTH * tokens.iter().position(|it| it == text).unwrap();
            head[row..][..WIDTH].copy_from_slice(&axis(place));
            table[row..][..WIDTH].copy_from_slice(&axis(place + 1));
        }
    }
    let ends = [("token_embd", table), ("output", head)];
    let tensors =
        (matrices.map(|it| (format!("blk.0.{it}"), noise(it.len(), &[WIDTH; 2]))).into_iter())
            .chain(norms.map(|it| (it.to_owned(), TensorData::from([1f32; WIDTH]))))
            .chain(ends.map(|(name, values)| (name.to_owned(), TensorData::new(values, shape))));
    tensors.fold(file, |file, (name, data)| {
        file.with_tensor(&format!("{name}.weight"), 0, &data.shape, &data.bytes)
    })
}

fn prompted(file: &Gguf, flags: &[&str]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    file.write(folder.path().join("model.gguf"));
    let mut command = program("generate");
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
            // The fixture's llama.cpp parts a letter from its accent here, unlike later ones and
            // Tekken itself. The text crate's tests have that case.
            if kind == "tekken" && text.as_str().unwrap().contains('\u{301}') {
                continue;
            }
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
