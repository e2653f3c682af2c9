//! Single-file transformers and adapters, which `tests/fixtures/pipeline/make_variants.py` wrote.

use burn::tensor::DType;
use burn_offload::Checkpoint;
use burn_offload_support::testing::{File, Gguf, values};

use super::*;

fn variant(name: &str) -> String {
    format!("{FIXTURE}/variants/{name}.safetensors")
}

#[test]
fn a_single_file_gives_the_latents_of_its_twin_as_safetensors_or_gguf() {
    let user = User::new();
    let twin = latents(&user, &[]);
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
        assert!(latents(&user, &["--transformer", file]) == twin, "{file}");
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
        // One of these files also holds a decoder, which must be reported.
        let mut warnings = outcome.stderr.lines().filter(|it| it.to_lowercase().contains("warn"));
        assert!(warnings.all(|it| it.contains("also has `vae`")), "{}", outcome.stderr);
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

fn latents(user: &User, flags: &[&str]) -> Vec<f32> {
    user.run(&[&KITE, flags, &["--output", "latents.safetensors"]].concat()).json();
    stored(user.path("latents.safetensors"), "latents").iter().collect()
}

/// As a share of the largest expected value.
fn difference(found: &[f32], expected: &[f32]) -> f32 {
    let largest = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    largest.unwrap() / expected.iter().map(|it| it.abs()).fold(0.0, f32::max)
}

/// Each layer has its name in the file, diffusers' modules that share its rows, and their shape.
fn assert_acts_as_diffusers_twin<const N: usize>(
    endings: [&str; 2],
    layers: [(&str, Vec<String>, [usize; 2]); N],
) {
    let (user, mut file, mut twin) = (User::new(), File::default(), File::default());
    for (seed, (name, modules, [rows, inputs])) in layers.into_iter().enumerate() {
        let down = values(seed, &[2, inputs], DType::F32);
        let up = values(seed + 9, &[modules.len() * rows, 2], DType::F32);
        file = file.with(&format!("{name}.{}.weight", endings[0]), &down);
        file = file.with(&format!("{name}.{}.weight", endings[1]), &up);
        for (module, part) in modules.iter().zip(up.bytes.chunks(rows * 2 * 4)) {
            twin = twin.with(&format!("{module}.lora_A.weight"), &down);
            twin = twin.with_raw(&format!("{module}.lora_B.weight"), "F32", &[rows, 2], part);
        }
    }
    file.write(user.path("style.safetensors"));
    twin.write(user.path("twin.safetensors"));
    let expected = latents(&user, &["--lora", "twin.safetensors:0.2"]);
    assert!(difference(&latents(&user, &["--lora", "style.safetensors:0.2"]), &expected) < 1e-4);
    assert!(difference(&latents(&user, &[]), &expected) > 1e-2);
}

#[test]
fn a_lora_in_the_style_of_xlabs_acts_as_in_diffusers() {
    let double = |it: &str| format!("transformer.transformer_blocks.0.attn.{it}");
    let single = |it: &str| format!("transformer.single_transformer_blocks.0.{it}");
    let layers = [
        ("double_blocks.0.processor.qkv_lora1", ["to_q", "to_k", "to_v"].map(double).to_vec(), 24),
        (
            "double_blocks.0.processor.qkv_lora2",
            ["add_q_proj", "add_k_proj", "add_v_proj"].map(double).to_vec(),
            24,
        ),
        ("double_blocks.0.processor.proj_lora1", vec![double("to_out.0")], 24),
        ("double_blocks.0.processor.proj_lora2", vec![double("to_add_out")], 24),
        (
            "single_blocks.0.processor.qkv_lora",
            ["attn.to_q", "attn.to_k", "attn.to_v"].map(single).to_vec(),
            24,
        ),
        ("single_blocks.0.processor.proj_lora", vec![single("proj_out")], 120),
    ];
    assert_acts_as_diffusers_twin(
        ["down", "up"],
        layers.map(|(name, modules, inputs)| (name, modules, [24, inputs])),
    );
}

#[test]
fn a_lora_that_comfyui_or_lycoris_saved_acts_as_in_diffusers() {
    let layers = [
        (
            "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1",
            "text_encoder.text_model.encoder.layers.0.mlp.fc1",
            [24, 16],
        ),
        (
            "diffusion_model.double_blocks.0.img_attn.proj",
            "transformer.transformer_blocks.0.attn.to_out.0",
            [24, 24],
        ),
        (
            "lycoris_transformer_blocks_0_attn_to_v",
            "transformer.transformer_blocks.0.attn.to_v",
            [24, 24],
        ),
    ];
    for (name, module, shape) in layers {
        assert_acts_as_diffusers_twin(
            ["lora_down", "lora_up"],
            [(name, vec![module.to_owned()], shape)],
        );
    }
}

#[test]
fn in_f16_a_text_stream_beyond_its_range_is_clamped_as_in_diffusers() {
    let user = User::new();
    let path = user.in_model("transformer/diffusion_pytorch_model.safetensors");
    let mut file = File::read(&path);
    // A channel of the feed-forward's output, and its gate. Only their product is beyond f16.
    for (name, value) in [("ff_context.net.2", 32768.0), ("norm1_context.linear", 8.0)] {
        let end = &file.header[&format!("transformer_blocks.0.{name}.bias")]["data_offsets"][1];
        let end = end.as_u64().unwrap() as usize;
        file.data[end - 2..end].copy_from_slice(&half::bf16::from_f32(value).to_le_bytes());
    }
    file.write(path);
    assert!(
        difference(&latents(&user, &["--dtype", "f16"]), &latents(&user, &["--dtype", "f32"]))
            < 0.02
    );
}

#[test]
fn what_a_single_file_lacks_or_has_to_spare_is_reported() {
    let user = User::new();
    let mut all_in_one = File::read(variant("original"));
    let prefix = |(name, entry)| (format!("model.diffusion_model.{name}"), entry);
    all_in_one.header = all_in_one.header.into_iter().map(prefix).collect();
    let encoder = values(0, &[2], DType::F32);
    all_in_one
        .with("text_encoders.clip_l.logit_scale", &encoder)
        .write(user.path("all.safetensors"));
    user.edit("transformer/config.json", |config| config["num_layers"] = 2.into());
    let outcome = user.run(&[&KITE[..], &["--transformer", "all.safetensors"]].concat());
    user.assert_drew(&outcome, "0");
    outcome.assert_says(&["`text_encoders`, which is not used", "1 double and 1 single blocks"]);
    Outcome::of(user.command("all.safetensors").args(KITE)).assert_fails(&["--transformer"]);
}
