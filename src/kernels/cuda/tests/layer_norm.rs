use super::*;

pub(super) const EPSILON: f64 = 1e-5;
pub(super) const SLACK: f64 = 2e-5;

pub(super) fn normalised(row: &[f64], gain: &[f64], bias: Option<&[f64]>) -> Vec<(f64, f64)> {
    let mean = row.iter().sum::<f64>() / row.len() as f64;
    let variance = row.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / row.len() as f64;
    let factor = (variance + EPSILON).sqrt().recip();
    let element = |(index, x): (usize, &f64)| {
        let value = (x - mean) * factor * gain[index] + bias.map_or(0.0, |bias| bias[index]);
        (value, 1.0 + mean.abs() * factor)
    };
    row.iter().enumerate().map(element).collect()
}

#[test]
#[ignore = "needs a CUDA card"]
fn layer_norms_are_right() {
    for seed in 0..cases(40) {
        let random = &mut Random(seed);
        let (dtype, width) =
            (random.pick(&[DType::BF16, DType::F16]), random.pick(&[8, 136, 1032, 5120, 32_768]));
        // Squares of these are beyond f16.
        let (shape, centre) =
            ([1 + random.below(2), 1 + random.below(5), width], 3000.0 * random.value());
        let input = Operand::random(random, &shape, dtype, |it| centre + 1000.0 * it.value());
        let [gain, bias] =
            [(); 2].map(|()| Operand::random(random, &[width], dtype, Random::value));
        let bias = Some(&bias).filter(|_| seed % 2 == 0);

        let expected = input
            .values
            .chunks(width)
            .flat_map(|row| normalised(row, &gain.values, bias.map(|it| &it.values[..])));
        let kernel = kernel_for(
            this_card(),
            describe::layer_norm([&input.tensor, &gain.tensor], bias.map(|it| &it.tensor), EPSILON),
        );
        let found = run(&kernel, &Vec::from_iter([&input, &gain].into_iter().chain(bias)));
        assert_close(&found, &Vec::from_iter(expected), dtype, SLACK, &format!("seed {seed}"));
    }
}
