//! The portable transport on wgpu, where a software Vulkan driver will do.

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_cubecl::CubeBackend;
use burn_offload_models::StackConfig;
use burn_offload_support::testing::{Weights, formats, is_same, round_to_bf16};
use cubecl::wgpu::WgpuRuntime;

use super::rig::{Rig, Tolerance};
use super::{abuse, budget, foreign, ops, views};
use crate::{ModelOptions, Offload};

type Unfused = CubeBackend<WgpuRuntime, f32, i32, u32>;
type Fused = burn_fusion::Fusion<Unfused>;

#[test]
#[ignore = "needs a wgpu adapter"]
fn every_format_gives_the_numbers_of_its_rounded_weights() {
    check::<Unfused>();
    check::<Fused>();
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn every_op_gives_the_plain_result() {
    ops::check_all(&Rig::<Unfused>::usual(Tolerance::NONE), &ops::CUBECL);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn ops_that_burn_gets_wrong_are_right() {
    views::check_on_cubecl::<Unfused>();
    views::check_on_cubecl::<Fused>();
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn models_of_others_give_the_resident_numbers() {
    foreign::check_all(&Rig::<Unfused>::usual(Tolerance::NONE));
    foreign::check_all(&Rig::<Fused>::usual(Tolerance::FUSED));
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn abuse_changes_no_number() {
    abuse::check_all(&Rig::<Unfused>::usual(Tolerance::NONE));
    abuse::check_all(&Rig::<Fused>::usual(Tolerance::FUSED));
}

fn check<B: Backend>() {
    let (config, device) = (StackConfig { blocks: 6, width: 24, hidden: 44 }, Default::default());
    let weights = Weights::of(&round_to_bf16(config.init::<B>(&device)));
    let input = Tensor::<B, 2>::random([8, 24], Distribution::Default, &device).into_data();
    for format in formats() {
        let offload = Offload::<B>::new(&device, budget(11_000)).unwrap();
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        let model = loader.load(config.init(&device), &mut weights.store()).unwrap();
        let reference = Weights::of(&model).fill(config.init::<B>(&device));
        let expected = reference.forward(Tensor::from_data(input.clone(), &device));
        for _ in 0..3 {
            let found = model.forward(Tensor::from_data(input.clone(), &device));
            assert!(is_same(found, expected.clone()), "{format:?}");
        }
        assert!(offload.report().transfers > 12);
    }
}
