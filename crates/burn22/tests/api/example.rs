//! `generate22` as a user runs it, on the tiny models that transformers saved for `generate`.

use std::path::Path;
use std::process::{Command, Output};

use burn_offload_hub::read_json;
use serde_json::{Map, Value, json};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/families");

fn expected() -> Value {
    read_json(&Path::new(FIXTURES).join("expected.json")).unwrap()
}

fn example() -> Command {
    let example = format!("../examples/generate22{}", std::env::consts::EXE_SUFFIX);
    Command::new(std::env::current_exe().unwrap().with_file_name(example))
}

/// Each token's word is its number.
fn generate(case: &str, flags: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors"] {
        std::fs::copy(Path::new(FIXTURES).join(case).join(name), folder.path().join(name)).unwrap();
    }
    let vocab: Map<_, _> = (0..64).map(|id| (id.to_string(), json!(id))).collect();
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "unk_token": "0", "vocab": vocab },
    });
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let prompt =
        Vec::from_iter(expected()["prompt"].as_array().unwrap().iter().map(Value::to_string));

    let mut command = example();
    command.args([
        "--json",
        "--raw",
        "--max-tokens",
        "12",
        "--prompt",
        &prompt.join(" "),
        "--model",
    ]);
    command.arg(folder.path()).args(flags).output().expect("`cargo test` builds the example first")
}

#[test]
fn it_gives_transformers_tokens_within_the_budget() {
    for case in ["llama3", "qwen2"] {
        let output = generate(case, &["--budget", "7KiB", "--backend", "cpu"]);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(result["tokens"], expected()["cases"][case]["tokens"], "{case}");
        let bytes = |key: &str| result["report"][key].as_u64().unwrap();
        assert!(bytes("peak_weight_bytes") <= 7 << 10 && bytes("model_bytes") > 14 << 10);
    }
}

#[test]
fn what_it_cannot_run_is_refused_by_name() {
    for (case, flags, cause) in [
        ("mixtral", &[][..], "experts"),
        ("mistral", &[], "sliding window"),
        #[cfg(not(feature = "cuda"))]
        ("llama3", &["--backend", "cuda"], "--backend cpu"),
        ("llama3", &["--budget", "1KiB"], "smallest budget"),
    ] {
        let output = generate(case, flags);
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && errors.contains(cause), "{errors}");
    }
}

#[test]
fn it_gives_those_tokens_from_a_split_gguf_file() {
    let folder = Path::new(FIXTURES).join("../gguf");
    let expected: Value = read_json(&folder.join("expected.json")).unwrap();
    let count = expected["tokens"].as_array().unwrap().len().to_string();
    let mut command = example();
    command.args([
        "--json",
        "--raw",
        "--backend",
        "cpu",
        "--budget",
        "24KiB",
        "--max-tokens",
        &count,
    ]);
    command.args(["--prompt", expected["prompt"].as_str().unwrap(), "--model"]);
    let output = command.arg(folder.join("llama-00001-of-00002.gguf")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(result["tokens"], expected["tokens"]);
    assert!(result["report"]["peak_weight_bytes"].as_u64() <= Some(24 << 10));
}
