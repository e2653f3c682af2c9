//! Bad input is named before any model runs.

use super::*;

#[track_caller]
fn assert_refused(user: &User, flags: &[&str], words: &[&str]) {
    let output = ["--output", if user.family == WAN { "a.gif" } else { "a.png" }];
    let output = output.iter().filter(|_| !flags.contains(&"--output"));
    let outcome = Outcome::of(user.command().args(BRIEF).args(flags).args(output));
    outcome.assert_fails(words);
    assert!(!outcome.stderr.contains("Step 1") && user.outputs().is_empty(), "{}", outcome.stderr);
}

#[test]
fn flags_that_cannot_work_are_named() {
    let (user, picture) = (User::new(WAN), fixture("z-image.safetensors"));
    let other = fixture("z-image/transformer/diffusion_pytorch_model.safetensors");
    for (flags, words) in [
        (&["--frames", "8"][..], &["8 frames", "5 or 9"][..]),
        (&["--output", "a.avi"], &[".mp4", ".gif"]),
        (&["--output", "absent/a.gif"], &["cannot write", "absent"]),
        (&["--output", "lora.safetensors/"], &["lora.safetensors"]),
        (
            &["--output", "lora.safetensors", "--lora-2", "lora.safetensors"],
            &["would replace --lora-2"],
        ),
        (&["--fps", "0"], &["frames a second"]),
        (&["--latents", picture.to_str().unwrap()], &["`latents`", "[16, 21, 4, 6]"]),
        (&["--transformer", other.to_str().unwrap()], &["--transformer", "ZImagePipeline"]),
    ] {
        assert_refused(&user, flags, words);
    }
    user.edit("model_index.json", |it| it["boundary_ratio"] = Value::Null);
    assert_refused(&user, &["--guidance-2", "3"], &["one transformer", "--guidance-2"]);
    assert_refused(&user, &["--lora-2", "lora.safetensors"], &["one transformer", "--lora-2"]);
    assert_refused(
        &User::new(Z_IMAGE),
        &["--lora", "lora.safetensors"],
        &["--lora", "does not have"],
    );
}

#[test]
fn a_pipeline_of_the_other_command_is_pointed_to_it() {
    for (family, other, command) in
        [(WAN, Z_IMAGE, "burn-offload video"), (Z_IMAGE, WAN, "burn-offload image")]
    {
        let user = User { family: other, ..User::new(family) };
        assert_refused(&user, &[], &[command]);
    }
}

#[test]
fn a_setting_that_is_not_supported_is_named() {
    const SCHEDULE: &str = "scheduler/scheduler_config.json";
    for (family, name, key, value) in [
        (WAN, "model_index.json", "expand_timesteps", json!(true)),
        (WAN, SCHEDULE, "_class_name", json!("DDIMScheduler")),
        (WAN, SCHEDULE, "solver_order", json!(9)),
        (WAN, SCHEDULE, "use_karras_sigmas", json!(true)),
        (WAN, "vae/config.json", "is_residual", json!(true)),
        (WAN, "vae/config.json", "dim_mult", json!([])),
        (WAN, "vae/config.json", "latents_std", json!([1.0])),
        (WAN, "text_encoder/config.json", "d_model", json!(24)),
        (Z_IMAGE, "transformer/config.json", "axes_dims", json!([4, 4, 4])),
        (Z_IMAGE, "transformer/config.json", "siglip_feat_dim", json!(8)),
        (Z_IMAGE, "text_encoder/config.json", "hidden_size", json!(24)),
    ] {
        let user = User::new(family);
        user.edit(name, |config| config[key] = value);
        assert_refused(&user, &[], &[key]);
    }
}

#[test]
fn a_negative_prompt_without_guidance_is_reported() {
    let outcome = User::new(Z_IMAGE).run(&[&BRIEF[..], &["--negative-prompt", "rain"]].concat());
    outcome.assert_says(&["negative prompt has no effect"]);
}

#[test]
fn the_smallest_budget_that_inspect_tells_is_enough() {
    for family in [Z_IMAGE, WAN] {
        let user = User::new(family);
        let found = Outcome::of(program("inspect").arg(user.path("model")));
        let budget = format!("{}B", found.json()["smallest_budget_bytes"]);
        let output = if family == WAN { "a.gif" } else { "a.png" };
        user.run(&[&BRIEF[..], &["--budget", &budget, "--output", output]].concat()).json();
    }
}
