//! Pictures and videos against diffusers'.

use super::*;

/// Runs one of the fixture's cases, and checks it.
#[track_caller]
fn check(family: &'static str, name: &str, flags: &[&str]) -> Outcome {
    let (user, mut own) = (User::new(family), Vec::new());
    let cases: Value = read_json(&fixture("cases.json")).unwrap();
    for (key, value) in cases[family][name].as_object().unwrap() {
        match (key.as_str(), value) {
            ("boundary_ratio", _) => user.edit("model_index.json", |it| it[key] = value.clone()),
            (_, Value::Object(settings)) => user.edit("scheduler/scheduler_config.json", |it| {
                it.as_object_mut().unwrap().extend(settings.clone())
            }),
            (_, Value::String(text)) => own.push(format!("--{key}={text}")),
            _ => own.push(format!("--{key}={value}")),
        }
    }
    let output = if family == WAN { "frames/" } else { "a.png" };
    let own = Vec::from_iter(own.iter().map(String::as_str));
    let outcome = user.run(&[&own, flags, &["--output", output]].concat());
    assert_eq!(outcome.json()["outputs"], json!([output]));

    let (found, expected) = (user.pixels(output), stored(user.tensors(), name));
    assert_eq!(found.len(), expected.num_elements());
    let furthest = expected.iter::<u8>().zip(found).map(|(a, b)| a.abs_diff(b)).max();
    assert!(furthest <= Some(1), "{name} is off by {furthest:?}");
    assert_eq!(user.outputs(), [output.trim_end_matches('/')]);
    outcome
}

fn stages(outcome: &Outcome) -> Vec<&str> {
    let stages = outcome.json()["stages"].as_array().unwrap();
    stages.iter().map(|it| it["model"].as_str().unwrap()).collect()
}

#[test]
fn z_image_gives_diffusers_picture_with_guidance_and_without() {
    for case in ["turbo", "guided"] {
        let outcome = check(Z_IMAGE, case, &["--budget", "200KiB"]);
        assert_eq!(stages(&outcome), ["Qwen", "Z-Image", "VAE"]);
        assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
    }
    check(Z_IMAGE, "empty", &[]).assert_says(&["Qwen takes 32 tokens"]);
}

#[test]
fn wan_gives_diffusers_frames_with_one_transformer_and_with_two() {
    let two = check(WAN, "two", &["--budget", "64KiB"]);
    assert_eq!(stages(&two), ["UMT5", "Wan", "Wan 2", "VAE"]);
    assert!(!two.stderr.contains("warning"), "{}", two.stderr);
    two.assert_says(&["Step 1 of 4", " left"]);
    assert_eq!(stages(&check(WAN, "one", &[])), ["UMT5", "Wan", "VAE"]);
    check(WAN, "unguided", &[]).assert_says(&["UMT5 takes 3 tokens"]);
}

#[test]
fn wan_follows_its_scheduler() {
    ["third_order", "euler"].into_iter().for_each(|case| drop(check(WAN, case, &[])));
}

#[test]
fn each_of_wans_transformers_takes_its_own_lora_with_differences() {
    check(WAN, "lora", &[]);
}

#[test]
fn guidance_moves_no_more_bytes() {
    for (family, budget, none, name) in
        [(WAN, "24KiB", "1", "Wan"), (Z_IMAGE, "200KiB", "0", "Z-Image")]
    {
        let streamed = |guidance| {
            let flags = ["--guidance", guidance, "--budget", budget, "--output", "a.safetensors"];
            let outcome = User::new(family).run(&[&BRIEF[..], &flags].concat());
            let models = outcome.json()["report"]["models"].as_array().unwrap();
            models.iter().find(|it| it["name"] == name).unwrap()["streamed_bytes"].as_u64().unwrap()
        };
        let [guided, plain] = ["4", none].map(streamed);
        assert!(plain > 0 && guided <= plain + plain / 10, "{guided} against {plain} for {family}");
    }
}
