//! Attention and rotary embeddings, as the transformers here share them.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;

const ROTARY_BASE: f64 = 10_000.0;

/// Passes the default scale explicitly. The plain backend then skips minutes of tuning for flash
/// kernels, which compute in f16 whatever they are given.
pub(crate) fn options(head_size: usize) -> AttentionModuleOptions {
    AttentionModuleOptions { scale: Some((head_size as f64).sqrt().recip()), ..Default::default() }
}

/// Takes queries, keys and values as `[tokens, heads, head]`, and gives `[tokens, heads × head]`.
pub(crate) fn attend<B: Backend>(operands: [Tensor<B, 3>; 3]) -> Tensor<B, 2> {
    let options = options(operands[0].dims()[2]);
    attend_with(operands, None, options)
}

/// `bias` is added to the scores, and is `[1, heads, tokens, tokens]`.
pub(crate) fn attend_with<B: Backend>(
    operands: [Tensor<B, 3>; 3],
    bias: Option<Tensor<B, 4>>,
    options: AttentionModuleOptions,
) -> Tensor<B, 2> {
    let [tokens, heads, head] = operands[0].dims();
    let [queries, keys, values] = operands.map(|it| it.unsqueeze::<4>().swap_dims(1, 2));
    let mixed = attention(queries, keys, values, None, bias, options);
    mixed.swap_dims(1, 2).reshape([tokens, heads * head])
}

/// The rotation of each pair of a head's values, for each token.
#[derive(Clone, Debug)]
pub struct Rotary<B: Backend> {
    /// `[tokens, 1, head]`, in f32. A pair's first sine is negated.
    cosines: Tensor<B, 3>,
    sines: Tensor<B, 3>,
    /// The other value of each pair.
    partners: Tensor<B, 1, Int>,
}

impl<B: Backend> Rotary<B> {
    /// Each token has a frame, a row and a column, which turn `parts` of a head's values each.
    pub(crate) fn over(
        places: impl Iterator<Item = [usize; 3]>,
        parts: [usize; 3],
        device: &B::Device,
    ) -> Self {
        let frequencies = parts.map(|size| {
            Vec::from_iter(
                (0..size).step_by(2).map(|it| ROTARY_BASE.powf(-(it as f64) / size as f64)),
            )
        });
        let (mut cosines, mut sines) = (Vec::new(), Vec::new());
        for (place, frequencies) in places.flat_map(|it| it.into_iter().zip(&frequencies)) {
            for (sine, cosine) in frequencies.iter().map(|it| (place as f64 * it).sin_cos()) {
                cosines.extend([cosine as f32; 2]);
                sines.extend([-sine as f32, sine as f32]);
            }
        }
        let head: usize = parts.iter().sum();
        let [cosines, sines] = [cosines, sines].map(|values| {
            let shape = [values.len() / head, 1, head];
            Tensor::from_data(TensorData::new(values, shape), (device, DType::F32))
        });
        let partners = TensorData::new((0..head as i32).map(|index| index ^ 1).collect(), [head]);
        Self { cosines, sines, partners: Tensor::from_data(partners, device) }
    }

    /// Takes and gives `[tokens, heads, head]`.
    pub(crate) fn rotate(&self, x: Tensor<B, 3>) -> Tensor<B, 3> {
        let (dtype, partners) = (x.dtype(), x.clone().select(2, self.partners.clone()));
        let turned = partners.cast(DType::F32) * self.sines.clone();
        (x.cast(DType::F32) * self.cosines.clone() + turned).cast(dtype)
    }
}
