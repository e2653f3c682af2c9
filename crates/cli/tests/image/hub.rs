//! Downloads, from a mock on loopback.

use burn_offload_support::testing::mock_hub::{MockHub, Reply};
use burn_offload_support::testing::{File, index_of};

use super::*;

const T5_SHARD: &str = "model-00001-of-00001.safetensors";

/// The pipeline as published ones are laid out, with files that drawing does not need.
fn publish(user: &User) -> MockHub {
    user.split_clips_tokenizer();
    let (whole, shard) = ("text_encoder_2/model.safetensors", format!("text_encoder_2/{T5_SHARD}"));
    let mut file = File::read(user.in_model(whole));
    file.header.remove("__metadata__");
    let mut files = files_in(&user.path("model"));
    files.remove(whole);
    files.insert(shard, file.bytes());
    files.insert(format!("{whole}.index.json"), index_of(&[(T5_SHARD, &file)]).into());
    files.insert("flux1-dev.safetensors".to_owned(), file.bytes());
    MockHub::start(files)
}

fn run_from(hub: &MockHub, user: &User, flags: &[&str]) -> (Outcome, Vec<String>) {
    let mut command = user.command("owner/tiny");
    command.args(flags).env("HF_HOME", user.path("hf")).env("HF_ENDPOINT", &hub.url);
    let outcome = Outcome::of(&mut command);
    let requests = std::mem::take(&mut hub.state().requests).into_iter();
    let weights = requests.filter(|it| it.is_download_of(".safetensors"));
    (outcome, weights.map(|it| it.path.rsplit('/').nth(1).unwrap().to_owned()).collect())
}

#[test]
fn only_the_weights_that_a_run_needs_are_fetched_and_only_once() {
    let user = User::new();
    let hub = publish(&user);
    let (outcome, fetched) = run_from(&hub, &user, &["--text-tokens", "8"]);
    outcome.json();
    assert_eq!(fetched, ["transformer"]);
    let (outcome, fetched) = run_from(&hub, &user, &KITE);
    user.assert_drew(&outcome, "0");
    assert_eq!(fetched, ["vae", "text_encoder", "text_encoder_2"]);
    hub.misbehave(|_, _| Reply::new(500, b""));
    user.assert_drew(&run_from(&hub, &user, &KITE).0, "0");
}

#[test]
fn a_missing_component_is_found_before_any_weights_are_fetched() {
    let user = User::new();
    let hub = publish(&user);
    hub.state().files.retain(|name, _| !name.starts_with("tokenizer_2/"));
    let (outcome, fetched) = run_from(&hub, &user, &KITE);
    outcome.assert_fails(&["tokenizer_2/"]);
    assert_eq!(fetched, [""; 0]);
}

#[test]
fn a_transformer_can_be_one_file_of_a_repository() {
    let user = User::new();
    let file = fs::read(user.in_model("transformer/diffusion_pytorch_model.safetensors")).unwrap();
    fs::remove_dir_all(user.in_model("transformer")).unwrap();
    let files = ["one/flux.safetensors", "other/flux.safetensors"];
    let hub = MockHub::start(files.map(|name| (name.to_owned(), file.clone())).into());
    fs::create_dir(user.in_model("transformer")).unwrap();
    fs::copy(
        format!("{FIXTURE}/model/transformer/config.json"),
        user.in_model("transformer/config.json"),
    )
    .unwrap();

    let mut command = user.command("model");
    command.args(KITE).args(["--transformer", "owner/tiny/one/flux.safetensors"]);
    command.env("HF_HOME", user.path("hf")).env("HF_ENDPOINT", &hub.url);
    user.assert_drew(&Outcome::of(&mut command), "0");
    assert!(hub.state().requests.iter().all(|it| !it.path.contains("other")));
}

#[test]
fn a_gated_model_says_how_to_get_access() {
    let user = User::new();
    let hub = publish(&user);
    hub.misbehave(|_, _| Reply::new(401, b"").with("x-error-message", "it is gated"));
    run_from(&hub, &user, &KITE).0.assert_fails(&["ask for access at", "owner/tiny", "HF_TOKEN"]);
}
