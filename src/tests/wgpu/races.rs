//! Memory that is reused under kernels, aliases and other threads.

use std::thread;

use burn::prelude::*;
use burn_offload_models::StackConfig;
use burn_offload_support::testing::{Weights, round_to_bf16};

use super::{MIB, across_budgets, in_ram, open, rig};
use crate::tests::aliases::check_kept_results;
use crate::tests::spy::{self, Fences};
use crate::tests::{abuse, any_gpu, budget, wave};
use crate::{MemorySize, ModelOptions, Offload, StorageFormat};

fused_and_unfused!(
    the_release_fence_is_what_keeps_numbers_right,
    the_staging_ring_is_not_refilled_under_a_copy,
    kept_results_do_not_change,
    threads_share_a_tight_budget,
    abuse_changes_no_number,
);

fn the_release_fence_is_what_keeps_numbers_right<B: Backend>() {
    let (config, device) = (StackConfig { blocks: 7, width: 64, hidden: 64 }, Default::default());
    let weights = Weights::of(&round_to_bf16(config.init::<B>(&device)));
    // With one row, the last format is read where it lies.
    let cases = [
        (StorageFormat::Native, 56_000),
        (StorageFormat::Lossless, 56_000),
        (StorageFormat::Fp8Scaled, 36_000),
    ];
    for (format, bytes) in cases {
        let outputs = |offload: Offload<B>| {
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            let model = loader.load(config.init(&device), &mut weights.store()).unwrap();
            let run = |model: burn_offload_models::Stack<_>| {
                let outputs = Vec::from_iter((0..8).map(|step| model.forward(wave([1, 64], step))));
                Vec::from_iter(outputs.into_iter().map(Tensor::into_data))
            };
            thread::scope(|scope| {
                let threads = [model.clone(), model].map(|model| scope.spawn(move || run(model)));
                threads.map(|it| it.join().unwrap()).concat()
            })
        };
        let expected = outputs(open(budget(MIB)));
        across_budgets::<B>().check(
            &outputs(open(budget(bytes))),
            &expected,
            &format!("{format:?}"),
        );
        let unfenced = outputs(spy::offload(Fences::Ignored, &in_ram(budget(bytes))));
        let all = |it: &[TensorData]| Vec::from_iter(it.iter().flat_map(TensorData::iter::<f32>));
        let is_close =
            std::iter::zip(all(&unfenced), all(&expected)).all(|(a, b)| (a - b).abs() < 0.01);
        assert!(!is_close, "no race showed without the fence, in {format:?}");
    }
}

/// Kernels hold the queue up here, and the model passes through the ring several times meanwhile.
fn the_staging_ring_is_not_refilled_under_a_copy<B: Backend>() {
    let (config, device) =
        (StackConfig { blocks: 16, width: 512, hidden: 512 }, Default::default());
    let (weights, folder) = (Weights::of(&config.init::<B>(&device)), tempfile::tempdir().unwrap());
    let outputs = |offload: &Offload<B>| {
        let model =
            offload.load(config.init(&device), weights.checkpoint_in(folder.path())).unwrap();
        let outputs = Vec::from_iter((0..2).map(|step| model.forward(wave([64, 512], step))));
        Vec::from_iter(outputs.into_iter().map(Tensor::into_data))
    };
    let expected = outputs(&open(budget(64 * MIB)));
    let offload = open(budget(4 * MIB).with_host_budget(MemorySize::bytes(8 * MIB)));
    assert!(outputs(&offload) == expected);
    let report = offload.report();
    assert!(report.read_bytes > 48 * MIB && report.peak_host_bytes <= 8 * MIB, "{report}");
}

fn kept_results_do_not_change<B: Backend>() {
    check_kept_results(&open::<B>(budget(MIB).with_prefetch(false)));
}

fn threads_share_a_tight_budget<B: Backend>() {
    any_gpu::check_threads_in_a_tight_budget(&rig::<B>());
}

fn abuse_changes_no_number<B: Backend>() {
    abuse::check_all(&rig::<B>());
}
