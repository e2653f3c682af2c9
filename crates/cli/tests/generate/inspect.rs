//! `burn-offload inspect`, on language models.

use std::path::Path;

use burn_offload_support::testing::mock_hub::MockHub;
use serde_json::{Value, json};

use crate::folder::{Folder, PROMPT, noise};
use crate::gguf::{FIXTURE, LLAMA};
use crate::program::bare;
use crate::{generate, program, run};

fn inspect(model: impl AsRef<Path>) -> Value {
    run(program("inspect").arg(model.as_ref())).json().clone()
}

#[test]
fn it_gives_the_sizes_of_a_folder_and_a_budget_that_is_just_enough() {
    let found = inspect(Folder::new().write());
    let parameters: usize = Folder::new().tensors.values().map(|it| it.num_elements()).sum();
    let tensors = Folder::new().tensors.len();
    assert_eq!(found["supported"], true);
    assert_eq!(
        found["types"],
        json!([{ "name": "F32", "tensors": tensors, "parameters": parameters, "bytes": 4 * parameters }])
    );
    let smallest = found["smallest_budget_bytes"].as_u64().unwrap();
    let within = |bytes: u64| Folder::new().run(PROMPT, &["--budget", &format!("{bytes}B")]);
    assert_eq!(within(smallest).tokens(), Folder::new().tokens());
    within(smallest - 1).assert_fails(&["budget"]);
}

#[test]
fn it_names_the_types_of_a_split_gguf_and_counts_their_packing() {
    let path = Path::new(FIXTURE).join(LLAMA);
    let found = inspect(&path);
    assert_eq!(
        (&found["architecture"], &found["types"][0]["name"]),
        (&json!("llama"), &json!("Q5_1"))
    );
    assert_eq!(found["stored_bytes"], run(&mut generate(&path)).json()["report"]["stored_bytes"]);

    let table = bare().args(["inspect", "--backend", "cpu"]).arg(&path).output().unwrap().stdout;
    let table = String::from_utf8(table).unwrap();
    assert!(
        ["llama", "yes", "Q5_1", "smallest budget"].iter().all(|it| table.contains(it)),
        "{table}"
    );
}

#[test]
fn a_model_that_is_not_supported_is_described_with_the_reason() {
    let found = inspect(Folder::new().set("config.json", "model_type", json!("mamba")).write());
    assert_eq!((&found["architecture"], &found["supported"]), (&json!("mamba"), &json!(false)));
    assert!(found["unsupported_because"].as_str().unwrap().contains("mamba"));
    assert_eq!(found["types"], inspect(Folder::new().write())["types"]);
}

#[test]
fn from_the_hub_it_fetches_only_the_start_of_the_weights_and_caches_none_of_them() {
    let mut folder = Folder::new();
    folder.tensors.insert("vision_tower.weight".to_owned(), noise(7, &[1 << 18]));
    let (hub, home) = (MockHub::start(folder.files()), tempfile::tempdir().unwrap());
    let mut command = program("inspect");
    command.arg("owner/tiny").env("HF_HOME", home.path()).env("HF_ENDPOINT", &hub.url);
    assert_eq!(run(&mut command).json(), &inspect(folder.write()));

    let requests = std::mem::take(&mut hub.state().requests).into_iter();
    let ranges = requests
        .filter(|it| it.is_download_of(".safetensors"))
        .map(|it| it.headers["range"].clone());
    assert_eq!(Vec::from_iter(ranges), ["bytes=0-16383"]);

    let mut command = generate("owner/tiny");
    command.args(["-p", PROMPT]).env("HF_HOME", home.path()).env("HF_ENDPOINT", &hub.url);
    assert_eq!(run(&mut command).tokens(), Folder::new().tokens());
}
