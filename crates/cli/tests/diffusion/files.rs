//! Transformers in one file, under their original names.

use burn_offload_support::testing::{File, Gguf};

use super::*;

const OWN: &str = "model/transformer/diffusion_pytorch_model.safetensors";

/// Each tensor with its original name, its shape and its values in bf16.
fn originals(user: &User) -> Vec<(String, Vec<usize>, Vec<u8>)> {
    let names: Value = read_json(&fixture("names.json")).unwrap();
    let joined = |(name, parts): (&String, &Value)| {
        let parts = parts.as_array().unwrap().iter();
        let parts = Vec::from_iter(parts.map(|it| stored(user.path(OWN), it.as_str().unwrap())));
        let mut shape = parts[0].shape.to_vec();
        shape[0] *= parts.len();
        (name.clone(), shape, parts.iter().flat_map(|it| it.as_bytes()).copied().collect())
    };
    names[user.family].as_object().unwrap().iter().map(joined).collect()
}

fn latents(user: &User, flags: &[&str]) -> Vec<f32> {
    let outcome = user.run(&[&BRIEF, flags, &["--output", "a.safetensors"]].concat());
    assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
    outcome.json();
    stored(user.path("a.safetensors"), "latents").iter().collect()
}

#[test]
fn a_single_file_gives_the_latents_of_its_twin_as_safetensors_or_gguf() {
    for family in [Z_IMAGE, WAN] {
        let (user, mut file, mut gguf) = (User::new(family), File::default(), Gguf::default());
        for (name, shape, bytes) in originals(&user) {
            file = file.with_raw(&format!("model.diffusion_model.{name}"), "BF16", &shape, &bytes);
            // llama.cpp's quantizer drops outer axes of length one.
            gguf = gguf.with_tensor(&name, 30, shape.strip_prefix(&[1]).unwrap_or(&shape), &bytes);
        }
        file.write(user.path("single.safetensors"));
        gguf.write(user.path("single.gguf"));
        let twin = latents(&user, &[]);
        fs::remove_file(user.path(OWN)).unwrap();
        for file in ["single.safetensors", "single.gguf"] {
            assert!(latents(&user, &["--transformer", file]) == twin, "{file} of {family}");
        }
    }
}

#[test]
fn the_second_transformer_has_a_flag_of_its_own() {
    let user = User::new(WAN);
    let second = "model/transformer_2/diffusion_pytorch_model.safetensors";
    user.edit("model_index.json", |it| it["boundary_ratio"] = json!(1.0));
    let usual = latents(&user, &[]);
    assert!(latents(&user, &["--transformer-2", second, "--transformer", second]) == usual);
    assert!(latents(&user, &["--transformer-2", OWN]) != usual);
}

#[test]
fn a_fused_matrix_in_int8_convrot_streams_as_int8_and_gives_the_latents_of_its_values() {
    let (user, mut rotated, mut floats) = (User::new(Z_IMAGE), File::default(), File::default());
    for (name, shape, bytes) in originals(&user) {
        let Some(module) = name.strip_suffix(".weight").filter(|it| it.ends_with("qkv")) else {
            [rotated, floats] =
                [rotated, floats].map(|it| it.with_raw(&name, "BF16", &shape, &bytes));
            continue;
        };
        let codes = Vec::from_iter(bytes.iter().step_by(2).copied());
        let scales = Vec::from_iter((0..shape[0]).map(|row| (1 + row % 3) as f32 / 1024.0));
        let sign = |from: usize, to: usize| if from % 4 + to % 4 == 3 { -1.0 } else { 1.0 };
        let value = |to: usize| {
            let term = |from: usize| {
                f32::from(codes[from] as i8) * sign(from, to) * sign(from / 4, to / 4)
            };
            (to / 16 * 16..).take(16).map(term).sum::<f32>() / 4.0 * scales[to / shape[1]]
        };
        let values = Vec::from_iter((0..codes.len()).map(value).flat_map(f32::to_le_bytes));
        floats = floats.with_raw(&name, "F32", &shape, &values);
        let note = json!({ "format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 16 });
        let (note, scales) =
            (note.to_string(), Vec::from_iter(scales.iter().flat_map(|it| it.to_le_bytes())));
        rotated = (rotated.with_raw(&name, "I8", &shape, &codes))
            .with_raw(&format!("{name}_scale"), "F32", &[shape[0], 1], &scales)
            .with_raw(&format!("{module}.comfy_quant"), "U8", &[note.len()], note.as_bytes());
    }
    rotated.write(user.path("rotated.safetensors"));
    floats.write(user.path("floats.safetensors"));
    let [found, expected] = ["rotated.safetensors", "floats.safetensors"]
        .map(|it| latents(&user, &["--transformer", it]));
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4));
    assert!(found != latents(&user, &[]));

    let outcome = user.run(&[&BRIEF[..], &["--transformer", "rotated.safetensors"]].concat());
    let sizes = ["stored_bytes", "model_bytes"].map(|it| outcome.json()["report"][it].as_u64());
    assert!(sizes[0] < sizes[1]);
}
