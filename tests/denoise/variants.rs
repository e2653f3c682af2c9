//! Single-file transformers and adapters, which `tests/fixtures/pipeline/make_variants.py` wrote.

use burn_offload::Checkpoint;
use burn_offload_support::testing::{File, Gguf};

use super::*;

fn variant(name: &str) -> String {
    format!("{FIXTURE}/variants/{name}.safetensors")
}

#[test]
fn a_single_file_gives_the_latents_of_its_twin_as_safetensors_or_gguf() {
    let user = User::new();
    let latents = |flags: &[&str]| {
        user.run(&[&KITE, flags, &["--output", "latents.safetensors"]].concat()).json();
        stored(user.path("latents.safetensors"), "latents")
    };
    let twin = latents(&[]);
    fs::remove_file(user.in_model("transformer/diffusion_pytorch_model.safetensors")).unwrap();

    let mut prefixed = File::read(variant("original"));
    let prefix = |(name, entry)| (format!("model.diffusion_model.{name}"), entry);
    prefixed.header = prefixed.header.into_iter().map(prefix).collect();
    prefixed.write(user.path("prefixed.safetensors"));
    let original = Checkpoint::open(variant("original")).unwrap();
    let gguf = original.keys().fold(Gguf::default(), |file, key| {
        let data = stored(variant("original"), key);
        file.with_tensor(key, 30, &data.shape, &data.bytes)
    });
    gguf.write(user.path("flux.gguf"));
    for file in [&variant("original"), "prefixed.safetensors", "flux.gguf"] {
        assert!(latents(&["--transformer", file]) == twin, "{file}");
    }
}

#[test]
fn scaled_fp8_and_adapters_give_the_pictures_of_diffusers() {
    let (user, kohya) = (User::new(), format!("{}:0.5", variant("kohya")));
    for (flags, case) in [
        (&["--transformer", &variant("scaled_fp8")][..], "scaled_fp8"),
        (&["--lora", &kohya], "kohya"),
        (&["--lora", &kohya, "--transformer", &variant("original"), "--budget", "64KiB"], "kohya"),
        (&["--lora", &variant("pytorch_lora_weights")], "diffusers"),
    ] {
        let outcome = user.run(&[&KITE, flags].concat());
        user.assert_drew_as_in(&outcome, &variant("pictures"), case);
        assert!(!outcome.stderr.to_lowercase().contains("warn"), "{}", outcome.stderr);
    }
}

#[test]
fn a_file_for_another_model_is_refused() {
    let (user, llama) = (User::new(), format!("{FIXTURE}/../gguf/layers"));
    user.run(&["--prompt", PROMPT, "--lora", &llama]).assert_fails(&["--lora", "q_proj"]);
    user.run(&["--prompt", PROMPT, "--transformer", &variant("kohya")])
        .assert_fails(&["--transformer"]);
    // Without a prompt, its layers for CLIP would have no effect.
    user.run(&["--lora", &variant("kohya")]).assert_fails(&["without --prompt"]);
}
