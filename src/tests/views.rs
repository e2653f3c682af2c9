//! Ops that Burn 0.21 gets wrong for a view or in bf16, against the same values in plain rows.

use burn::prelude::*;
use burn::tensor::TensorPrimitive;
use burn::tensor::module::{conv_transpose2d, conv1d, conv2d, conv3d};
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions, GridSampleOptions, InterpolateMode};
use burn::tensor::quantization::QuantValue;
use burn_backend::QTensorPrimitive;
use burn_backend::tensor::QuantizedTensor;
use burn_flex::Flex;

use super::rig::Tolerance;
use super::{Offloaded, budget, wave};
use crate::{Offload, OffloadBackend};

/// Sums may run in another order, and products in TF32.
const TOLERANCE: Tolerance = Tolerance(2e-3);

#[test]
fn sums_of_transposed_slices_and_flips_are_right_on_flex() {
    fn sums<B: Backend>(
        x: Tensor<B, 2>,
        prepare: fn(Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Vec<TensorData> {
        let views =
            [x.clone().flip([0]), x.clone().narrow(1, 2, 7), x.narrow(0, 0, 1).expand([5, 12])];
        let sums = views
            .map(|view| prepare(view.transpose()))
            .map(|it| [it.clone().sum_dim(0), it.mean_dim(0)]);
        sums.into_iter().flatten().map(Tensor::into_data).collect()
    }
    let expected = sums(wave::<Flex, 2>([8, 12], 0), |it| {
        Tensor::from_data(it.into_data(), &Default::default())
    });
    let offload = Offload::<Flex>::new(&Default::default(), budget(1 << 20)).unwrap();
    let activation = wave::<Offloaded, 2>([8, 12], 0);
    let [weight] = offload.apply([burn::module::Param::from_tensor(activation.clone())]).unwrap();
    for tensor in [activation, weight.val()] {
        TOLERANCE.check(&sums(tensor, |it| it), &expected, "a sum");
    }
}

#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
pub(super) fn check_on_cubecl<B: Backend>() {
    let results = [of_views::<OffloadBackend<B>>(), of_views::<Flex>()];
    for (index, (found, expected)) in std::iter::zip(&results[0], &results[1]).enumerate() {
        let [found, expected] = [found, expected].map(|it| [it.clone().convert::<f32>()]);
        TOLERANCE.check(&found, &expected, &format!("op {index}"));
    }
    check_quantized::<B>();
}

fn of_views<B: Backend>() -> Vec<TensorData> {
    let transposed = || wave::<B, 2>([12, 8], 0).transpose();
    let ints = || (wave::<B, 2>([12, 8], 0) * 1e4).int().transpose();
    let grid = (wave::<B, 4>([1, 2, 3, 3], 1) * 0.9).permute([0, 2, 3, 1]);
    let bias = || Some(wave::<B, 1>([1], 3).expand([8]));
    let column = || Some(wave::<B, 2>([8, 4], 3).narrow(1, 1, 1).reshape([8]));
    // Flex has no `argtopk`.
    let places = match B::name(&Default::default()) == "flex" {
        true => transposed().argsort_descending(1).narrow(1, 0, 3),
        false => transposed().argtopk(3, 1),
    };
    vec![
        transposed().topk(3, 1).into_data(),
        ints().topk(3, 1).into_data(),
        places.into_data(),
        wave::<B, 4>([1, 2, 4, 4], 0)
            .grid_sample_2d(grid, GridSampleOptions::new(InterpolateMode::Bilinear))
            .into_data(),
        conv1d(wave([1, 4, 9], 0), wave([8, 4, 3], 1), bias(), ConvOptions::new([1], [0], [1], 1))
            .into_data(),
        conv2d(wave([1, 4, 6, 6], 0), wave([8, 4, 3, 3], 1), column(), plain()).into_data(),
        conv3d(wave([1, 2, 4, 4, 4], 0), wave([8, 2, 3, 3, 3], 1), bias(), plain()).into_data(),
        conv_transpose2d(wave([1, 4, 4, 4], 0), wave([4, 8, 3, 3], 1), bias(), transposing())
            .into_data(),
    ]
}

fn plain<const D: usize>() -> ConvOptions<D> {
    ConvOptions::new([1; D], [0; D], [1; D], 1)
}

fn transposing() -> ConvTransposeOptions<2> {
    ConvTransposeOptions::new([1; 2], [0; 2], [0; 2], [1; 2], 1)
}

fn check_quantized<B: Backend>() {
    let offload = Offload::<B>::new(&Default::default(), budget(1 << 20)).unwrap();
    let scheme = QuantizedTensor::<B>::default_scheme().with_value(QuantValue::Q8S);
    let activation = wave::<OffloadBackend<B>, 2>([32, 64], 0).quantize_dynamic(&scheme);
    let floats = activation.clone().dequantize().transpose();
    let weight = burn::module::Param::initialized(Default::default(), activation.clone());
    let [weight] = offload.apply([weight]).unwrap();
    let results = |it: Tensor<OffloadBackend<B>, 2>| {
        let product = wave([4, 64], 1).matmul(it.clone());
        [it.clone(), it.clone().exp(), it.sum_dim(0), product].map(|it| it.dequantize().into_data())
    };
    for quantized in [activation, weight.val()] {
        assert!(matches!(quantized.clone().into_primitive(), TensorPrimitive::QFloat(_)));
        TOLERANCE.check(
            &results(quantized.transpose()),
            &results(floats.clone()),
            "a quantized op",
        );
    }
}

/// Thousands of positive terms, which a sum in bf16 stops taking in.
#[cfg(feature = "cuda")]
pub(super) fn check_long_sums<B: Backend>() {
    use burn::tensor::DType;

    fn sums<B: Backend>(dtype: DType) -> [TensorData; 2] {
        let positive = |shape| wave::<B, 4>(shape, 0).abs().cast(DType::BF16).cast(dtype);
        let line = |shape| positive(shape).squeeze_dim::<3>(2);
        [
            conv1d(line([1, 512, 1, 9]), line([8, 512, 1, 3]), None, plain()).into_data(),
            conv_transpose2d(
                positive([1, 512, 4, 4]),
                positive([512, 8, 3, 3]),
                None,
                transposing(),
            )
            .into_data(),
        ]
        .map(|it| it.convert::<f32>())
    }
    Tolerance(1.0 / 256.0).check(
        &sums::<OffloadBackend<B>>(DType::BF16),
        &sums::<Flex>(DType::F32),
        "a sum",
    );
}
