//! Outputs destroy no file, and are what their names say.

use super::*;

#[test]
fn an_output_replaces_no_input_and_not_the_other_output() {
    let user = User::new();
    fs::copy(TENSORS, user.path("noise.safetensors")).unwrap();
    fs::copy(format!("{FIXTURE}/variants/kohya.safetensors"), user.path("style.safetensors"))
        .unwrap();
    let inputs =
        ["--prompt", PROMPT, "--latents", "noise.safetensors", "--lora", "style.safetensors"];
    let before = files_in(&user.path(""));
    for name in before.keys() {
        user.run(&[&inputs[..], &["--trace", name]].concat()).assert_fails(&["would replace"]);
        if name.ends_with(".safetensors") {
            user.run(&[&inputs[..], &["--output", name]].concat()).assert_fails(&["would replace"]);
        }
    }
    user.run(&[&inputs[..], &["--output", "a.png", "--trace", "./a.png"]].concat())
        .assert_fails(&["--output would replace --trace"]);
    assert!(files_in(&user.path("")) == before);
}

#[test]
fn a_picture_without_a_name_takes_the_next_free_one() {
    let user = User::new();
    fs::write(user.path("picture.png"), "an earlier one").unwrap();
    for name in ["picture_2.png", "picture_3.png"] {
        let outcome = user.run(&KITE);
        assert_eq!(outcome.json()["outputs"][0], name);
        user.assert_drew(&outcome, "0");
    }
    assert_eq!(fs::read(user.path("picture.png")).unwrap(), b"an earlier one");
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_earlier_picture_and_no_other_file() {
    let user = User::new();
    fs::write(user.path("kite.png"), "an earlier one").unwrap();
    let before = files_in(&user.path(""));
    for flags in [&["--output", "kite.png"][..], &[]] {
        let mut command = limited(user.command("model").args(KITE).args(flags), &["-f 1"]);
        Outcome::of(&mut command).assert_fails(&["cannot write"]);
        assert!(files_in(&user.path("")) == before);
    }
}

#[test]
fn the_extension_says_the_format_and_an_unknown_one_is_refused_before_the_work() {
    let user = User::new();
    let to = |name| user.run(&[&KITE[..], &["--output", name]].concat());
    for (name, format) in
        [("kite.JPG", image::ImageFormat::Jpeg), ("kite.png", image::ImageFormat::Png)]
    {
        to(name).json();
        assert_eq!(image::guess_format(&fs::read(user.path(name)).unwrap()).unwrap(), format);
    }
    let [jpeg, png] = ["kite.JPG", "kite.png"].map(|name| user.pixels(name));
    let error: usize = jpeg.iter().zip(&png).map(|(a, b)| usize::from(a.abs_diff(*b))).sum();
    assert!(error < 8 * png.len(), "{error}");

    let outcome = user.run_endless(&[&KITE[..], &["--output", "kite.webp"]].concat());
    outcome.assert_fails(&["`.webp`", ".png"]);
    assert!(!user.path("kite.webp").exists());
}

#[test]
fn stdout_has_only_the_names_of_the_pictures() {
    let (user, mut command) = (User::new(), program::bare());
    command.current_dir(user.path("")).args([
        "image",
        "--backend",
        "cpu",
        "-m",
        "model",
        "-p",
        PROMPT,
    ]);
    command.args(["--height", "32", "--width", "48", "--steps", "1", "--count", "2"]);
    let [brief, full] = [&[][..], &["--report"]].map(|flags| command.args(flags).output().unwrap());
    assert_eq!(String::from_utf8_lossy(&brief.stdout), "picture-0.png\npicture-1.png\n");
    assert_eq!(String::from_utf8_lossy(&full.stdout), "picture-0_2.png\npicture-1_2.png\n");
    assert_eq!(String::from_utf8_lossy(&brief.stderr).lines().count(), 1);
    assert!(String::from_utf8_lossy(&full.stderr).contains("budget"));
}

#[test]
fn a_closed_stderr_changes_nothing() {
    let (user, (_, closed)) = (User::new(), std::io::pipe().unwrap());
    user.assert_drew(&Outcome::of(user.command("model").args(KITE).stderr(closed)), "0");
}
