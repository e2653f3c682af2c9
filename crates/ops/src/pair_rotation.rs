//! The rotary embedding of diffusion transformers.

use std::ops::Range;

use burn::prelude::*;
use burn::tensor::DType;
use burn_offload_kernels::{Op, RotatePairsOp};

use crate::launcher::{Call, spec, unwrap, wrap};
use crate::rms_norm;

/// A rotary embedding that turns each pair of adjacent values in a head, as in FLUX and Wan.
#[derive(Clone, Debug)]
pub struct PairRotation<B: Backend> {
    /// For each token, the cosine and the sine of each pair, in f32.
    table: Tensor<B, 2>,
}

impl<B: Backend> PairRotation<B> {
    /// Takes each token's angles in radians, one for each pair of a head.
    ///
    /// # Panics
    ///
    /// If `head_size` is zero or odd, or the last token lacks some of its angles.
    pub fn new(
        angles: impl IntoIterator<Item = f64>,
        head_size: usize,
        device: &B::Device,
    ) -> Self {
        let waves = angles.into_iter().flat_map(|it| [it.cos() as f32, it.sin() as f32]);
        let waves = Vec::from_iter(waves);
        assert!(
            head_size > 0 && head_size.is_multiple_of(2) && waves.len().is_multiple_of(head_size),
            "{} angles do not make whole heads of {head_size} values",
            waves.len() / 2
        );
        let shape = [waves.len() / head_size, head_size];
        Self { table: Tensor::from_data(TensorData::new(waves, shape), (device, DType::F32)) }
    }

    /// The rotation of only these tokens.
    pub fn of_tokens(&self, tokens: Range<usize>) -> Self {
        Self { table: self.table.clone().slice_dim(0, tokens) }
    }

    /// Takes and gives `[tokens, heads × head_size]`.
    pub fn apply(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        self.run(x, None)
    }

    /// The same, after an [`rms_norm`] of each head.
    pub fn apply_normed(&self, x: Tensor<B, 2>, gain: Tensor<B, 1>, epsilon: f64) -> Tensor<B, 2> {
        self.run(x, Some((gain, epsilon)))
    }

    fn run(&self, x: Tensor<B, 2>, norm: Option<(Tensor<B, 1>, f64)>) -> Tensor<B, 2> {
        let ([tokens, head_size], [rows, width]) = (self.table.dims(), x.dims());
        assert!(
            rows == tokens && width.is_multiple_of(head_size),
            "a rotation of {tokens} tokens with heads of {head_size} does not fit [{rows}, {width}]"
        );
        let op = || {
            let suits =
                |gain: &Tensor<B, 1>| (gain.dims(), gain.dtype()) == ([head_size], x.dtype());
            norm.iter().all(|(gain, _)| suits(gain)).then_some(())?;
            let norm_epsilon = norm.as_ref().map(|it| it.1);
            Some(Op::RotatePairs(RotatePairsOp { input: spec(&x)?, head_size, norm_epsilon }))
        };
        if let Some(call) = Call::<B>::of(&x.device(), op) {
            let operands = [x, self.table.clone()].map(unwrap).into_iter();
            let [turned] = call.run(operands.chain(norm.map(|it| unwrap(it.0))).collect());
            return wrap(turned);
        }

        let (dtype, heads) = (x.dtype(), x.reshape([tokens, width / head_size, head_size]));
        let heads = norm.into_iter().fold(heads, |x, (gain, epsilon)| rms_norm(x, gain, epsilon));
        let split = |pairs: Tensor<B, 4>| [0, 1].map(|it| pairs.clone().narrow(3, it, 1));
        let pairs = [tokens as i32, -1, head_size as i32 / 2, 2];
        let [first, second] = split(heads.cast(DType::F32).reshape(pairs));
        let [cosines, sines] = split(self.table.clone().reshape(pairs));
        let turned = vec![
            (first.clone() * cosines.clone() - second.clone() * sines.clone()).cast(dtype),
            (second * cosines + first * sines).cast(dtype),
        ];
        Tensor::cat(turned, 3).reshape([tokens, width])
    }
}
