use burn_backend::ops::AttentionModuleOptions;
use burn_offload_kernels::AttentionOp;

use super::*;

/// For one query: its score for each key, and a key's value in one column.
pub(super) fn mix(
    scores: &[f64],
    head: usize,
    value: impl Fn(usize, usize) -> f64,
) -> Vec<(f64, f64)> {
    let peak = scores.iter().copied().fold(f64::MIN, f64::max);
    let shares: Vec<_> = scores.iter().map(|score| (score - peak).exp()).collect();
    let total = shares.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let column = |column| {
        let terms =
            shares.iter().enumerate().map(|(key, share)| share / total * value(key, column));
        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
    };
    (0..head).map(column).collect()
}

/// Each share is rounded to an element before it is used.
pub(super) fn slack(dtype: DType) -> f64 {
    unit_roundoff(dtype) + 2e-5
}

fn check(seed: u64) {
    let random = &mut Random(seed);
    let (dtype, head) =
        (random.pick(&[DType::BF16, DType::F16]), random.pick(&[64, 128, 256, 512]));
    let [batch, heads, queries, keys] =
        [1 + random.below(2), 1 + random.below(2), random.length(270), random.length(420)];
    let mut broadcast = |shape: [usize; 4], axes: usize| {
        let len = |(axis, len)| if axis < axes && random.below(4) == 0 { 1 } else { len };
        Vec::from_iter(shape.into_iter().enumerate().map(len))
    };
    let [key_shape, value_shape] = [(); 2].map(|()| broadcast([batch, heads, keys, head], 2));
    let [mask_shape, bias_shape] = [(); 2].map(|()| broadcast([batch, heads, queries, keys], 4));
    let query =
        Operand::random(random, &[batch, heads, queries, head], dtype, |it| 4.0 * it.value());
    let [key, value] =
        [key_shape, value_shape].map(|it| Operand::random(random, &it, dtype, Random::value));

    // Few kinds, as each is compiled for every type, head size and path.
    let (is_causal, mask_type, bias_type, scale) = [
        (false, None, None, None),
        (true, None, None, Some(0.3)),
        (false, Some(MASKS[0]), None, None),
        (true, Some(MASKS[1]), Some(DType::F32), Some(0.0)),
        (false, None, Some(dtype), None),
        (false, None, None, Some(-0.1)),
    ][seed as usize % 6];
    let (window, has_sinks) =
        (is_causal.then(|| random.length(420)).filter(|_| seed % 12 < 6), seed % 12 < 2);
    let sinks =
        has_sinks.then(|| Operand::random(random, &[batch * heads], dtype, |it| 6.0 * it.value()));
    // Some masks hide whole tiles and whole rows.
    let hidden = random.pick(&[300, 995]);
    let mask = mask_type.map(|it| {
        Operand::random(random, &mask_shape, it, |it| f64::from(it.below(1000) < hidden))
    });
    let lowest = if bias_type == Some(DType::F16) { f64::NEG_INFINITY } else { bf16::MIN.into() };
    let bias_value = |random: &mut Random| match random.below(1000) < hidden {
        true => random.pick(&[lowest, f64::NEG_INFINITY]),
        false => 3.0 * random.value(),
    };
    let bias = bias_type.map(|it| Operand::random(random, &bias_shape, it, bias_value));

    let mut expected = Vec::new();
    for row in 0..batch * heads * queries {
        let [b, h, q] = [row / queries / heads, row / queries % heads, row % queries];
        let of_head = |it: &Operand| it.offset_of(&[b, h, 0, 0]);
        let (own, keys_at, values_at) =
            (&query.values[row * head..][..head], of_head(&key), of_head(&value));
        let score = |k: usize| {
            let is_hidden = mask.as_ref().is_some_and(|it| it.at(&[b, h, q, k]) != 0.0);
            let is_too_old = window.is_some_and(|window| k + queries + window <= q + keys);
            if is_hidden || is_too_old || (is_causal && k + queries > q + keys) {
                return f64::NEG_INFINITY;
            }
            let product: f64 =
                own.iter().zip(&key.values[keys_at + k * head..]).map(|(a, b)| a * b).sum();
            product * scale.unwrap_or((head as f64).sqrt().recip())
                + bias.as_ref().map_or(0.0, |it| it.at(&[b, h, q, k]))
        };
        let sink = sinks.iter().map(|it| it.values[b * heads + h]);
        let scores: Vec<_> = (0..keys).map(score).chain(sink).collect();
        let value_at =
            |k, column| if k < keys { value.values[values_at + k * head + column] } else { 0.0 };
        expected.extend(mix(&scores, head, value_at));
    }

    let options = AttentionModuleOptions { scale, softcap: None, is_causal };
    let inputs: Vec<_> =
        [&query, &key, &value].into_iter().chain(&bias).chain(&sinks).chain(&mask).collect();
    let [mask, bias] = [&mask, &bias].map(|it| it.as_ref().map(|it| &it.tensor));
    for card in [this_card(), Card { has_wgmma: false, ..this_card() }, this_card().as_rtx()] {
        let operands = [&query.tensor, &key.tensor, &value.tensor];
        let Op::Attention(op) = describe::attention(operands, mask, bias, &options) else {
            panic!()
        };
        let kernel = kernel_for(card, Op::Attention(AttentionOp { window, has_sinks, ..op }));
        assert_close(
            &run(&kernel, &inputs),
            &expected,
            dtype,
            slack(dtype),
            &format!("seed {seed}, {kernel:?}"),
        );
    }
}

#[test]
#[ignore = "needs a CUDA card"]
fn attention_is_right_on_every_path() {
    use rayon::prelude::*;
    (0..cases(180)).into_par_iter().for_each(check);
}
