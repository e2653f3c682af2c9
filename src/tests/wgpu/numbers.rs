//! Offloaded models against resident ones.

use burn::prelude::*;
use burn_offload_models::StackConfig;
use burn_offload_support::testing::{Weights, formats, round_to_bf16};

use super::{MIB, Unfused, across_budgets, open, rig, start};
use crate::tests::rig::Tolerance;
use crate::tests::{any_gpu, budget, foreign, ops, views, wave, with_burns_kernels};
use crate::{ModelOptions, OffloadBackend, StorageFormat};

fused_and_unfused!(
    burns_kernels_give_every_format_the_bits_of_its_rounded_weights,
    few_rows_read_packed_weights_in_any_budget,
    quantized_weights_give_the_resident_numbers,
    slices_and_tiles_give_the_resident_numbers,
    ops_that_burn_gets_wrong_are_right,
    models_of_others_give_the_resident_numbers,
);

#[test]
#[ignore = "needs a wgpu adapter"]
fn every_op_gives_the_plain_result() {
    start();
    ops::check_all(&rig::<Unfused>(), &ops::CUBECL);
}

fn burns_kernels_give_every_format_the_bits_of_its_rounded_weights<B: Backend>() {
    with_burns_kernels::<B>(|| any_gpu::check_formats(&rig::<B>()));
}

fn few_rows_read_packed_weights_in_any_budget<B: Backend>() {
    let (config, device) = (StackConfig { blocks: 6, width: 24, hidden: 44 }, Default::default());
    let weights = Weights::of(&round_to_bf16(config.init::<B>(&device)));
    for format in formats() {
        let [(model, offload), (resident, _)] = [11_000, MIB].map(|bytes| {
            let offload = open::<B>(budget(bytes));
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            (loader.load(config.init(&device), &mut weights.store()).unwrap(), offload)
        });
        let dense = Weights::of(&model).fill(config.init::<B>(&device));
        let launches = || offload.report().kernels.get("matvec").copied().unwrap_or(0);
        let before = launches();
        for rows in [1, 8, 9] {
            let found = model.forward(wave([rows, 24], 0));
            let in_a_roomy_budget = resident.forward(wave([rows, 24], 0)).into_data();
            across_budgets::<B>().check(
                &[found.to_data()],
                &[in_a_roomy_budget],
                &format!("{format:?}"),
            );
            // Only a format that rounds, with few rows, may add in an order of its own.
            let is_exact = rows == 9 || format == StorageFormat::Lossless;
            let tolerance = if is_exact { across_budgets::<B>() } else { Tolerance(1e-5) };
            let expected = dense.forward(wave([rows, 24], 0)).into_data();
            tolerance.check(&[found.into_data()], &[expected], &format!("{format:?}"));
        }
        assert!(format == StorageFormat::Lossless || launches() >= before + 4 * 12, "{format:?}");
        assert!(offload.report().transfers > 12);

        // An input whose rows are not contiguous.
        let x = wave::<OffloadBackend<B>, 2>([24, 3], 1).transpose();
        let expected = wave::<B, 2>([24, 3], 1).transpose().matmul(dense.blocks[0].up.weight.val());
        let found = x.matmul(model.blocks[0].up.weight.val()).into_data();
        Tolerance(1e-5).check(&[found], &[expected.into_data()], &format!("{format:?}"));
    }
}

fn quantized_weights_give_the_resident_numbers<B: Backend>() {
    any_gpu::check_quantized(&rig::<B>());
}

fn slices_and_tiles_give_the_resident_numbers<B: Backend>() {
    any_gpu::check_slices(&rig::<B>());
}

fn ops_that_burn_gets_wrong_are_right<B: Backend>() {
    views::check_on_cubecl::<B>();
}

fn models_of_others_give_the_resident_numbers<B: Backend>() {
    foreign::check_all(&rig::<B>());
}
