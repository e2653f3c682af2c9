//! Bad input is named before any model runs.

use burn_offload_support::testing::{File, values, with_little_memory};
use serde_json::json;

use super::*;

#[track_caller]
fn assert_refused(user: &User, flags: &[&str], words: &[&str]) {
    user.run_endless(flags).assert_fails(words);
    assert!(!user.path("picture.png").exists());
}

#[test]
fn a_missing_file_or_component_is_named() {
    for name in files_in(&Path::new(FIXTURE).join("model")).keys() {
        let Some((component, _)) = name.split_once('/') else { continue };
        let user = User::new();
        fs::remove_file(user.in_model(name)).unwrap();
        assert_refused(&user, &KITE, &[component]);
        fs::remove_dir_all(user.in_model(component)).unwrap();
        assert_refused(&user, &KITE, &[&format!("has no {component}/")]);
    }
}

#[test]
fn another_pipeline_is_refused_by_its_name_with_those_that_there_are() {
    let user = User::new();
    user.edit("model_index.json", |index| {
        index["_class_name"] = json!("StableDiffusionXLPipeline")
    });
    assert_refused(&user, &KITE, &["`StableDiffusionXLPipeline`", "`FluxPipeline`"]);
}

#[test]
fn a_setting_that_is_not_supported_is_named() {
    for (name, key, value) in [
        ("scheduler/scheduler_config.json", "use_karras_sigmas", json!(true)),
        ("scheduler/scheduler_config.json", "_class_name", json!("DDIMScheduler")),
        ("text_encoder/config.json", "hidden_act", json!("relu")),
        ("text_encoder/config.json", "hidden_size", json!(32)),
        ("text_encoder_2/config.json", "feed_forward_proj", json!("relu")),
        ("vae/config.json", "_class_name", json!("AutoencoderTiny")),
        ("vae/config.json", "norm_num_groups", json!(0)),
        ("vae/config.json", "latent_channels", json!(16)),
    ] {
        let user = User::new();
        user.edit(name, |config| config[key] = value);
        assert_refused(&user, &KITE, &[key]);
    }
}

#[test]
fn a_setting_that_is_not_known_is_reported() {
    let user = User::new();
    user.edit("vae/config.json", |config| config["novel"] = json!(1));
    let outcome = user.run(&KITE);
    user.assert_drew(&outcome, "0");
    outcome.assert_says(&["vae/config.json", "`novel`"]);
}

#[test]
fn merges_that_are_cut_short_are_reported() {
    let user = User::new();
    user.split_clips_tokenizer();
    fs::write(user.in_model("tokenizer/merges.txt"), "#version: 0.2\n").unwrap();
    user.run(&KITE).assert_says(&["merges.txt has too few lines"]);
}

#[test]
fn flags_that_cannot_work_are_named() {
    let user = User::new();
    fs::create_dir(user.path("folder.png")).unwrap();
    File::default()
        .with("latents", &values(0, &[5, 16], burn::tensor::DType::F32))
        .write(user.path("few"));
    for (flags, words) in [
        (&["--output", "absent/a.png"][..], &["cannot write", "absent"][..]),
        (&["--output", "folder.png"], &["is a folder"]),
        (&["--latents", "few"], &["`latents`", "[24, 16]"]),
        (&["--latents", "few", "--output", "./few"], &["would replace"]),
        (&["--latents", TENSORS, "--count", "2"], &["--count"]),
        (&["--embeddings", TENSORS], &["--embeddings"]),
        (&["--allow-unused", "nowhere"], &["nowhere"]),
    ] {
        assert_refused(&user, &[&["--prompt", PROMPT], flags].concat(), words);
    }
}

#[test]
fn values_that_are_not_finite_give_no_picture_and_no_latents() {
    let user = User::new();
    let noise = burn::tensor::TensorData::new(vec![f32::NAN; 24 * 16], [24, 16]);
    File::default().with("latents", &noise).write(user.path("noise"));
    for output in ["picture.png", "latents.safetensors"] {
        let outcome = user.run(&["--prompt", PROMPT, "--latents", "noise", "--output", output]);
        outcome.assert_fails(&["not finite"]);
        assert!(!user.path(output).exists());
    }
}

#[test]
fn a_billion_layers_are_refused_in_little_memory() {
    for (component, key) in [
        ("transformer", "num_layers"),
        ("transformer", "num_single_layers"),
        ("text_encoder", "num_hidden_layers"),
        ("text_encoder_2", "num_layers"),
        ("vae", "layers_per_block"),
    ] {
        let user = User::new();
        user.edit(&format!("{component}/config.json"), |config| config[key] = json!(1_000_000_000));
        let mut command = with_little_memory(user.command("model").args(KITE));
        Outcome::of(&mut command).assert_fails(&[component, "layers"]);
    }
}
