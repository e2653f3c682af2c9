use std::array::from_fn;

use burn_backend::ops::ConvOptions;

use super::*;

#[test]
#[ignore = "needs a CUDA card"]
fn convolutions_are_right() {
    (0..cases(60)).for_each(|seed| check::<2>(seed, 12));
}

#[test]
#[ignore = "needs a CUDA card"]
fn convolutions_in_three_axes_are_right() {
    (0..cases(40)).for_each(|seed| check::<3>(seed, 4));
}

/// The place of the `index`th element in a block of these `lengths`.
fn place<const AXES: usize>(index: usize, lengths: [usize; AXES]) -> [usize; AXES] {
    from_fn(|axis| index / lengths[axis + 1..].iter().product::<usize>() % lengths[axis])
}

fn check<const AXES: usize>(seed: u64, longest: usize) {
    let random = &mut Random(seed);
    let dtype = random.pick(&[DType::BF16, DType::F16]);
    let (batch, channels, filters) =
        (1 + random.below(2), random.length(140).max(16), random.length(140));
    let [taps, stride, padding, dilation] =
        [&[1, 2, 3, 3][..], &[1, 1, 2], &[0, 1, 1, 3], &[1, 1, 2]]
            .map(|choices| [(); AXES].map(|()| random.pick(choices)));
    let lengths = from_fn(|axis| dilation[axis] * (taps[axis] - 1) + 1 + random.below(longest));
    let [input, weight] = [(batch, lengths), (filters, taps)].map(|(outer, lengths)| {
        let shape = [&[outer, channels][..], &lengths].concat();
        // With the channels innermost, an operand is read where it lies.
        let stride =
            |axis| channels.next_multiple_of(8) * lengths[axis..].iter().product::<usize>();
        let strides = Vec::from_iter([stride(0), 1].into_iter().chain((1..=AXES).map(stride)));
        match random.below(2) {
            0 => Operand::laid_out(&shape, &strides, GUARD, dtype, || random.value()),
            _ => Operand::random(random, &shape, dtype, Random::value),
        }
    });
    let bias = Some(Operand::random(random, &[filters], dtype, Random::value))
        .filter(|_| seed.is_multiple_of(2));
    let options = ConvOptions::new(stride, padding, dilation, 1);
    let bias_tensor = bias.as_ref().map(|it| &it.tensor);
    let op = describe::conv([&input.tensor, &weight.tensor], bias_tensor, &options);
    let kernel = kernel_for(this_card(), op);

    let outputs: [usize; AXES] = new_outputs(&kernel)[0].0.shape[2..].try_into().unwrap();
    let [pixels, tap_count, plane] =
        [outputs, taps, lengths].map(|it| it.iter().product::<usize>());
    let element = |index: usize| {
        let (pixel, image, filter) =
            (place(index, outputs), index / pixels / filters, index / pixels % filters);
        let term = |index: usize| {
            let (tap, mut at) = (place(index, taps), 0);
            for axis in 0..AXES {
                let padded = pixel[axis] * stride[axis] + tap[axis] * dilation[axis];
                let inside = padded.checked_sub(padding[axis]).filter(|&it| it < lengths[axis])?;
                at = at * lengths[axis] + inside;
            }
            let value = input.values[(image * channels + index / tap_count) * plane + at];
            Some(value * weight.values[filter * channels * tap_count + index])
        };
        let terms = (0..channels * tap_count).filter_map(term);
        let terms = terms.chain(bias.iter().map(|bias| bias.values[filter]));
        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
    };
    let expected: Vec<_> = (0..batch * filters * pixels).map(element).collect();
    let found = run(&kernel, &Vec::from_iter([&input, &weight].into_iter().chain(&bias)));
    assert_close(&found, &expected, dtype, linear::SLACK, &format!("seed {seed}"));
}
