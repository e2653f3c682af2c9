//! The explicit ops against Burn's own, wherever their weights lie.

use burn::module::Param;
use burn::nn::{EmbeddingConfig, Linear, LinearConfig, LinearLayout};
use burn::tensor::activation::{sigmoid, silu, softmax};
use burn::tensor::{DType, Device, Int, Tensor, Tolerance, module};
use burn_offload_22::ops::{
    Activation, ExpertLayer, Experts, Matrix, Routing, embedding, linear, routed_experts,
};
use burn_offload_22::{Checkpoint, Kernels, ModelOptions, StorageFormat, set_kernels};

use crate::alone::alone;
use crate::formats::BLOCKS;
use crate::front::{IS_CUDA, formats, forward_in_tiles, values};
use crate::shared::adapters::{adapter, delta, matrix};
use crate::{assert_panics, device, offload};

const ROOMY: u64 = 1 << 22;

#[track_caller]
fn assert_close<const D: usize>(found: Tensor<D>, expected: Tensor<D>) {
    let expected = expected.into_data();
    let scale = expected.iter::<f32>().fold(0.0, |most, it| it.abs().max(most));
    assert!(scale > 0.0 && scale.is_finite());
    // A GPU may round the operands of Burn's matmul to TF32.
    let share = if IS_CUDA { 2e-3 } else { 2e-5 };
    found.into_data().assert_approx_eq::<f32>(&expected, Tolerance::absolute(share * scale));
}

/// On the CPU, as a GPU's matmul may cut its operands to TF32.
fn exact_product(x: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
    let [x, weight] = [x, weight].map(|it| Tensor::<2>::from_data(it.into_data(), &Device::flex()));
    Tensor::from_data(x.matmul(weight).into_data(), &device())
}

fn param<const D: usize>(seed: usize, shape: [usize; D]) -> Param<Tensor<D>> {
    let values = values(seed, &shape, DType::BF16).convert_dtype(DType::F32);
    Param::from_data(values, &device())
}

#[test]
fn a_matrix_runs_whole_or_in_tiles_in_every_format_and_layout() {
    for format in formats().into_iter().chain([StorageFormat::Native]) {
        for layout in [LinearLayout::Row, LinearLayout::Col] {
            let mut layer = LinearConfig::new(40, 700).with_layout(layout).init(&device());
            layer.weight = match layout {
                LinearLayout::Row => param(0, [40, 700]),
                LinearLayout::Col => Param::from_tensor(param(0, [700, 40]).val().transpose()),
            };
            let [(roomy, _), (tight, offload)] = [ROOMY, 56_000].map(|bytes| {
                let offload = offload(bytes);
                let loader = offload.with_options(ModelOptions::new().with_storage(format));
                (loader.apply(vec![layer.clone()]).unwrap().remove(0), offload)
            });
            for rows in [1, 3, 40] {
                let x = matrix(9, [rows, 40]);
                let bias = roomy.bias.as_ref().unwrap().val().unsqueeze();
                let expected = exact_product(x.clone(), roomy.weight.val()) + bias;
                for found in [&roomy, &tight].map(|it| forward_in_tiles(it, x.clone())) {
                    if IS_CUDA && rows == 40 {
                        // TF32 rounds each of the 40 terms, whose sum mostly cancels.
                        let tolerance = Tolerance::absolute(40.0 / 2048.0);
                        found.into_data().assert_approx_eq::<f32>(&expected.to_data(), tolerance);
                    } else {
                        assert_close(found, expected.clone());
                    }
                }
            }
            let report = offload.report();
            assert!(report.peak_weight_bytes <= 56_000, "{format:?}: {report}");
            assert!(report.over_budget_allocations == 0 && !report.limit.contains("val()"));
        }
    }
}

#[test]
fn val_of_a_matrix_beyond_the_budget_is_right_and_the_report_points_to_the_op() {
    let (layer, offload): (Linear, _) =
        (LinearConfig::new(40, 700).init(&device()), offload(40_000));
    let model = offload.apply(layer.clone()).unwrap();
    assert!(
        model.forward(matrix(9, [3, 40])).into_data()
            == layer.forward(matrix(9, [3, 40])).into_data()
    );
    let report = offload.report();
    assert!(report.over_budget_allocations > 0, "{report}");
    assert!(
        report.limit.contains("`weight` goes beyond the budget at each `val()`; use `ops::linear`")
    );
}

