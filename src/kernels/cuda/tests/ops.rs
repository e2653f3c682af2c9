//! The kernels behind Burn's ops: which run under each setting, and what a failure looks like.

use std::collections::BTreeSet;

use burn::nn::{LayerNorm, LayerNormConfig, Linear, LinearConfig, LinearLayout};
use burn::prelude::{Backend, Module, Tensor as BurnTensor};
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn_cubecl::CubeBackend;
use burn_flex::Flex;
use burn_offload_kernels::cuda::{Buffer, Launch, Program};
use burn_offload_support::testing::File;

use super::*;
use crate::{Adapter, Kernels, MemorySize, Offload, OffloadBackend, OffloadConfig};

type Unfused = CubeBackend<CudaRuntime, f32, i32, u8>;
type Fused = burn_fusion::Fusion<Unfused>;

const TOKENS: usize = 150;
const WIDTH: usize = 128;

#[derive(Module, Debug)]
struct Block<B: Backend> {
    norm: LayerNorm<B>,
    by_rows: Linear<B>,
    by_columns: Linear<B>,
}

impl<B: Backend> Block<B> {
    fn new(dtype: DType) -> Self {
        let (device, random) = (Default::default(), &mut Random(1));
        let linear = |layout| LinearConfig::new(WIDTH, WIDTH).with_layout(layout).init(&device);
        let mut block = Self {
            norm: LayerNormConfig::new(WIDTH).init(&device),
            by_rows: linear(LinearLayout::Row),
            by_columns: linear(LinearLayout::Col),
        };
        for Linear { weight, bias } in [&mut block.by_rows, &mut block.by_columns] {
            *weight = weight
                .clone()
                .transform_for_load(noise(random, [WIDTH; 2], dtype) / 8.0, weight.id);
            *bias = bias.take().map(|it| it.map(|_| noise(random, [WIDTH], dtype)));
        }
        block.norm.gamma = block.norm.gamma.map(|_| noise(random, [WIDTH], dtype));
        block.norm.beta = block.norm.beta.map(|it| it.map(|_| noise(random, [WIDTH], dtype)));
        block
    }

    /// The ops between the kernels leave Fusion something to join, and give them views.
    fn forward(&self, dtype: DType) -> TensorData {
        let random = &mut Random(2);
        let x = self.norm.forward(noise::<B, 3>(random, [2, TOKENS, WIDTH], dtype) * 2.0);
        let heads = |x: BurnTensor<B, 3>| x.reshape([2, TOKENS, 2, WIDTH / 2]).swap_dims(1, 2);
        let (queries, keys) = (
            heads(self.by_rows.forward(x.clone())),
            heads(self.by_columns.forward(x.clone()) + 0.5),
        );
        let mask = noise::<B, 4>(random, [2, 1, TOKENS, TOKENS], DType::F32)
            .greater_elem(0.5)
            .expand([2, 2, TOKENS, TOKENS]);
        let bias = noise(random, [2, 2, TOKENS, TOKENS], dtype);
        let options = AttentionModuleOptions { scale: Some(0.2), softcap: None, is_causal: true };
        let mixed = attention(queries, keys.clone(), keys, Some(mask), Some(bias), options);
        let mixed = mixed.swap_dims(1, 2).reshape([2, TOKENS, WIDTH]);
        (mixed.matmul(self.by_columns.weight.val().unsqueeze()) + x).into_data()
    }
}

/// Its values are exact in every float type.
fn noise<B: Backend, const D: usize>(
    random: &mut Random,
    shape: [usize; D],
    dtype: DType,
) -> BurnTensor<B, D> {
    let values =
        (0..shape.iter().product()).map(|_: usize| (random.below(128) as f32 - 64.0) / 64.0);
    BurnTensor::from_data(TensorData::new(values.collect(), shape), (&Default::default(), dtype))
}

fn check_settings<B: Backend<Device = CudaDevice>>(is_fused: bool) {
    const BURNS: [&str; 3] = ["burn_attention", "burn_layer_norm", "burn_linear"];
    const OURS: [&str; 3] = ["attention_wgmma", "layer_norm", "linear_wgmma"];
    let expected = values_of(Block::<Flex>::new(DType::F32).forward(DType::F32));
    let largest = expected.iter().fold(0.0, |most, it| it.abs().max(most));
    // It holds one matrix at a time.
    let budget = OffloadConfig::new().with_weight_budget(MemorySize::bytes(40_000));
    let offload = Offload::<B>::new(&DEVICE, budget).unwrap();
    for (kernels, names, dtype) in [
        (Kernels::Burn, BURNS, DType::BF16),
        (Kernels::Own, OURS, DType::BF16),
        (Kernels::Own, OURS, DType::F16),
        (Kernels::Own, ["burn_attention", "burn_layer_norm", "linear_mma"], DType::F32),
        (Kernels::Ampere, ["attention_mma", "layer_norm", "linear_mma"], DType::BF16),
        (Kernels::Auto, if is_fused { OURS } else { BURNS }, DType::BF16),
    ] {
        OffloadBackend::<B>::set_kernels(&DEVICE, kernels);
        let (case, before) = (format!("{kernels:?} in {dtype:?}"), offload.report().kernels);
        let found = Block::<OffloadBackend<B>>::new(dtype).forward(dtype);
        let after = offload.report().kernels.into_iter();
        let ran: BTreeSet<_> =
            after.filter(|(name, count)| before.get(name) != Some(count)).map(|it| it.0).collect();
        assert_eq!(Vec::from_iter(ran), names, "{case}");

        let expected: Vec<_> = expected.iter().map(|&it| (it, largest)).collect();
        assert_close(
            &values_of(found.clone()),
            &expected,
            dtype,
            // Products of f32 are made in TF32, which rounds as f16 does.
            6.0 * unit_roundoff(dtype).max(unit_roundoff(DType::F16)),
            &case,
        );
        if names == BURNS && !is_fused {
            assert!(
                found == Block::<B>::new(dtype).forward(dtype),
                "{case} differs from the plain backend"
            );
        }
        if !names.contains(&"burn_attention") {
            let offloaded = offload.apply(Block::new(dtype)).unwrap();
            assert!(offloaded.forward(dtype) == found, "{case} differs when it is offloaded");
        }
    }
}

