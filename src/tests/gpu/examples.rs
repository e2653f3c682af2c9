//! The examples' models against the CPU, on the plain backend and on this crate's kernels.

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::{DType, bf16};
use burn_cubecl::CubeBackend;
use burn_flex::{Flex, FlexDevice};
use burn_offload_models::clip::{Clip, ClipConfig};
use burn_offload_models::decoder::{Architecture, Decoder, DecoderConfig, KvCache};
use burn_offload_models::flux::{self, FluxConfig, Prompt};
use burn_offload_models::t5::{T5Config, T5Encoder};
use burn_offload_models::vae::{VaeConfig, VaeDecoder};
use burn_offload_models::wan::{self, WanConfig};
use burn_offload_support::testing::alone::alone;
use burn_offload_support::testing::{Weights, round_to_bf16};
use burn_store::ModuleSnapshot;
use cubecl::cuda::{CudaDevice, CudaRuntime};

use super::{DEVICE, MIB};
use crate::tests::budget;
use crate::tests::rig::Tolerance;
use crate::{Kernels, Offload, OffloadBackend};

type Unfused = CubeBackend<CudaRuntime, bf16, i32, u8>;
type Fused = burn_fusion::Fusion<Unfused>;

/// As a share of the largest output, for a few layers in bf16.
const TOLERANCE: f32 = 0.03;
/// What docs/numbers.md allows between an offloaded and a resident model in bf16.
const FUSED_ROUNDING: Tolerance = Tolerance(0.012);

/// A small model whose heads have 64 values, which the attention kernels cover.
trait Example {
    type Model<B: Backend>: Module<B>;

    /// The type that it is checked in on the plain backend.
    const PLAIN: DType = DType::BF16;

    fn init<B: Backend>(&self, device: &B::Device) -> Self::Model<B>;

    fn run<B: Backend>(&self, model: &Self::Model<B>, device: &B::Device) -> TensorData;
}

impl Example for FluxConfig {
    type Model<B: Backend> = flux::Flux<B>;

    fn init<B: Backend>(&self, device: &B::Device) -> Self::Model<B> {
        FluxConfig::init(self, device)
    }

    fn run<B: Backend>(&self, model: &Self::Model<B>, device: &B::Device) -> TensorData {
        let prompt = Prompt {
            text: input([21, self.joint_attention_dim], device),
            pooled: input([1, self.pooled_projection_dim], device),
            guidance: 4.0,
            positions: flux::Positions::new(self, 21, [9, 15], device),
        };
        model.forward(input([9 * 15, self.in_channels], device), 0.5, &prompt).into_data()
    }
}

impl Example for WanConfig {
    type Model<B: Backend> = wan::Wan<B>;

    fn init<B: Backend>(&self, device: &B::Device) -> Self::Model<B> {
        WanConfig::init(self, device)
    }

    fn run<B: Backend>(&self, model: &Self::Model<B>, device: &B::Device) -> TensorData {
        let latents = input([self.in_channels, 3, 10, 18], device);
        let positions = wan::Positions::new(self, [3, 10, 18], 1, device);
        let texts = [input([21, self.text_dim], device)];
        model.forward(latents, 500.0, &texts, &positions).remove(0).into_data()
    }
}

impl Example for Architecture {
    type Model<B: Backend> = Decoder<B>;

    fn init<B: Backend>(&self, device: &B::Device) -> Self::Model<B> {
        Decoder::new(self, device)
    }

    fn run<B: Backend>(&self, model: &Self::Model<B>, _: &B::Device) -> TensorData {
        let mut cache = KvCache::new(self);
        let steps = [&[5, 80, 3, 41, 7][..], &[9], &[60]];
        Tensor::cat(steps.map(|tokens| model.forward(tokens, &mut cache)).into(), 0).into_data()
    }
}

impl Example for ClipConfig {
    type Model<B: Backend> = Clip<B>;

    fn init<B: Backend>(&self, device: &B::Device) -> Self::Model<B> {
        ClipConfig::init(self, device)
    }

    fn run<B: Backend>(&self, model: &Self::Model<B>, _: &B::Device) -> TensorData {
        model.pooled(&[90, 5, 80, 3, 95, 95, 95]).into_data()
    }
}

impl Example for T5Config {
    type Model<B: Backend> = T5Encoder<B>;

    fn init<B: Backend>(&self, device: &B::Device) -> Self::Model<B> {
        T5Config::init(self, device)
    }

    fn run<B: Backend>(&self, model: &Self::Model<B>, _: &B::Device) -> TensorData {
        model.forward(&Vec::from_iter((0..150).map(|it| it * it % 96))).into_data()
    }
}

impl Example for VaeConfig {
    type Model<B: Backend> = VaeDecoder<B>;

