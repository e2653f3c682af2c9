//! Attention, norms, convolutions and the delta net, against plain ops on Flex in f32.

use burn::tensor::activation::{sigmoid, silu, softmax};
use burn::tensor::ops::{AttentionModuleOptions, ConvOptions};
use burn::tensor::{Bool, DType, Device, Tensor, Tolerance, module};
use burn_offload_22::ops::{self, DeltaInputs, DeltaNet, DeltaState, Heads, KvCache, Rotation};

use crate::front::values;
use crate::{BUDGET, device, offload};

const HEAD: usize = 64;

/// On CUDA, half precision takes other kernels.
fn dtypes() -> &'static [DType] {
    if cfg!(feature = "cuda") { &[DType::F32, DType::BF16] } else { &[DType::F32] }
}

/// On Flex, and exact in bf16.
fn wave<const D: usize>(seed: usize, shape: [usize; D]) -> Tensor<D> {
    Tensor::from_data(values(seed, &shape, DType::BF16), (&Device::flex(), DType::F32))
}

fn upload<const D: usize>(tensor: &Tensor<D>, dtype: DType) -> Tensor<D> {
    Tensor::from_data(tensor.to_data(), (&device(), dtype))
}

#[track_caller]
fn assert_close<const D: usize>(found: Tensor<D>, expected: Tensor<D>) {
    let share = match found.dtype() {
        DType::BF16 => 2e-2,
        _ if cfg!(feature = "cuda") => 2e-3,
        _ => 2e-5,
    };
    let tolerance = Tolerance::absolute(share * expected.clone().abs().max().into_scalar::<f32>());
    found.cast(DType::F32).into_data().assert_approx_eq::<f32>(&expected.into_data(), tolerance);
}

/// On Flex, the ops have only their portable forms.
#[track_caller]
fn assert_ran_on_a_gpu(kernel: &str) {
    let ran = offload(BUDGET).report().kernels;
    assert_eq!(ran.contains_key(kernel), cfg!(any(feature = "cuda", feature = "wgpu")), "{ran:?}");
}

fn hidden(tokens: usize, is_hidden: impl Fn(usize, usize) -> bool) -> Tensor<4, Bool> {
    let all = Vec::from_iter((0..tokens * tokens).map(|it| is_hidden(it / tokens, it % tokens)));
    Tensor::<1, Bool>::from_data(&all[..], &Device::flex()).reshape([1, 1, tokens, tokens])
}

fn attend([query, key, value]: [Tensor<4>; 3], is_hidden: Tensor<4, Bool>) -> Tensor<4> {
    let scores = query.matmul(key.transpose()) / (HEAD as f32).sqrt();
    softmax(scores.clone().mask_fill(is_hidden.expand(scores.shape()), f32::NEG_INFINITY), 3)
        .matmul(value)
}

#[test]
fn attention_takes_a_mask_and_causality() {
    let operands = [0, 1, 2].map(|seed| wave(seed, [2, 3, 40, HEAD]));
    let is_masked = |query, key| query != key && (query + key) % 3 == 0;
    let expected = attend(operands.clone(), hidden(40, |at, key| is_masked(at, key) || key > at));
    for &dtype in dtypes() {
        let [query, key, value] = operands.each_ref().map(|it| upload(it, dtype));
        let mask = hidden(40, is_masked).expand([2, 3, 40, 40]).float();
        let mask = upload(&mask, DType::F32).greater_elem(0.5);
        let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
        assert_close(
            ops::attention(query, key, value, Some(mask), None, options),
            expected.clone(),
        );
    }
}

#[test]
fn a_cache_gives_in_passes_what_attention_gives_at_once() {
    const TOKENS: usize = 46;
    let frequencies = Vec::from_iter((0..HEAD / 2).map(|it| 0.7f32.powi(it as i32)));
    let operands = [(0, 4), (1, 2), (2, 2)].map(|(seed, heads)| wave(seed, [TOKENS, heads * HEAD]));

    let positions = Vec::from_iter((0..TOKENS).map(|it| it as f32));
    let angles = Tensor::<1>::from_data(&positions[..], &Device::flex()).reshape([1, 1, TOKENS, 1])
        * Tensor::<1>::from_data(&frequencies[..], &Device::flex()).unsqueeze::<4>();
    let rotate = |x: Tensor<4>| {
        let [first, second] = [0, HEAD / 2].map(|start| x.clone().narrow(3, start, HEAD / 2));
        let (cos, sin) = (angles.clone().cos(), angles.clone().sin());
        let turned = first.clone() * cos.clone() - second.clone() * sin.clone();
        Tensor::cat(vec![turned, second * cos + first * sin], 3)
    };
    let [query, key, value] = operands.clone().map(|it| {
        let heads = it.dims()[1] / HEAD;
        let shared = it.reshape([TOKENS, heads, 1, HEAD]).repeat_dim(2, 4 / heads);
        shared.reshape([1, TOKENS, 4, HEAD]).swap_dims(1, 2)
    });
    let whole = [rotate(query), rotate(key), value];

    for (&dtype, window) in dtypes().iter().flat_map(|it| [(it, None), (it, Some(9))]) {
        let is_hidden = |at, key| key > at || window.is_some_and(|it| key + it <= at);
        let expected = attend(whole.clone(), hidden(TOKENS, is_hidden));
        let mut cache = KvCache::new([window]);
        let passes = [40, 1, 5].map(|count| {
            let part =
                operands.each_ref().map(|it| upload(it, dtype).narrow(0, cache.len(), count));
            let rotation = Rotation::new(&frequencies, 1.0, cache.append(count));
            cache.attend(0, part, Heads::new(HEAD).with_rotation(&rotation))
        });
        let expected = expected.swap_dims(1, 2).reshape([TOKENS, 4 * HEAD]);
        assert_close(Tensor::cat(passes.into(), 0), expected);
    }
    assert_ran_on_a_gpu("cached_attention");
}

