//! Which ops get a kernel. The kernels' numbers are tested on a GPU, by the front end.

use burn_offload_core::tensor::DType;

use crate::cuda::{Attention, Output};
use crate::{AttentionOp, Card, ConvOp, LinearOp, Op, Spec, choose};

const HOPPER: Card = Card { has_wgmma: true, multiprocessors: 132, shared_bytes: 228 << 10 };

fn bf16(shape: &[usize]) -> Spec {
    Spec { shape: shape.to_vec().into(), dtype: DType::BF16 }
}

fn attention(shapes: [[usize; 4]; 4], softcap: Option<f64>) -> AttentionOp {
    let [query, key, value, bias] = shapes.map(|it| bf16(&it));
    let bias = Some(bias);
    let (has_sinks, mask, scale, is_causal, window) = Default::default();
    AttentionOp { query, key, value, bias, has_sinks, mask, scale, softcap, is_causal, window }
}

#[test]
fn a_matmul_needs_one_matrix_and_one_type() {
    let name = |card, input, weight, bias| {
        choose(card, &Op::Linear(LinearOp { input, weight, lora: None, bias })).map(|it| it.name())
    };
    let covers = |input: &[usize], weight: &[usize], bias: Option<&[usize]>| {
        name(HOPPER, bf16(input), bf16(weight), bias.map(bf16)).is_some()
    };
    for (card, rows, expected) in [
        (HOPPER, 8, Some("matvec")),
        (HOPPER.as_rtx(), 8, Some("matvec")),
        (HOPPER, 9, Some("linear_wgmma")),
        (HOPPER.as_rtx(), 9, Some("linear_mma")),
    ] {
        assert_eq!(name(card, bf16(&[rows, 7]), bf16(&[7, 3]), None), expected);
    }
    let [input, weight] = [[9, 7], [7, 3]].map(|it| Spec { dtype: DType::F32, ..bf16(&it) });
    assert_eq!(name(HOPPER, input, weight, None), Some("linear_mma"));
    for rows in [2, 50] {
        assert!(covers(&[2, rows, 7], &[1, 7, 3], Some(&[3])));
        assert!(!covers(&[2, rows, 7], &[2, 7, 3], None));
        assert!(!covers(&[rows, 8], &[7, 3], None));
        assert!(!covers(&[rows, 7], &[7, 3], Some(&[1])));
        assert!(!covers(&[rows, 0], &[0, 3], None));
        assert!(!covers(&[rows, 7], &[7, 1], None));
        for dtype in [DType::F32, DType::F16] {
            assert_eq!(name(HOPPER, bf16(&[rows, 7]), Spec { dtype, ..bf16(&[7, 3]) }, None), None);
        }
    }
    assert!(!covers(&[0, 7], &[7, 3], None));
    assert!(covers(&[2; 8], &[2, 3], None) && !covers(&[2; 9], &[2, 3], None));
}

#[test]
fn a_packed_weight_is_read_in_place_unless_expanding_it_is_faster() {
    let reads_packed = |card, input: &[usize]| {
        let op = LinearOp { input: bf16(input), weight: bf16(&[7, 3]), lora: None, bias: None };
        choose(card, &Op::Linear(op)).unwrap().reads_packed()
    };
    assert!(reads_packed(HOPPER, &[8, 7]) && !reads_packed(HOPPER, &[9, 7]));
    assert!(
        reads_packed(HOPPER.as_rtx(), &[2, 1024, 7])
            && !reads_packed(HOPPER.as_rtx(), &[2, 1025, 7])
    );
}

#[test]
fn attention_needs_a_known_head_size_and_shapes_that_broadcast() {
    let covers =
        |shapes, softcap| choose(HOPPER, &Op::Attention(attention(shapes, softcap))).is_some();
    let (query, keys, bias) = ([2, 4, 5, 64], [2, 1, 7, 64], [1, 4, 5, 7]);
    assert!(covers([query, keys, keys, bias], None));
    assert!(!covers([query, keys, keys, bias], Some(30.0)));
    assert!(!covers([query, keys, [2, 1, 7, 128], bias], None));
    assert!(!covers([query, keys, [2, 1, 8, 64], bias], None));
    assert!(!covers([query, [2, 2, 7, 64], keys, bias], None));
    assert!(!covers([query, keys, keys, [1, 4, 7, 5]], None));
    assert!(!covers([[2, 4, 5, 80], [2, 4, 7, 80], [2, 4, 7, 80], bias], None));
    assert!(!covers([query, [2, 4, 0, 64], [2, 4, 0, 64], [1; 4]], None));
}

#[test]
fn on_an_rtx_card_two_blocks_of_attention_fit_a_multiprocessor_or_one_of_the_largest() {
    for head in [64, 128, 256, 512] {
        let shape = [1, 1, 1, head];
        let op = attention([shape, shape, shape, [1; 4]], None);
        let kernel = Attention::new(HOPPER.as_rtx(), &op).unwrap();
        let (tile_keys, stages) = kernel.tiling();
        // The driver takes a KiB for each block.
        let blocks = if head < 512 { 2 } else { 1 };
        assert!(blocks * (kernel.shared_bytes(tile_keys, stages) + 1024) <= 100 << 10);
    }
}

#[test]
fn a_convolution_needs_one_group_and_enough_channels() {
    let output = |input: &[usize], weight: &[usize], groups| {
        let (input, weight, stride, padding) = (bf16(input), bf16(weight), vec![2, 1], vec![1, 0]);
        let op =
            ConvOp { input, weight, bias: None, stride, padding, dilation: vec![1, 2], groups };
        match choose(HOPPER, &Op::Conv(op))?.outputs().remove(0) {
            Output::New { spec, .. } => Some(spec.shape),
            Output::InPlace(_) => None,
        }
    };
    assert_eq!(output(&[2, 16, 8, 7], &[5, 16, 3, 3], 1), Some([2, 5, 4, 3].into()));
    assert_eq!(output(&[2, 3, 8, 7], &[5, 3, 3, 3], 1), None);
    assert_eq!(output(&[2, 32, 8, 7], &[4, 16, 3, 3], 2), None);
    assert_eq!(output(&[2, 16, 8, 4], &[5, 16, 3, 3], 1), None);
    assert_eq!(output(&[0, 16, 8, 7], &[5, 16, 3, 3], 1), None);
}