#[test]
fn few_rows_read_ggufs_blocks_in_either_direction_with_no_expansion() {
    for kind in ["Q4_K", "Q6_K", "Q8_0", "IQ2_XXS"] {
        let file = Checkpoint::open(BLOCKS).unwrap();
        let file = file.with_key_remapping(&format!("^{kind}$"), "0").unwrap();
        let offload = offload(ROOMY);
        let loader = offload.with_options(ModelOptions::new().allow_unused("."));
        let weight = loader.load(vec![param(0, [6, 256])], file).unwrap().remove(0);
        let found = [
            linear(matrix(1, [2, 256]), Matrix::from(&weight).transpose(), None),
            linear(matrix(1, [2, 6]), &weight, None),
        ];
        // Its expansion would take 6 KiB.
        let report = offload.report();
        assert!(report.peak_weight_bytes < 4 << 10 && report.kernels["matvec"] >= 2, "{report}");
        let expected = [
            exact_product(matrix(1, [2, 256]), weight.val().transpose()),
            exact_product(matrix(1, [2, 6]), weight.val()),
        ];
        for (found, expected) in found.into_iter().zip(expected) {
            // The file has some blocks whose scales are not finite.
            let is_finite = expected.clone().is_finite();
            let finite = |it: Tensor<2>| it.mask_fill(is_finite.clone().bool_not(), 0.0);
            assert_close(finite(found), finite(expected));
        }
    }
}

#[test]
fn burns_kernels_give_the_bits_of_a_dense_weight_with_the_rounded_values() {
    alone(|| {
        let offload = offload(ROOMY);
        let loader =
            offload.with_options(ModelOptions::new().with_storage(StorageFormat::Fp8Scaled));
        let [weight] = loader.apply([param(0, [256, 96])]).unwrap();
        let product = || linear(matrix(1, [2, 256]), &weight, None).into_data();
        set_kernels(&device(), Kernels::Burn);
        assert!(product() == module::linear(matrix(1, [2, 256]), weight.val(), None).into_data());
        assert!(offload.report().kernels.is_empty());
        set_kernels(&device(), Kernels::Auto);
        product();
        assert_eq!(offload.report().kernels["matvec"], 1);
    });
}

#[test]
fn a_table_beyond_the_budget_gives_its_rows_and_serves_as_a_head_with_its_adapter() {
    let (table, offload) = (EmbeddingConfig::new(900, 24).init(&device()), offload(60_000));
    let mut model = offload.apply([table.clone()]).unwrap();
    let indices = || Tensor::<2, Int>::from_data([[899, 0, 5], [5, 77, 1]], &device());
    assert!(
        embedding(&model[0].weight, indices()).into_data() == table.forward(indices()).into_data()
    );

    let (adapter, _folder) = adapter(&[("0", 1, [900, 24])]);
    offload.add_adapter(&mut model, &adapter, 0.5).unwrap();
    let (weight, merged) = (&model[0].weight, table.weight.val() + delta(1, [900, 24]) * 0.5);
    assert_close(embedding(weight, indices()), module::embedding(merged.clone(), indices()));
    let logits = linear(matrix(3, [2, 24]), Matrix::from(weight).transpose(), None);
    assert_close(logits, matrix(3, [2, 24]).matmul(merged.transpose()));
    let report = offload.report();
    assert!(report.row_lookups == 2 && report.peak_weight_bytes <= 60_000, "{report}");

    let outside = Tensor::<2, Int>::from_data([[900]], &device());
    assert_panics(&["index 900", "`0.weight`"], || embedding(weight, outside));
}

const EXPERTS: usize = 8;
const WIDTH: usize = 32;
const HIDDEN: usize = 48;

/// With every expert run on every token.
fn mixture(x: Tensor<2>, scores: Tensor<2>, stacks: [Tensor<3>; 3]) -> Tensor<2> {
    let threshold = scores.clone().sort_descending(1).narrow(1, 1, 1).repeat_dim(1, EXPERTS);
    let shares = softmax(scores.clone().mask_fill(scores.lower(threshold), f32::NEG_INFINITY), 1);
    let [gate, up, down] = stacks.map(|it| it.swap_dims(1, 2));
    let x = x.unsqueeze::<3>().repeat_dim(0, EXPERTS);
    let all = (silu(x.clone().matmul(gate)) * x.matmul(up)).matmul(down);
    (all * shares.transpose().unsqueeze_dim(2)).sum_dim(0).squeeze_dim(0)
}

