//! Tensors of more than 2³¹ elements, of which the last row is checked.

use burn_backend::ops::ConvOptions;

use super::*;

const ROWS: usize = (1 << 17) + 5;
const WIDTH: usize = 1 << 14;
const HEAD: usize = 128;
const KEYS: usize = 3;

fn dense(random: &mut Random, shape: &[usize], size: f64) -> Operand {
    let strides: Vec<_> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
    Operand::laid_out(shape, &strides, GUARD, DType::BF16, || size * random.value())
}

/// The output, which must be dense, and its last `count` values.
fn launch(kernel: &Kernel, inputs: &[&Tensor], count: usize) -> (Tensor, Vec<f64>) {
    let output =
        to_burn(kernel.run(inputs.iter().copied().cloned().map(from_burn).collect()).remove(0));
    let end =
        output.handle.clone().offset_start(2 * (output.shape().num_elements() - count) as u64);
    let bytes = output.client.read_one(end).unwrap();
    (output, bytes.chunks(2).map(|it| decode(it, DType::BF16)).collect())
}

fn product(row: &[f64], weight: &Operand) -> Vec<(f64, f64)> {
    let columns = weight.values.len() / row.len();
    let column = |column: usize| {
        let terms =
            row.iter().zip(weight.values[column..].iter().step_by(columns)).map(|(a, b)| a * b);
        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
    };
    (0..columns).map(column).collect()
}

#[test]
#[ignore = "needs a Hopper card"]
fn offsets_beyond_32_bits_are_right() {
    let (random, dtype) = (&mut Random(1), DType::BF16);
    let (input, up) = (dense(random, &[ROWS, 8], 1.0), dense(random, &[8, WIDTH], 1.0));
    let down = dense(random, &[WIDTH, 8], 1.0);
    let [_, (huge, row)] = [this_card().as_rtx(), this_card()].map(|card| {
        let times = |operands: [&Tensor; 2], count| {
            launch(&kernel_for(card, describe::linear(operands, None)), &operands, count)
        };
        let (huge, row) = times([&input.tensor, &up.tensor], WIDTH);
        let expected = product(&input.values[8 * (ROWS - 1)..], &up);
        assert_close(&row, &expected, dtype, linear::SLACK, "into it");
        let (_, found) = times([&huge, &down.tensor], 8);
        assert_close(&found, &product(&row, &down), dtype, linear::SLACK, "out of it");
        (huge, row)
    });

    // Each row of `huge` is 128 pixels of 128 channels, and the output is as large.
    let (mut image, mut filters) = (huge.clone(), dense(random, &[HEAD, HEAD], 1.0));
    *image.meta = Metadata::new([1, HEAD, ROWS, WIDTH / HEAD], [0, 1, WIDTH, HEAD]);
    *filters.tensor.meta = Metadata::new([HEAD, HEAD, 1, 1], [1, HEAD, 1, 1]);
    let (operands, options) =
        ([&image, &filters.tensor], ConvOptions::new([1; 2], [0; 2], [1; 2], 1));
    let found =
        launch(&kernel_for(this_card(), describe::conv(operands, None, &options)), &operands, HEAD)
            .1;
    let expected = product(&row[WIDTH - HEAD..], &filters);
    assert_close(&found, &expected, dtype, linear::SLACK, "a convolution");

    let gain = dense(random, &[WIDTH], 1.0);
    let operands = [&huge, &gain.tensor];
    let (_, found) = launch(
        &kernel_for(this_card(), describe::layer_norm(operands, None, layer_norm::EPSILON)),
        &operands,
        WIDTH,
    );
    assert_close(
        &found,
        &layer_norm::normalised(&row, &gain.values, None),
        dtype,
        layer_norm::SLACK,
        "a norm",
    );

    let mut queries = huge.clone();
    *queries.meta = Metadata::new([1, WIDTH / HEAD, ROWS, HEAD], [0, HEAD, WIDTH, 1]);
    let [keys, values] = [(); 2].map(|()| dense(random, &[1, 1, KEYS, HEAD], 2.0));
    let score = |key: &[f64]| {
        key.iter().zip(&row[WIDTH - HEAD..]).map(|(a, b)| a * b).sum::<f64>() / (HEAD as f64).sqrt()
    };
    let scores: Vec<_> = keys.values.chunks(HEAD).map(score).collect();
    let expected = attention::mix(&scores, HEAD, |key, column| values.values[key * HEAD + column]);
    for card in [this_card(), this_card().as_rtx()] {
        let operands = [&queries, &keys.tensor, &values.tensor];
        let kernel = kernel_for(
            card,
            describe::attention(operands, None::<&Tensor>, None, &Default::default()),
        );
        assert_close(
            &launch(&kernel, &operands, HEAD).1,
            &expected,
            dtype,
            attention::slack(dtype),
            "attention",
        );
    }
}
