//! Finding and checking the compiler, and keeping what it has made.

use std::fs;
use std::process::Command;

use burn::prelude::*;
use burn_offload_support::testing::alone::is_alone;

use super::{Run, StandIn};
use crate::tests::budget;
use crate::tests::gpu::{DEVICE, Unfused};
use crate::{Offload, OffloadBackend};

/// Prints why the device cannot be used, or runs a kernel.
fn open_and_compute() {
    match Offload::<Unfused>::new(&DEVICE, budget(1 << 20)) {
        Ok(_) => drop(Tensor::<OffloadBackend<Unfused>, 1>::ones([8], &DEVICE).exp().into_data()),
        Err(error) => println!("refused: {error}"),
    }
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let text = Run::of(command).text;
    assert!(text.lines().any(|it| it.contains("refused: ") && it.contains(cause)), "{text}");
}

#[track_caller]
fn assert_runs(command: &mut Command) -> Run {
    let run = Run::of(command);
    assert!(run.count("launch") > 0, "{}", run.text);
    run
}

#[test]
fn a_compiler_that_does_not_suit_is_refused_with_the_remedy() {
    if is_alone() {
        return open_and_compute();
    }
    let stand_in = StandIn::with_compiler();
    let cause = "NVRTC 12.4 is too old for a card of compute capability 12.0; install CUDA 13.0";
    assert_refused(stand_in.command(120).env("STAND_IN_NVRTC", "12040"), cause);
    assert_runs(stand_in.command(89).env("STAND_IN_NVRTC", "12040"));
    assert_refused(&mut stand_in.command(61), "compute capability 6.1; install CUDA 12");

    let mut old_driver = stand_in.command(89);
    assert_runs(old_driver.env("STAND_IN_DRIVER", "12080"));
    let cause = "NVRTC 13.0 is newer than the driver; update that, or install CUDA 12.8";
    assert_refused(old_driver.env("STAND_IN_REFUSE", "load 0"), cause);
}

#[test]
fn a_toolkit_needs_no_library_path_and_a_missing_one_gets_a_remedy() {
    if is_alone() {
        return open_and_compute();
    }
    let stand_in = StandIn::with_compiler();
    let mut command = stand_in.command(89);
    assert_runs(command.env("LD_LIBRARY_PATH", stand_in.path("")));

    let (conda, packaged) =
        (stand_in.path("conda"), format!("conda/targets/{}-linux", std::env::consts::ARCH));
    fs::create_dir_all(stand_in.path(&packaged)).unwrap();
    fs::rename(stand_in.path("include"), stand_in.path(&packaged).join("include")).unwrap();
    command.env("PATH", "").env_remove("CONDA_PREFIX");
    assert_refused(&mut command, "has no include/cuda_runtime.h; run `pip install ");
    let remedy = format!("set `CUDA_PATH` to {}", stand_in.path(&packaged).display());
    assert_refused(command.env("CONDA_PREFIX", conda), &remedy);
}

#[test]
fn a_second_run_compiles_nothing_unless_the_card_has_changed() {
    if is_alone() {
        return open_and_compute();
    }
    let stand_in = StandIn::with_compiler();
    let mut command = stand_in.command(89);
    let compiles = ["89", "89", "86"]
        .map(|card| assert_runs(command.env("STAND_IN_CARD", card)).count("compile") > 0);
    assert_eq!(compiles, [true, false, true]);
}
