//! The files that `burn-offload video` writes, and what a failure leaves.

use super::*;

fn film(user: &User, flags: &[&str]) -> Outcome {
    user.run(&[&BRIEF, flags].concat())
}

#[test]
fn a_gif_has_every_frame_and_lasts_as_long_as_they_do() {
    let user = User::new(WAN);
    film(&user, &["--output", "a.GIF", "--fps", "12"]).json();
    film(&user, &["--output", "new/frames/"]).json();
    let mut options = gif::DecodeOptions::new();
    options.set_color_output(gif::ColorOutput::RGBA);
    let decoder = options.read_info(fs::File::open(user.path("a.GIF")).unwrap()).unwrap();
    let frames = Vec::from_iter(decoder.into_iter().map(Result::unwrap));
    assert_eq!((frames.len(), frames.iter().map(|it| it.delay).sum::<u16>()), (9, 75));

    let found = frames.iter().flat_map(|it| it.buffer.chunks(4)).flat_map(|it| &it[..3]);
    let expected = user.pixels("new/frames");
    let error: usize = found.zip(&expected).map(|(a, &b)| usize::from(a.abs_diff(b))).sum();
    assert!(error < 16 * expected.len(), "{error}");
}

#[test]
fn each_seed_gets_a_folder_and_frames_of_an_earlier_video_are_named() {
    let user = User::new(WAN);
    let run = |frames| {
        let flags = ["--frames", frames, "--count", "2", "--output", "f/"];
        Outcome::of(user.command().args(BRIEF).args(flags))
    };
    assert_eq!(run("5").json()["outputs"], json!(["f-0/", "f-1/"]));
    assert!(
        user.pixels("f-0").len() == 5 * 32 * 48 * 3 && user.pixels("f-0") != user.pixels("f-1")
    );
    run("1").assert_says(&["0002.png", "earlier video"]);
}

#[test]
fn without_ffmpeg_its_formats_are_refused_before_the_work() {
    let user = User::new(WAN);
    fs::remove_dir_all(user.path("model")).unwrap();
    for flags in [&["--output", "a.mp4"][..], &["--output", "a.webm"], &[]] {
        let mut command = user.command();
        Outcome::of(command.env("PATH", user.path("")).args(BRIEF).args(flags))
            .assert_fails(&["ffmpeg", ".gif"]);
    }
    assert_eq!(user.outputs(), [""; 0]);
}

/// A stand-in for ffmpeg, which runs `script` when it is to encode.
#[cfg(unix)]
fn with_ffmpeg(user: &User, script: &str, flags: &[&str]) -> Outcome {
    use std::os::unix::fs::PermissionsExt;

    let programs = tempfile::tempdir().unwrap();
    let ffmpeg = programs.path().join("ffmpeg");
    fs::write(&ffmpeg, format!("#!/bin/sh\n[ \"$1\" = -version ] && exit\n{script}\n")).unwrap();
    fs::set_permissions(&ffmpeg, fs::Permissions::from_mode(0o755)).unwrap();
    Outcome::of(user.command().env("PATH", programs.path()).args(flags))
}

#[cfg(unix)]
#[test]
fn a_failed_write_keeps_the_earlier_file_and_latents_that_finish_the_video() {
    const NAME: &str = "-a $(b) 'c'.mp4";
    const KEPT: &str = "-a $(b) 'c'-latents.safetensors";
    let (user, output) = (User::new(WAN), format!("--output={NAME}"));
    fs::write(user.path(NAME), "earlier").unwrap();
    let flags = [&BRIEF[..], &["--frames", "5"]].concat();
    let failed =
        with_ffmpeg(&user, "echo no encoder >&2; exit 1", &[&flags[..], &[&output]].concat());
    failed.assert_fails(&["no encoder", "--decode", KEPT]);
    assert_eq!(user.outputs(), [KEPT, NAME]);
    assert_eq!(fs::read(user.path(NAME)).unwrap(), b"earlier");

    let copy_input = "for last; do :; done; /bin/cat > \"$last\"";
    with_ffmpeg(&user, copy_input, &[&format!("--decode={KEPT}"), &output]).json();
    Outcome::of(user.command().args(&flags).args(["--output", "frames/"])).json();
    assert!(fs::read(user.path(NAME)).unwrap() == user.pixels("frames"));
    assert_eq!(user.outputs(), [KEPT, NAME, "frames"]);
}

#[test]
fn a_decoder_that_fails_keeps_the_latents_too() {
    let user = User::new(WAN);
    let path = user.path("model/vae/diffusion_pytorch_model.safetensors");
    let mut file = burn_offload_support::testing::File::read(&path);
    file.data.fill(0xff);
    file.write(path);
    film(&user, &["--output", "a.gif"]).assert_fails(&["not finite", "a-latents.safetensors"]);
    assert_eq!(user.outputs(), ["a-latents.safetensors"]);
    assert_eq!(stored(user.path("a-latents.safetensors"), "latents").shape[..], [1, 16, 3, 4, 6]);
}