    /// Without autotune, Burn's convolution keeps its sum in the operands' type.
    const PLAIN: DType = DType::F32;

    fn init<B: Backend>(&self, device: &B::Device) -> Self::Model<B> {
        VaeConfig::init(self, device)
    }

    fn run<B: Backend>(&self, model: &Self::Model<B>, device: &B::Device) -> TensorData {
        let latents =
            input([1, 16, 10, 14], device).cast(model.collect(None, None, false)[0].dtype);
        Tensor::cat(model.forward(latents, 4096), 0).into_data()
    }
}

/// Its values are exact in bf16.
fn input<B: Backend, const D: usize>(shape: [usize; D], device: &B::Device) -> Tensor<B, D> {
    let values = (0..shape.iter().product()).map(|it: usize| (it * it % 127) as f32 / 64.0 - 1.0);
    Tensor::from_data(TensorData::new(values.collect(), shape), device)
}

struct CastTo(DType);

impl<B: Backend> ModuleMapper<B> for CastTo {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        param.map(|it| it.cast(self.0))
    }
}

fn check<B: Backend<Device = CudaDevice>, E: Example>(example: &E) {
    let reference = round_to_bf16(example.init::<Flex>(&FlexDevice));
    let (expected, weights) = (example.run(&reference, &FlexDevice), Weights::of(&reference));
    let largest = expected.iter::<f32>().fold(0.0, |most, it| it.abs().max(most));
    let assert_close = |found: &TensorData, case| {
        for (found, expected) in found.iter::<f32>().zip(expected.iter::<f32>()) {
            assert!(
                (found - expected).abs() < TOLERANCE * largest,
                "{}, {case}: {found} for {expected}",
                std::any::type_name::<E>()
            );
        }
    };
    let plain = weights.fill(example.init::<B>(&DEVICE)).map(&mut CastTo(E::PLAIN));
    assert_close(&example.run(&plain, &DEVICE), "the plain backend");

    OffloadBackend::<B>::set_kernels(&DEVICE, Kernels::Own);
    let resident = weights.fill(example.init(&DEVICE)).map(&mut CastTo(DType::BF16));
    let offload = Offload::<B>::new(&DEVICE, budget(MIB / 4)).unwrap();
    let offloaded = offload.apply(resident.clone()).unwrap();
    let [resident, offloaded] = [resident, offloaded].map(|it| example.run(&it, &DEVICE));
    OffloadBackend::<B>::set_kernels(&DEVICE, Kernels::Auto);
    assert_close(&resident, "our kernels");
    assert_close(&offloaded, "our kernels, offloaded");
    let tolerance =
        if B::name(&DEVICE).contains("fusion") { FUSED_ROUNDING } else { Tolerance::NONE };
    tolerance.check(&[offloaded], &[resident], std::any::type_name::<E>());
}

/// It makes bf16 the device's default type for the rest of the process.
fn check_all<B: Backend<Device = CudaDevice>>() {
    check::<B, _>(&FluxConfig {
        num_layers: 1,
        num_single_layers: 1,
        attention_head_dim: 64,
        num_attention_heads: 2,
        joint_attention_dim: 40,
        pooled_projection_dim: 24,
        axes_dims_rope: [16, 24, 24],
        ..FluxConfig::dev()
    });
    check::<B, _>(&WanConfig {
        num_layers: 2,
        attention_head_dim: 64,
        num_attention_heads: 2,
        text_dim: 40,
        ffn_dim: 200,
        ..WanConfig::default()
    });
    check::<B, _>(
        &DecoderConfig {
            vocab_size: 96,
            hidden_size: 128,
            intermediate_size: 200,
            num_hidden_layers: 2,
            num_attention_heads: 2,
            num_key_value_heads: Some(2),
            ..DecoderConfig::default()
        }
        .architecture()
        .unwrap(),
    );
    check::<B, _>(&ClipConfig {
        vocab_size: 96,
        hidden_size: 128,
        intermediate_size: 200,
        num_hidden_layers: 2,
        num_attention_heads: 2,
        eos_token_id: 95,
        ..ClipConfig::default()
    });
    check::<B, _>(&T5Config {
        vocab_size: 96,
        d_model: 96,
        d_ff: 200,
        num_layers: 2,
        num_heads: 2,
        ..T5Config::default()
    });
    check::<B, _>(&VaeConfig {
        block_out_channels: vec![32, 64],
        layers_per_block: 0,
        norm_num_groups: 8,
        ..VaeConfig::default()
    });
}

#[test]
#[ignore = "needs a CUDA card"]
fn the_models_give_the_numbers_of_the_cpu_with_fusion() {
    alone(check_all::<Fused>);
}

#[test]
#[ignore = "needs a CUDA card"]
fn the_models_give_the_numbers_of_the_cpu_without_fusion() {
    alone(check_all::<Unfused>);
}
