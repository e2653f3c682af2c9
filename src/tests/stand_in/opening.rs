//! An `Offload` can be opened while Fusion's thread is at work.

use std::time::Duration;
use std::{process, thread};

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_offload_support::testing::alone::is_alone;

use super::{Run, StandIn};
use crate::tests::budget;
use crate::tests::gpu::{DEVICE, Fused};
use crate::{Offload, OffloadBackend};

const DEADLOCK: Duration = Duration::from_secs(120);

fn after_ops_of<B: Backend>() {
    if !is_alone() {
        let run = Run::of(&mut StandIn::with_compiler().command(90));
        return assert!(run.count("launch") > 0);
    }
    thread::spawn(|| {
        thread::sleep(DEADLOCK);
        process::abort()
    });
    let random = |_| Tensor::<B, 1>::random([64], Distribution::Default, &Default::default());
    let _queued = Vec::from_iter((0..500).map(random));
    Offload::<Fused>::new(&DEVICE, budget(1 << 20)).unwrap();
}

#[test]
fn after_ops_of_this_backend() {
    after_ops_of::<OffloadBackend<Fused>>();
}

#[test]
fn after_ops_of_the_plain_backend() {
    after_ops_of::<Fused>();
}