#[test]
fn a_norm_and_a_gate_are_right() {
    let (x, addend, gain) = (wave(0, [3, 96]), wave(1, [3, 96]), wave(2, [96]));
    let sum = x.clone() + addend.clone();
    let normed =
        sum.clone() / (sum.clone().square().mean_dim(1) + 1e-6).sqrt() * gain.clone().unsqueeze();
    for &dtype in dtypes() {
        let [x, addend] = [&x, &addend].map(|it| upload(it, dtype));
        let (found_sum, found) = ops::add_rms_norm(x, addend, upload(&gain, dtype), 1e-6);
        assert_close(ops::swiglu(found_sum, found), silu(sum.clone()) * normed.clone());
    }
    assert_ran_on_a_gpu("rms_norm");
}

#[test]
fn a_shared_expert_is_added_by_its_gate() {
    let [routed, shared, x] = [0, 1, 2].map(|seed| wave(seed, [3, 96]));
    let gate = wave(3, [96, 1]) / 8.0;
    let share = sigmoid((x.clone() * gate.clone().transpose()).sum_dim(1));
    for &dtype in dtypes() {
        let expected = routed.clone() + share.clone() * shared.clone();
        let [routed, shared, x, gate] = [&routed, &shared, &x, &gate].map(|it| upload(it, dtype));
        assert_close(ops::add_shared_expert(routed, shared, x, gate), expected);
    }
}

#[test]
fn a_delta_net_continues_from_its_state() {
    let run = |to: &dyn Fn(&Tensor<2>) -> Tensor<2>, passes: &[(usize, usize)]| {
        let vector = |seed, len| to(&wave(seed, [1, len])).squeeze_dim(0);
        let taps = to(&wave(0, [128, 4])).unsqueeze_dim(1);
        let net = DeltaNet::new(1, taps, [vector(1, 2), vector(2, 2)], (vector(3, 32), 1e-6));
        let mut state = DeltaState::default();
        let pass = |&(start, count): &_| {
            let [channels, gate, steps, strengths] = [(4, 128), (5, 64), (6, 2), (7, 2)]
                .map(|(seed, width)| to(&wave(seed, [6, width]).narrow(0, start, count)));
            net.forward(DeltaInputs { channels, gate, steps, strengths }, &mut state)
        };
        Tensor::cat(passes.iter().map(pass).collect(), 0)
    };
    assert_close(
        run(&|it| upload(it, DType::F32), &[(0, 5), (5, 1)]),
        run(&Clone::clone, &[(0, 6)]),
    );
}

#[test]
fn convolutions_and_layer_norms_are_burns() {
    let (image, filters, bias) = (wave(0, [2, 16, 9, 24]), wave(1, [24, 16, 3, 3]), wave(2, [24]));
    let (video, cubes) = (wave(3, [1, 16, 4, 5, 6]), wave(4, [24, 16, 3, 3, 3]));
    let flat = ConvOptions::new([2, 1], [1, 0], [1, 2], 1);
    let mut lopsided = flat.clone();
    lopsided.padding[0].1 = 3;
    let deep = ConvOptions::new([1; 3], [1; 3], [1; 3], 1);
    for &dtype in dtypes() {
        let (x, own_bias) = (upload(&image, dtype), upload(&bias, dtype));
        // Burn's own convolution, which lopsided padding gets, adds bf16 up in bf16.
        for options in [&flat].into_iter().chain((dtype == DType::F32).then_some(&lopsided)) {
            assert_close(
                ops::conv2d(
                    x.clone(),
                    upload(&filters, dtype),
                    Some(own_bias.clone()),
                    options.clone(),
                ),
                module::conv2d(image.clone(), filters.clone(), Some(bias.clone()), options.clone()),
            );
        }
        assert_close(
            ops::conv3d(upload(&video, dtype), upload(&cubes, dtype), None, deep.clone()),
            module::conv3d(video.clone(), cubes.clone(), None, deep.clone()),
        );
        assert_close(
            ops::layer_norm(x, own_bias.clone(), Some(own_bias), 1e-5),
            module::layer_norm(image.clone(), bias.clone(), Some(bias.clone()), 1e-5),
        );
    }
}
