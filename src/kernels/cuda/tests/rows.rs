//! The kernels that work along a row: RMS norms and gates.

use burn_offload_kernels::{Activation, Norm, RmsNormOp};

use super::*;
use crate::convert::ToCore;
use crate::tests::explicit::{ACTIVATIONS, gate_of};

fn spec(operand: &Operand) -> Spec {
    Spec { shape: operand.tensor.shape().to_core(), dtype: operand.tensor.dtype.to_core() }
}

#[test]
#[ignore = "needs a CUDA card"]
fn rms_norms_are_right() {
    const EPSILON: f64 = 1e-5;
    for seed in 0..cases(30) {
        let random = &mut Random(seed);
        let (dtype, most) = (random.pick(&FLOATS), random.pick(&[300, 9000]));
        let shape = [1 + random.below(2), 1 + random.below(11), random.length(most).max(2)];
        // Squares of these are beyond f16.
        let [input, addend] =
            [(); 2].map(|()| Operand::random(random, &shape, dtype, |it| 900.0 * it.value()));
        let gain = Operand::random(random, &shape[2..], dtype, Random::value);
        let addend = Some(&addend).filter(|_| seed % 2 == 0);

        let adds_one = seed % 3 == 0;
        let op = RmsNormOp {
            input: spec(&input),
            gain: spec(&gain),
            addend: addend.map(spec),
            norm: Norm { epsilon: EPSILON, adds_one },
        };
        let operands =
            [&input, &gain].into_iter().chain(addend).map(|it| from_burn(it.tensor.clone()));
        let found = run_all(&kernel_for(this_card(), Op::RmsNorm(op)), operands.collect());
        let case = format!("seed {seed}");
        if let Some(addend) = addend {
            let sums =
                input.values.iter().zip(&addend.values).map(|(a, b)| (a + b, a.abs() + b.abs()));
            assert_close(&found[1], &Vec::from_iter(sums), dtype, 1e-7, &case);
        }
        let normed = found.get(1).unwrap_or(&input.values).chunks(shape[2]).flat_map(|row| {
            let mean = row.iter().map(|it| it * it).sum::<f64>() / row.len() as f64;
            row.iter().zip(&gain.values).map(move |(x, gain)| {
                (x * (gain + f64::from(adds_one)) / (mean + EPSILON).sqrt(), 1.0)
            })
        });
        assert_close(&found[0], &Vec::from_iter(normed), dtype, 2e-6, &case);
    }
}

#[test]
#[ignore = "needs a CUDA card"]
fn gates_are_right() {
    for seed in 0..cases(20) {
        let random = &mut Random(seed);
        let (dtype, shape) =
            (random.pick(&FLOATS), [1 + random.below(5), random.length(3000).max(2)]);
        let size = random.pick(&[4.0, 120.0]);
        let [gate, up] =
            [(); 2].map(|()| Operand::random(random, &shape, dtype, |it| size * it.value()));
        let activation = ACTIVATIONS[seed as usize % ACTIVATIONS.len()];
        let gated = gate.values.iter().zip(&up.values).map(|(a, b)| gate_of(activation, *a, *b));
        let found = run(&kernel_for(this_card(), Op::Gate(spec(&gate), activation)), &[&gate, &up]);
        assert_close(
            &found,
            &Vec::from_iter(gated.map(|it| (it, it.abs()))),
            dtype,
            // An error in the exponent grows with it, and GELU's is a cube.
            if activation == Activation::Silu { 2e-6 } else { 3e-5 },
            &format!("seed {seed}"),
        );
    }
}
