use super::matvec::stored_operand;
use super::*;
use crate::convert::ToCore;
use crate::tests::stored::{FORMATS, StoredMatrix};

/// Sums in f32 lose about this share of their terms' sizes at most.
pub(super) const SLACK: f64 = 2e-6;

/// A value as tensor cores take it. For f32 that is TF32, with ties away from zero.
fn rounded(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => bf16::from_f32(value as f32).into(),
        DType::F16 => f16::from_f32(value as f32).into(),
        _ => f32::from_bits(((value as f32).to_bits() + 0x1000) & !0x1fff).into(),
    }
}

fn factor(mut operand: Operand) -> Operand {
    operand.values.iter_mut().for_each(|it| *it = rounded(*it, operand.tensor.dtype));
    operand
}

/// Half of them are stored by columns.
fn matrix(random: &mut Random, shape: [usize; 2], dtype: DType) -> Operand {
    let any = Operand::random(random, &shape, dtype, Random::value);
    if random.below(2) > 0 {
        return factor(any);
    }
    let strides = [1, shape[0].next_multiple_of(8)];
    factor(Operand::laid_out(&shape, &strides, GUARD, dtype, || random.value()))
}

/// With few multiprocessors, each has to take many tiles in turn.
fn any_width(random: &mut Random, card: Card) -> Card {
    Card { multiprocessors: random.pick(&[1, 3, card.multiprocessors]), ..card }
}

#[test]
#[ignore = "needs a Hopper card"]
fn matmuls_are_right_with_wgmma() {
    check_matmuls(this_card(), &FLOATS[..2]);
}

#[test]
#[ignore = "needs a Hopper card"]
fn adapted_matmuls_are_right_with_wgmma() {
    check_adapted_matmuls(this_card(), &FLOATS[..2]);
}

#[test]
#[ignore = "needs a CUDA card"]
fn matmuls_are_right_with_mma() {
    check_matmuls(this_card().as_rtx(), &FLOATS);
}

#[test]
#[ignore = "needs a CUDA card"]
fn adapted_matmuls_are_right_with_mma() {
    check_adapted_matmuls(this_card().as_rtx(), &FLOATS);
}

#[test]
#[ignore = "needs a CUDA card"]
fn matmuls_are_right_when_they_decode_along_the_inputs() {
    check_formats(true);
}

#[test]
#[ignore = "needs a CUDA card"]
fn matmuls_are_right_when_they_decode_across_the_inputs() {
    check_formats(false);
}

/// A packed weight must give the bits of a dense one with its values, with an adapter too.
fn check_formats(runs_along_inputs: bool) {
    for seed in 0..cases(FORMATS as u64) {
        let (random, format) =
            (&mut Random(seed + u64::from(runs_along_inputs)), seed as usize % FORMATS);
        let (dtype, rows) = (random.pick(&FLOATS), 9 + random.length(300));
        let granule = StoredMatrix::granule(format).max(random.pick(&[1, 32, 32]));
        let [width, height] =
            [random.length(700).max(2).next_multiple_of(granule), 2 + random.below(300)];
        let shape = if runs_along_inputs { [width, height] } else { [height, width] };
        let packed = StoredMatrix::new(
            seed,
            (format, dtype.to_core()),
            shape,
            runs_along_inputs,
            random.below(3),
        );
        let mut values = packed.values.iter().map(|&it| rounded(it, dtype));
        let strides = [shape[1].next_multiple_of(8), 1];
        let dense = Operand::laid_out(&shape, &strides, GUARD, dtype, || values.next().unwrap());
        let [input, down, up] =
            [[rows, shape[0]], [shape[0], 8], [8, shape[1]]].map(|it| matrix(random, it, dtype));

        let tensors = [&input, &dense, &down, &up].map(|it| &it.tensor);
        let (op, count) = match random.below(3) {
            0 => (describe::adapted_linear(tensors, None, 0.01), 4),
            _ => (describe::linear([tensors[0], tensors[1]], None), 2),
        };
        let kernel = kernel_for(this_card().as_rtx(), op);
        let mut operands = Vec::from_iter(tensors[..count].iter().map(|&it| from_burn(it.clone())));
        let expected = run_all(&kernel, operands.clone());
        operands[1] = stored_operand(&packed);
        let found = run_all(&kernel.in_each_tile_size()[random.below(3)], operands);
        assert!(kernel.reads_packed() && found == expected, "seed {seed}, {:?}", packed.layout);
    }
}

fn check_matmuls(card: Card, dtypes: &[DType]) {
    for seed in 0..cases(120) {
        let random = &mut Random(seed);
        let dtype = random.pick(dtypes);
        let (depth, columns) = (random.length(300).max(2), random.length(400).max(2));
        // Whole steps along K are copied by other code.
        let depth = depth.next_multiple_of(random.pick(&[1, 64]));
        let (batch, rows) = (random.pick(&[1, 1, 3]), 9 + random.length(300));
        let input = factor(Operand::random(random, &[batch, rows, depth], dtype, Random::value));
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
            any_width(random, card),
            describe::linear(operands, bias.as_ref().map(|it| &it.tensor)),
        );
        let inputs: Vec<_> = [&input, &weight].into_iter().chain(&bias).collect();
        let outputs = Vec::from_iter(kernel.in_each_tile_size().iter().map(|it| run(it, &inputs)));
        assert_close(&outputs[0], &expected, dtype, SLACK, &format!("seed {seed}"));
        assert!(outputs.iter().all(|it| *it == outputs[0]), "the tiles differ for seed {seed}");
    }
}

fn check_adapted_matmuls(card: Card, dtypes: &[DType]) {
    /// Below this, f16 rounds by a fixed amount.
    const MIN_NORMAL: f64 = 6.2e-5;
    for seed in 0..cases(60) {
        let random = &mut Random(seed);
        let (dtype, scale) = (random.pick(dtypes), random.value());
        let [depth, columns, rank] = [700, 400, 140].map(|most| random.length(most).max(2));
        // Whole lines of K and a low rank have a kernel of their own.
        let depth = depth.next_multiple_of(random.pick(&[1, 64]));
        let (batch, rows) = (random.pick(&[1, 1, 3]), 9 + random.length(300));
        let input = factor(Operand::random(random, &[batch, rows, depth], dtype, Random::value));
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
                // TF32 rounds as f16 does.
                let rounding = unit_roundoff(dtype).max(unit_roundoff(DType::F16))
                    * ((scale * sum).abs() + MIN_NORMAL);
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
            any_width(random, card),
            describe::adapted_linear(tensors, bias.map(|it| &it.tensor), scale),
        );
        let inputs: Vec<_> = operands.into_iter().chain(bias).collect();
        let outputs = Vec::from_iter(kernel.in_each_tile_size().iter().map(|it| run(it, &inputs)));
        assert_close(&outputs[0], &expected, dtype, SLACK, &format!("seed {seed}"));
        assert!(outputs.iter().all(|it| *it == outputs[0]), "the tiles differ for seed {seed}");
    }
}