#[test]
fn experts_in_any_arrangement_move_only_when_chosen() {
    let shapes = [[EXPERTS, HIDDEN, WIDTH], [EXPERTS, HIDDEN, WIDTH], [EXPERTS, WIDTH, HIDDEN]];
    let stacks = [0, 1, 2].map(|it| param(it, shapes[it]));
    let [gate, up, down] = stacks.each_ref().map(Param::val);
    let fused = Tensor::cat(vec![gate.clone(), up.clone()], 1);
    let interleaved = Tensor::stack::<4>(vec![gate.clone(), up.clone()], 2).reshape(fused.dims());
    let own = |expert, stack: &Tensor<3>| {
        let values = stack.clone().narrow(0, expert, 1).squeeze_dim::<2>(0).transpose().into_data();
        Param::from_data(values, &device())
    };
    let separate: Vec<[Param<Tensor<2>>; 3]> =
        (0..EXPERTS).map(|expert| [&gate, &up, &down].map(|it| own(expert, it))).collect();
    let model = (stacks, [fused, interleaved].map(Param::from_tensor), separate);

    let cases = [
        (StorageFormat::Native, 60_000),
        (StorageFormat::Native, ROOMY),
        (StorageFormat::Bf16, 40_000),
    ];
    for (format, bytes) in cases {
        let offload = offload(bytes);
        let options = ModelOptions::new().with_storage(format).with_default_exemptions(false);
        let (stacks, [fused, interleaved], separate) =
            &offload.with_options(options).apply(model.clone()).unwrap();
        for (step, tokens) in [1, 1, 5].into_iter().enumerate() {
            let (x, scores) =
                (matrix(step, [tokens, WIDTH]) * 0.2, matrix(step + 7, [tokens, EXPERTS]));
            let expected =
                mixture(x.clone(), scores.clone(), [&gate, &up, &down].map(Clone::clone));
            for experts in [
                Experts::Stacked(stacks.each_ref()),
                Experts::Fused([fused, &stacks[2]]),
                Experts::Interleaved([interleaved, &stacks[2]]),
                Experts::Separate(separate.iter().map(|it| it.each_ref()).collect()),
            ] {
                assert_close(
                    routed_experts(x.clone(), scores.clone(), experts, Routing::top(2)),
                    expected.clone(),
                );
            }
        }
        let report = offload.report();
        assert!(report.peak_weight_bytes <= bytes && !report.limit.contains("val()"), "{report}");
        assert!(bytes == ROOMY || report.cache_hit_rate.is_some(), "{report}");
        assert_eq!(report.kernels.contains_key("routed_experts"), IS_CUDA, "{report}");
    }
}

#[test]
fn an_expert_gets_its_biases_its_scale_and_the_activation() {
    let shapes = [[2, HIDDEN, WIDTH], [2, HIDDEN, WIDTH], [2, WIDTH, HIDDEN]];
    let stacks = [0, 1, 2].map(|it| param(it, shapes[it]));
    let biases = [0, 1, 2].map(|it| matrix(3 + it, [2, shapes[it][1]]));
    let project = |x: Tensor<2>, it: usize| {
        let weight = stacks[it].val().narrow(0, 1, 1).squeeze_dim::<2>(0);
        x.matmul(weight.transpose()) + biases[it].clone().narrow(0, 1, 1)
    };
    let x = matrix(9, [1, WIDTH]) * 0.2;
    let expected = project(sigmoid(project(x.clone(), 0)) * project(x.clone(), 1), 2) * 3.0;

    let model = offload(ROOMY).apply(stacks.clone()).unwrap();
    let layer = ExpertLayer::from(Experts::Stacked(model.each_ref()))
        .with_activation(Activation::Sigmoid)
        .with_biases(biases.clone())
        .with_scales(Tensor::from_data([2.0, 3.0], &device()));
    let scores = Tensor::from_data([[0.0, 1.0]], &device());
    assert_close(routed_experts(x, scores, layer, Routing::top(1)), expected);
}

#[test]
fn gradients_pass_through_an_op_and_other_parameters_get_burns() {
    let layer: Linear = LinearConfig::new(40, 30).init(&device());
    let model = offload(ROOMY).apply(layer.clone()).unwrap();
    let gradient = |layer: &Linear| {
        let x = Tensor::<2>::from_data(values(0, &[2, 40], DType::F32), &device().autodiff())
            .require_grad();
        x.grad(&forward_in_tiles(layer, x.clone()).sum().backward()).unwrap().into_data()
    };
    assert!(gradient(&model) == gradient(&layer));
    assert_panics(&["[2, 41]", "[40, 30]"], || forward_in_tiles(&model, matrix(0, [2, 41])));
}
