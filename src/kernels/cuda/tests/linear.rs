use super::*;

/// Sums in f32 lose about this share of their terms' sizes at most.
pub(super) const SLACK: f64 = 2e-6;

/// Half of them are stored by columns.
fn matrix(random: &mut Random, shape: [usize; 2], dtype: DType) -> Operand {
    let any = Operand::random(random, &shape, dtype, Random::value);
    if random.below(2) > 0 {
        return any;
    }
    Operand::laid_out(&shape, &[1, shape[0].next_multiple_of(8)], GUARD, dtype, || random.value())
}

/// With few multiprocessors, each has to take many tiles in turn.
fn any_width(random: &mut Random) -> Card {
    Card { multiprocessors: random.pick(&[1, 3, this_card().multiprocessors]), ..this_card() }
}

#[test]
#[ignore = "needs a Hopper card"]
fn matmuls_are_right_in_every_tile() {
    for seed in 0..cases(120) {
        let random = &mut Random(seed);
        let dtype = random.pick(&[DType::BF16, DType::F16]);
        let (depth, columns) = (random.length(300).max(2), random.length(400).max(2));
        let (batch, rows) = (random.pick(&[1, 1, 3]), 9 + random.length(200));
        let input = Operand::random(random, &[batch, rows, depth], dtype, Random::value);
        let weight = matrix(random, [depth, columns], dtype);
        let bias = Some(Operand::random(random, &[columns], dtype, Random::value))
            .filter(|_| seed % 2 == 0);

        let element = |index: usize| {
            let (row, column) = (index / columns, index % columns);
            let terms = (0..depth)
                .map(|k| input.values[row * depth + k] * weight.values[k * columns + column]);
            let terms = terms.chain(bias.iter().map(|bias| bias.values[column]));
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
        };
        let expected: Vec<_> = (0..batch * rows * columns).map(element).collect();
        let operands = [&input.tensor, &weight.tensor];
        let kernel = kernel_for(
            any_width(random),
            describe::linear(operands, bias.as_ref().map(|it| &it.tensor)),
        );
        let inputs: Vec<_> = [&input, &weight].into_iter().chain(&bias).collect();
        let outputs = Vec::from_iter(kernel.in_each_tile_size().iter().map(|it| run(it, &inputs)));
        assert_close(&outputs[0], &expected, dtype, SLACK, &format!("seed {seed}"));
        assert!(outputs.iter().all(|it| *it == outputs[0]), "the tiles differ for seed {seed}");
    }
}

#[test]
#[ignore = "needs a Hopper card"]
fn adapted_matmuls_are_right_in_every_tile() {
    /// Below this, f16 rounds by a fixed amount.
    const MIN_NORMAL: f64 = 6.2e-5;
    for seed in 0..cases(60) {
        let random = &mut Random(seed);
        let (dtype, scale) = (random.pick(&[DType::BF16, DType::F16]), random.value());
        let [depth, columns, rank] = [300, 400, 140].map(|most| random.length(most).max(2));
        let (batch, rows) = (random.pick(&[1, 1, 3]), 9 + random.length(200));
        let input = Operand::random(random, &[batch, rows, depth], dtype, Random::value);
        let [weight, down, up] =
            [[depth, columns], [depth, rank], [rank, columns]].map(|it| matrix(random, it, dtype));
        let bias = Some(Operand::random(random, &[columns], dtype, Random::value))
            .filter(|_| seed % 2 == 0);

        // Each value comes with the sum of its terms' sizes.
        let times = |row: &[(f64, f64)], matrix: &Operand, column| {
            row.iter().enumerate().fold((0.0, 0.0), |(sum, total), (k, (value, size))| {
                let factor = matrix.at(&[k, column]);
                (sum + value * factor, total + size * factor.abs())
            })
        };
        let mut expected = Vec::new();
        for row in input.values.chunks(depth) {
            let row = Vec::from_iter(row.iter().map(|&it| (it, it.abs())));
            let narrow = Vec::from_iter((0..rank).map(|column| {
                let (sum, size) = times(&row, &down, column);
                let rounding = unit_roundoff(dtype) * ((scale * sum).abs() + MIN_NORMAL);
                (scale * sum, size + rounding / SLACK)
            }));
            expected.extend((0..columns).map(|column| {
                let (base, term) = (times(&row, &weight, column), times(&narrow, &up, column));
                let bias = bias.as_ref().map_or(0.0, |bias| bias.values[column]);
                (base.0 + term.0 + bias, base.1 + term.1 + bias.abs())
            }));
        }
        let operands = [&input, &weight, &down, &up];
        let (tensors, bias) = (operands.map(|it| &it.tensor), bias.as_ref());
        let kernel = kernel_for(
            any_width(random),
            describe::adapted_linear(tensors, bias.map(|it| &it.tensor), scale),
        );
        let inputs: Vec<_> = operands.into_iter().chain(bias).collect();
        let outputs = Vec::from_iter(kernel.in_each_tile_size().iter().map(|it| run(it, &inputs)));
        assert_close(&outputs[0], &expected, dtype, SLACK, &format!("seed {seed}"));
        assert!(outputs.iter().all(|it| *it == outputs[0]), "the tiles differ for seed {seed}");
    }
}
