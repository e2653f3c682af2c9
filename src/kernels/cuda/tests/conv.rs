use burn_backend::ops::ConvOptions;

use super::*;

#[test]
#[ignore = "needs a CUDA card"]
fn convolutions_are_right() {
    for seed in 0..cases(60) {
        let random = &mut Random(seed);
        let dtype = random.pick(&[DType::BF16, DType::F16]);
        let (batch, channels, filters) =
            (1 + random.below(2), random.length(140).max(16), random.length(140));
        let [taps, stride, padding, dilation] =
            [&[1, 2, 3, 3][..], &[1, 1, 2], &[0, 1, 1, 3], &[1, 1, 2]]
                .map(|choices| [(); 2].map(|()| random.pick(choices)));
        let [height, width] =
            [0, 1].map(|axis| dilation[axis] * (taps[axis] - 1) + 1 + random.below(12));
        let [input, weight] = [[batch, height, width], [filters, taps[0], taps[1]]].map(|it| {
            let shape = [it[0], channels, it[1], it[2]];
            // With the channels innermost, an operand is read where it lies.
            let pitch = channels.next_multiple_of(8);
            let strides = [it[1] * it[2] * pitch, 1, it[2] * pitch, pitch];
            match random.below(2) {
                0 => Operand::laid_out(&shape, &strides, GUARD, dtype, || random.value()),
                _ => Operand::random(random, &shape, dtype, Random::value),
            }
        });
        let bias = Some(Operand::random(random, &[filters], dtype, Random::value))
            .filter(|_| seed % 2 == 0);
        let options = ConvOptions::new(stride, padding, dilation, 1);
        let bias_tensor = bias.as_ref().map(|it| &it.tensor);
        let kernel = kernel_for(
            this_card(),
            describe::conv2d([&input.tensor, &weight.tensor], bias_tensor, &options),
        );

        let [_, _, rows, columns] = new_outputs(&kernel)[0].0.shape.to_burn().dims();
        let element = |index: usize| {
            let (plane, pixel) =
                (index / (rows * columns), [index / columns % rows, index % columns]);
            let (image, filter) = (plane / filters, plane % filters);
            let term = |index: usize| {
                let (channel, tap) =
                    (index / (taps[0] * taps[1]), [index / taps[1] % taps[0], index % taps[1]]);
                let [y, x] = [0, 1].map(|axis| {
                    (pixel[axis] * stride[axis] + tap[axis] * dilation[axis])
                        .wrapping_sub(padding[axis])
                });
                (y < height && x < width).then(|| {
                    input.values[((image * channels + channel) * height + y) * width + x]
                        * weight.values[filter * channels * taps[0] * taps[1] + index]
                })
            };
            let terms = (0..channels * taps[0] * taps[1]).filter_map(term);
            let terms = terms.chain(bias.iter().map(|bias| bias.values[filter]));
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
        };
        let expected: Vec<_> = (0..batch * filters * rows * columns).map(element).collect();
        let found = run(&kernel, &Vec::from_iter([&input, &weight].into_iter().chain(&bias)));
        assert_close(&found, &expected, dtype, linear::SLACK, &format!("seed {seed}"));
    }
}
