use burn_offload_kernels::LinearOp;

use super::*;
use crate::convert::ToCore;
use crate::tests::stored::{FORMATS, StoredMatrix};

/// A weight's bytes on the device, between poison.
pub(super) fn stored_operand(matrix: &StoredMatrix) -> KernelTensor {
    let bytes = [&[POISON; GUARD][..], &matrix.bytes, &[POISON; GUARD]].concat();
    KernelTensor {
        stored: Some(matrix.layout),
        ..from_burn(upload(&bytes, &[1], &[1], GUARD, DType::U8))
    }
}

fn kernel(input: &Operand, shape: [usize; 2], has_bias: bool) -> Kernel {
    let spec = |shape: &[usize]| Spec {
        shape: shape.to_vec().into(),
        dtype: input.tensor.dtype.to_core(),
    };
    let (weight, bias) = (spec(&shape), has_bias.then(|| spec(&shape[1..])));
    let op = LinearOp { input: spec(input.tensor.meta.shape()), weight, lora: None, bias };
    let kernel = kernel_for(this_card().as_rtx(), Op::Linear(op));
    assert_eq!(kernel.name(), "matvec");
    kernel
}

fn check_formats(runs_along_inputs: bool) {
    for seed in 0..cases(3 * FORMATS as u64) {
        let (random, format) = (&mut Random(seed), seed as usize % FORMATS);
        let (dtype, rows) = (random.pick(&FLOATS), 1 + random.below(8));
        let granule = StoredMatrix::granule(format).max(random.pick(&[1, 32, 32]));
        let width = random.pick(&[100, 700, 5000]);
        let [width, height] =
            [random.length(width).max(2).next_multiple_of(granule), 2 + random.below(300)];
        let shape = if runs_along_inputs { [width, height] } else { [height, width] };
        let skipped = random.below(3);
        let matrix =
            StoredMatrix::new(seed, (format, dtype.to_core()), shape, runs_along_inputs, skipped);
        let input = Operand::random(random, &[1, rows, shape[0]], dtype, Random::value);
        let bias =
            (seed % 2 == 0).then(|| Operand::random(random, &shape[1..], dtype, Random::value));

        let mut expected =
            Vec::from_iter(input.values.chunks(shape[0]).flat_map(|row| matrix.times(row)));
        for ((sum, size), bias) in
            expected.iter_mut().zip(bias.iter().flat_map(|it| it.values.iter().cycle()))
        {
            (*sum, *size) = (*sum + bias, *size + bias.abs());
        }
        let mut inputs = vec![from_burn(input.tensor.clone()), stored_operand(&matrix)];
        inputs.extend(bias.iter().map(|it| from_burn(it.tensor.clone())));
        let found = run_all(&kernel(&input, shape, bias.is_some()), inputs).remove(0);
        assert_close(
            &found,
            &expected,
            dtype,
            linear::SLACK,
            &format!("seed {seed}, {:?}", matrix.layout),
        );
    }
}

#[test]
#[ignore = "needs a CUDA card"]
fn every_format_is_right_along_the_inputs() {
    check_formats(true);
}

#[test]
#[ignore = "needs a CUDA card"]
fn every_format_is_right_across_the_inputs() {
    check_formats(false);
}

#[test]
#[ignore = "needs a CUDA card"]
fn dense_weights_of_any_strides_are_right() {
    for seed in 0..cases(40) {
        let random = &mut Random(seed);
        let (dtype, rows) = (random.pick(&FLOATS), 1 + random.below(8));
        let shape = [random.length(700).max(2), random.length(200).max(2)];
        let [input, weight] =
            [[rows, shape[0]], shape].map(|it| Operand::random(random, &it, dtype, Random::value));
        let element = |index: usize| {
            let terms =
                (0..shape[0]).map(|k| input.at(&[index / shape[1], k]) * weight.at(&[k, index]));
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
        };
        let found = run(&kernel(&input, shape, false), &[&input, &weight]);
        let expected = Vec::from_iter((0..rows * shape[1]).map(element));
        assert_close(&found, &expected, dtype, linear::SLACK, &format!("seed {seed}"));
    }
}

#[test]
#[ignore = "needs a CUDA card"]
fn lossless_packing_a_tile_and_other_rows_change_no_bit() {
    for (runs_along_inputs, shape) in
        [true, false].into_iter().flat_map(|it| [(it, [4608, 96]), (it, [301, 77])])
    {
        let input = Operand::random(&mut Random(1), &[5, shape[0]], DType::F32, Random::value);
        let matrix = |format| {
            StoredMatrix::new(2, (format, DType::F32.to_core()), shape, runs_along_inputs, 0)
        };
        let times = |input: &Operand, matrix: &StoredMatrix| {
            let operands = vec![from_burn(input.tensor.clone()), stored_operand(matrix)];
            run_all(&kernel(input, matrix.layout.shape, false), operands).remove(0)
        };
        let whole = times(&input, &matrix(0));
        assert!(whole == times(&input, &matrix(1)));

        let mut values = input.values.iter().copied();
        let row = Operand::laid_out(&[1, shape[0]], &[0, 1], GUARD, DType::F32, || {
            values.next().unwrap()
        });
        let tile = StoredMatrix { layout: matrix(0).layout.narrowed(7..50), ..matrix(0) };
        assert!(whole[7..50] == times(&row, &tile));
    }
}