#[test]
#[ignore = "needs a Hopper card"]
fn each_setting_runs_its_kernels_with_fusion() {
    check_settings::<Fused>(true);
}

#[test]
#[ignore = "needs a Hopper card"]
fn each_setting_runs_its_kernels_without_fusion() {
    check_settings::<Unfused>(false);
}

/// The products of a block with two adapters, and how many of them the kernel for adapters ran.
fn adapted_products<B: Backend>(dtype: DType) -> (Vec<f64>, u64) {
    const RANK: usize = 8;
    let (random, folder) = (&mut Random(3), tempfile::tempdir().unwrap());
    let budget = OffloadConfig::new().with_weight_budget(MemorySize::bytes(1 << 20));
    let offload = Offload::<B>::new(&Default::default(), budget).unwrap();
    let mut block = offload.apply(Block::new(dtype)).unwrap();
    for (name, strength) in [("first", 0.125), ("second", -0.0625)] {
        let mut file = File::default();
        for module in ["by_rows", "by_columns"] {
            for (factor, shape) in [("A", [RANK, WIDTH]), ("B", [WIDTH, RANK])] {
                let values = noise::<Flex, 2>(random, shape, DType::F32).into_data();
                file = file.with(&format!("{module}.lora_{factor}.weight"), &values);
            }
        }
        let path = folder.path().join(name).with_extension("safetensors");
        file.write(&path);
        offload.add_adapter(&mut block, &Adapter::open(path).unwrap(), strength).unwrap();
    }
    let launches = || offload.report().kernels.get("adapted_linear_wgmma").copied().unwrap_or(0);
    let (before, x) = (launches(), noise(random, [2, TOKENS, WIDTH], dtype));
    let products = vec![
        block.by_rows.forward(x.clone()),
        block.by_columns.forward(x.clone()),
        x.matmul(block.by_columns.weight.val().transpose().unsqueeze::<3>()),
    ];
    (values_of(BurnTensor::cat(products, 0).into_data()), launches() - before)
}

#[test]
#[ignore = "needs a Hopper card"]
fn a_product_takes_its_first_adapter_into_the_kernel() {
    let (expected, _) = adapted_products::<Flex>(DType::F32);
    let largest = expected.iter().fold(0.0, |most, it| it.abs().max(most));
    let expected: Vec<_> = expected.iter().map(|&it| (it, largest)).collect();
    OffloadBackend::<Fused>::set_kernels(&DEVICE, Kernels::Auto);
    for dtype in [DType::BF16, DType::F16] {
        let (found, launches) = adapted_products::<Fused>(dtype);
        assert_close(&found, &expected, dtype, 2.0 * unit_roundoff(dtype), "with adapters");
        assert_eq!(launches, 3);
    }
}

#[test]
#[ignore = "needs a Hopper card"]
fn an_output_that_cannot_be_allocated_is_an_error() {
    let offload = Offload::<Fused>::new(&DEVICE, OffloadConfig::new()).unwrap();
    let ones = |shape: [usize; 2]| {
        BurnTensor::<OffloadBackend<Fused>, 2>::ones(shape, (&DEVICE, DType::BF16))
    };
    let corner = |side| {
        ones([side, 8]).matmul(ones([8, side])).slice([0..1, 0..1]).cast(DType::F32).try_into_data()
    };
    let error = corner(1 << 19).unwrap_err().to_string();
    assert!(
        error.contains("`linear_wgmma`") && error.contains("allows no tensor above"),
        "{error}"
    );
    offload.release();
    assert_eq!(corner(64).unwrap(), TensorData::from([[8f32]]));
}

#[test]
#[ignore = "needs a CUDA card"]
fn a_kernel_that_does_not_compile_is_an_error() {
    static BROKEN: Program = Program::new("broken", &["no such C"]);
    let output = upload(&[0; 16], &[8], &[1], 0, DType::BF16);
    Buffer::launch(Launch {
        program: &BROKEN,
        defines: Vec::new(),
        blocks: 1,
        threads: 32,
        shared_bytes: 0,
        maps: Vec::new(),
        buffers: &[&from_burn(output.clone()).buffer],
        problem: &[],
    });
    let error = output.client.read_one(output.handle.clone()).unwrap_err().to_string();
    assert!(error.contains("no such C"), "{error}");
}
