//! Pictures against diffusers', and what else a run gives.

use burn_offload_support::testing::File;
use serde_json::json;

use super::*;

fn cases() -> Value {
    read_json(&Path::new(FIXTURE).join("cases.json")).unwrap()
}

#[test]
fn every_prompt_gives_diffusers_picture_from_either_form_of_clips_tokenizer() {
    let (user, published) = (User::new(), User::new());
    published.split_clips_tokenizer();
    for (index, prompt) in cases()["prompts"].as_array().unwrap().iter().enumerate() {
        let prompt = prompt.as_str().unwrap();
        for (user, budget) in [(&user, "1MiB"), (&published, "64KiB")] {
            let outcome = user.run(&["--prompt", prompt, "--latents", TENSORS, "--budget", budget]);
            user.assert_drew(&outcome, &index.to_string());
            match prompt.len() > 1000 {
                true => outcome.assert_says(&["CLIP takes 77 tokens", "T5 takes 512 tokens"]),
                false => {
                    assert!(!outcome.stderr.to_lowercase().contains("warn"), "{}", outcome.stderr)
                }
            }
        }
    }
}

#[test]
fn the_folders_schedule_is_followed() {
    for (name, settings) in cases()["schedules"].as_object().unwrap() {
        let user = User::new();
        user.edit("scheduler/scheduler_config.json", |config| *config = settings.clone());
        user.assert_drew(&user.run(&KITE), name);
    }
}

#[test]
fn the_encoders_load_under_each_name_that_transformers_has_given_their_tensors() {
    let user = User::new();
    let rename = |component: &str, change: fn(&str) -> String| {
        let path = user.in_model(&format!("{component}/model.safetensors"));
        let mut file = File::read(&path);
        file.header.remove("__metadata__");
        file.header = file.header.into_iter().map(|(name, it)| (change(&name), it)).collect();
        file.write(path);
    };
    rename("text_encoder_2", |name| name.replace("shared.", "encoder.embed_tokens."));
    rename("text_encoder", |name| name.replace("text_model.", ""));
    user.assert_drew(&user.run(&KITE), "0");
    rename("text_encoder", |name| format!("text_model.{name}"));
    user.assert_drew(&user.run(&KITE), "0");
}

#[test]
fn clip_pools_at_the_end_token_that_its_config_names() {
    let user = User::new();
    user.edit("text_encoder/config.json", |config| {
        config["eos_token_id"] = json!(config["vocab_size"].as_u64().unwrap() - 1);
    });
    user.assert_drew(&user.run(&KITE), "0");
}

#[test]
fn each_of_several_seeds_is_the_picture_of_that_seed_alone() {
    let user = User::new();
    let outcome =
        user.run(&["--prompt", PROMPT, "--seed", "7", "--count", "2", "--output", "a.png"]);
    assert_eq!(outcome.json()["outputs"], json!(["a-7.png", "a-8.png"]));
    user.run(&["--prompt", PROMPT, "--seed", "8", "--output", "b.PNG"]).json();
    assert!(user.pixels("a-8.png") == user.pixels("b.PNG"));
    assert!(user.pixels("a-7.png") != user.pixels("b.PNG"));

    let stages = outcome.json()["stages"].as_array().unwrap();
    let models = Vec::from_iter(stages.iter().map(|it| it["model"].as_str().unwrap()));
    assert_eq!(models, ["CLIP", "T5", "Flux", "VAE", "Flux", "VAE"]);
    assert!(stages.iter().all(|it| it["seconds"].as_f64() > Some(0.0)));
    let reported = outcome.json()["report"]["models"].as_array().unwrap();
    assert_eq!(Vec::from_iter(reported.iter().map(|it| it["name"].as_str().unwrap())), models[..4]);
    assert!(reported.iter().all(|it| it["streamed_bytes"].as_u64() > Some(0)));
    assert_eq!(outcome.json()["step_seconds"].as_array().unwrap().len(), 6);
}

#[test]
fn a_picture_holds_its_prompt_and_settings() {
    let user = User::new();
    user.run(&["--prompt", "風 kite", "--seed", "5"]).json();
    let file = std::io::Cursor::new(fs::read(user.path("picture.png")).unwrap());
    let reader = png::Decoder::new(file).read_info().unwrap();
    let prompt = &reader.info().utf8_text[0];
    assert_eq!((&*prompt.keyword, &*prompt.get_text().unwrap()), ("prompt", "風 kite"));
    let notes = reader.info().uncompressed_latin1_text.iter();
    let notes = BTreeMap::from_iter(notes.map(|it| (&*it.keyword, &*it.text)));
    assert_eq!([notes["seed"], notes["steps"], notes["guidance"]], ["5", "3", "3.5"]);
}

#[test]
fn a_transformer_alone_still_turns_embeddings_into_latents() {
    let (user, folder) = (User::new(), Path::new(FIXTURE).with_file_name("flux"));
    let tensors = folder.join("tensors.safetensors");
    let mut command = program("image");
    command.current_dir(&user.0).args(["--height", "48", "--width", "80", "--steps", "3"]);
    Outcome::of(
        command.arg("--model").arg(folder.join("transformer")).arg("--embeddings").arg(&tensors),
    )
    .json();
    let (found, denoised) =
        (stored(user.path("latents.safetensors"), "latents"), stored(tensors, "denoised"));
    assert_eq!(found.shape, denoised.shape);
    for (found, denoised) in found.iter::<f32>().zip(denoised.iter::<f32>()) {
        assert!((found - (denoised / 0.3611 + 0.1159)).abs() < 1e-3);
    }
}
