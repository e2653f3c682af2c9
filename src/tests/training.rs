//! Adapters that learn over a frozen base, which streams forwards and then backwards.

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::module::{AutodiffModule, ModuleVisitor, Param};
use burn::optim::{GradientsParams, Optimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn_flex::Flex;
use burn_offload_models::{Stack, StackConfig};
use burn_offload_support::testing::{Weights, formats, jittered, round_to_bf16};

use super::rig::{Rig, on_the_cpu};
use super::{budget, wave, with_burns_kernels};
use crate::{ModelOptions, OffloadBackend, StorageFormat};

const CONFIG: StackConfig = StackConfig { blocks: 10, width: 32, hidden: 64 };
const RANK: usize = 4;
const STEPS: usize = 3;
/// At a much larger one the adapters diverge, and some gradients vanish.
const LEARNING_RATE: f64 = 1e-4;
/// A sixth of the base.
const BUDGET: u64 = 28_000;

#[test]
fn gradients_are_the_resident_ones() {
    with_burns_kernels::<Flex>(|| {
        on_the_cpu(check_gradients::<_, NoCheckpointing>);
    });
}

#[test]
fn they_are_when_activations_are_recomputed() {
    with_burns_kernels::<Flex>(|| {
        on_the_cpu(check_gradients::<_, BalancedCheckpointing>);
    });
}

pub(super) fn check_gradients<B: Backend, C: CheckpointStrategy>(rig: &Rig<B>) {
    let device = Default::default();
    let weights = Weights::of(&round_to_bf16(jittered(CONFIG.init::<B>(&device))));
    let adapters = Weights::of(&CONFIG.adapters::<B>(RANK, &device));
    for format in formats().into_iter().chain([StorageFormat::Native]) {
        let offload = (rig.open)(budget(BUDGET));
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        let base = loader.load(CONFIG.init(&device), &mut weights.store()).unwrap();
        let resident = Weights::of(&base).fill(CONFIG.init::<B>(&device));

        let expected = train::<Autodiff<B, C>>(resident, &adapters);
        let found = train::<Autodiff<OffloadBackend<B>, C>>(base, &adapters);
        rig.tolerance.check(&found, &expected, &format!("{format:?}"));
        assert!(expected.iter().all(|gradient| gradient.iter::<f32>().any(|it| it != 0.0)));

        let report = offload.report();
        assert!(report.peak_weight_bytes <= BUDGET && report.temporary_copies == 0, "{report}");
        assert!(report.transfers > (2 * STEPS * CONFIG.blocks) as u64, "{report}");
    }
}

/// Gives every gradient of every step.
fn train<B: AutodiffBackend>(base: Stack<B::InnerBackend>, adapters: &Weights) -> Vec<TensorData> {
    let base = Stack::<B>::from_inner(base).no_grad();
    let mut adapters = adapters.fill(CONFIG.adapters::<B>(RANK, &Default::default()));
    let (mut optimizer, mut all) = (SgdConfig::new().init(), Vec::new());
    for step in 0..STEPS {
        let loss = base.forward_adapted(wave([8, CONFIG.width], step), &adapters).square().mean();
        let gradients = loss.backward();
        assert!(base.blocks[3].up.weight.grad(&gradients).is_none());
        adapters.visit(&mut Gather::<B> { gradients: &gradients, all: &mut all });
        let gradients = GradientsParams::from_grads(gradients, &adapters);
        adapters = optimizer.step(LEARNING_RATE, adapters, gradients);
    }
    all
}

struct Gather<'a, B: AutodiffBackend> {
    gradients: &'a B::Gradients,
    all: &'a mut Vec<TensorData>,
}

impl<B: AutodiffBackend> ModuleVisitor<B> for Gather<'_, B> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        self.all.push(param.grad(self.gradients).unwrap().into_data());
    }
}
