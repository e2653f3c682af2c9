//! The rotary embedding of diffusion transformers.

use super::*;
use crate::ops::PairRotation;

/// Makes two calls, one of them with a norm, on the last tokens of a longer rotation.
pub(crate) fn check_pair_rotation<B: Backend>([tokens, heads, size]: [usize; 3], dtype: DType) {
    const EPSILON: f64 = 0.01;
    let angles = Vec::from_iter(noise(1, (3 + tokens) * size / 2).iter().map(|it| 40.0 * it));
    let rotation = PairRotation::<B>::new(angles.iter().copied(), size, &Default::default());
    let (rotation, angles) = (rotation.of_tokens(3..3 + tokens), &angles[3 * size / 2..]);
    let (values, gain) = (noise(2, tokens * heads * size), noise(3, size));
    for has_norm in [false, true] {
        let turned = |(index, head): (usize, &[f64])| {
            let factor = (dot(head, head) / size as f64 + EPSILON).sqrt().recip();
            let x = |at: usize| if has_norm { head[at] * factor * gain[at] } else { head[at] };
            let pair = |at: usize| {
                let (sine, cosine) = angles[(index / heads * size + at) / 2].sin_cos();
                [x(at) * cosine - x(at + 1) * sine, x(at + 1) * cosine + x(at) * sine]
            };
            (0..size).step_by(2).flat_map(pair).collect()
        };
        let expected = Vec::from_iter(values.chunks(size).enumerate().map(turned));
        let x = tensor(&values, [tokens, heads * size], dtype);
        let found = match has_norm {
            true => rotation.apply_normed(x, tensor(&gain, [size], dtype), EPSILON),
            false => rotation.apply(x),
        };
        let found = Vec::from_iter(found.into_data().iter::<f64>());
        assert_rows_close(&found, &expected, dtype, &format!("heads of {size}"));
    }
}

#[test]
fn pairs_are_turned_with_a_norm_and_without() {
    check_pair_rotation::<Flex>([5, 3, 6], DType::F32);
    check_pair_rotation::<Flex>([1, 1, 2], DType::F32);
}
