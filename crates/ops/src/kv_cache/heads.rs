//! The settings of one layer's attention.

use burn::prelude::*;

use crate::{Gain, Rotation};

/// What [`KvCache::attend`](super::KvCache::attend) does with each head.
#[derive(Clone, Debug)]
pub struct Heads<'a, B: Backend> {
    pub(super) size: usize,
    pub(super) scale: f64,
    pub(super) norms: Option<([Gain<B>; 2], f64)>,
    pub(super) value_epsilon: Option<f64>,
    pub(super) rotation: Option<&'a Rotation<B>>,
    pub(super) sinks: Option<Tensor<B, 1>>,
}

impl<'a, B: Backend> Heads<'a, B> {
    /// Heads of so many values, whose scores are divided by the square root of that.
    pub fn new(size: usize) -> Self {
        let (norms, value_epsilon, rotation, sinks) = Default::default();
        Self { size, scale: (size as f64).sqrt().recip(), norms, value_epsilon, rotation, sinks }
    }

    /// Multiplies the scores by `scale` instead.
    #[must_use]
    pub fn with_scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Gives each head of the queries and of the keys an [`rms_norm`](crate::rms_norm) first, with
    /// these two gains.
    #[must_use]
    pub fn with_norms(self, gains: [impl Into<Gain<B>>; 2], epsilon: f64) -> Self {
        Self { norms: Some((gains.map(Into::into), epsilon)), ..self }
    }

    /// Gives each head of the values an RMS norm with no gain.
    #[must_use]
    pub fn with_value_norm(self, epsilon: f64) -> Self {
        Self { value_epsilon: Some(epsilon), ..self }
    }

    /// Adds one more score to the softmax of each query head, which has no value.
    #[must_use]
    pub fn with_sinks(self, sinks: Tensor<B, 1>) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Rotates the queries and the keys, after any norms.
    #[must_use]
    pub fn with_rotation(self, rotation: &'a Rotation<B>) -> Self {
        Self { rotation: Some(rotation), ..self }
    }

    /// The heads of the queries, and those of the keys. The kernels rely on what this checks.
    pub(super) fn count_in(&self, operands: [&Tensor<B, 2>; 3], tokens: usize) -> [usize; 2] {
        let (shapes, size) = (operands.map(Tensor::dims), self.size);
        let [heads, kv_heads, _] = shapes.map(|[_, width]| width / size.max(1));
        let gains = self.norms.iter().flat_map(|(gains, _)| gains);
        let weights = gains.clone().map(|it| &it.weight);
        assert!(
            shapes == [heads, kv_heads, kv_heads].map(|count| [tokens, count * size])
                && tokens * heads * size > 0
                && heads.is_multiple_of(kv_heads)
                && weights.clone().all(|gain| gain.dims() == [size])
                && self.sinks.iter().all(|it| it.dims() == [heads])
                && self.rotation.is_none_or(|it| it.dims()[0] == tokens && it.dims()[1] <= size),
            "queries, keys and values of {shapes:?}, their gains and their rotation must fit a pass \
             of {tokens} tokens with heads of {size}"
        );
        let is_of_one_kind =
            |([first, second], _): &([Gain<B>; 2], _)| first.adds_one == second.adds_one;
        assert!(self.norms.iter().all(is_of_one_kind), "only one of the two gains adds one");
        let weights = weights.chain(&self.sinks).map(Tensor::dtype);
        let mut dtypes = operands.into_iter().map(Tensor::dtype).chain(weights);
        assert!(dtypes.all(|it| it == operands[0].dtype()), "attention's operands differ in type");
        [heads, kv_heads]
    }
}
