//! One layer's attention in one pass.

use std::ops::Range;

use burn::prelude::*;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn_offload_kernels::{AttentionOp, CachedAttentionOp, Op, Spec, VisibleKeys};

use super::visibility::{Block, Visibility};
use crate::launcher::{Call, float_type, unwrap, wrap};
use crate::{Rotation, rms_norm};

/// What [`KvCache::attend`](super::KvCache::attend) does with each head.
#[derive(Clone, Debug)]
pub struct Heads<'a, B: Backend> {
    size: usize,
    scale: f64,
    norms: Option<([Tensor<B, 1>; 2], f64)>,
    rotation: Option<&'a Rotation<B>>,
}

impl<'a, B: Backend> Heads<'a, B> {
    /// Heads of so many values, whose scores are divided by the square root of that.
    pub fn new(size: usize) -> Self {
        Self { size, scale: (size as f64).sqrt().recip(), norms: None, rotation: None }
    }

    /// Multiplies the scores by `scale` instead.
    #[must_use]
    pub fn with_scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Gives each head of the queries and of the keys an [`rms_norm`] first, with these two gains.
    #[must_use]
    pub fn with_norms(self, gains: [Tensor<B, 1>; 2], epsilon: f64) -> Self {
        Self { norms: Some((gains, epsilon)), ..self }
    }

    /// Rotates the queries and the keys, after any norms.
    #[must_use]
    pub fn with_rotation(self, rotation: &'a Rotation<B>) -> Self {
        Self { rotation: Some(rotation), ..self }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// The heads of the queries, and those of the keys. The kernels rely on what this checks.
    pub(super) fn count_in(&self, operands: &[Tensor<B, 2>; 3], tokens: usize) -> [usize; 2] {
        let (shapes, size) = (operands.each_ref().map(Tensor::dims), self.size);
        let [heads, kv_heads, _] = shapes.map(|[_, width]| width / size.max(1));
        let gains = self.norms.iter().flat_map(|(gains, _)| gains);
        assert!(
            shapes == [heads, kv_heads, kv_heads].map(|count| [tokens, count * size])
                && tokens * heads * size > 0
                && heads.is_multiple_of(kv_heads)
                && gains.clone().all(|gain| gain.dims() == [size])
                && self.rotation.is_none_or(|it| it.dims() == [tokens, size]),
            "queries, keys and values of {shapes:?}, their gains and their rotation must fit a pass \
             of {tokens} tokens with heads of {size}"
        );
        let mut dtypes = operands.iter().map(Tensor::dtype).chain(gains.map(Tensor::dtype));
        assert!(dtypes.all(|it| it == operands[0].dtype()), "attention's operands differ in type");
        [heads, kv_heads]
    }
}

pub(super) struct Pass<'a, B: Backend> {
    pub heads: Heads<'a, B>,
    /// The heads of the queries, and those of the keys.
    pub counts: [usize; 2],
    pub visibility: &'a Visibility<B>,
    /// The pass's first slot, and the first that the layer holds.
    pub start: usize,
    pub first: usize,
    pub score_bytes: usize,
    pub device: B::Device,
}

type Stored<B> = [Tensor<B, 3>; 2];

impl<B: Backend> Pass<'_, B> {
    pub fn run(&self, operands: [Tensor<B, 2>; 3], stored: Stored<B>) -> (Tensor<B, 2>, Stored<B>) {
        let call = |attends| Call::<B>::of(&self.device, || self.describe(&operands[0], attends));
        if let Some(call) = call(true) {
            return self.launch(call, operands, stored, Some(self.visibility.table(&self.device)));
        }
        let (queries, stored) = match call(false) {
            Some(call) => {
                let (queries, stored) = self.launch(call, operands, stored, None);
                (self.split(queries).swap_dims(0, 1), stored)
            }
            None => self.store(operands, stored),
        };
        let mixed = match Call::<B>::of(&self.device, || self.describe_causal(&queries)) {
            Some(call) => self.attend_causally(call, queries, &stored),
            None => self.attend_in_blocks(queries, &stored),
        };
        (mixed, stored)
    }

    fn describe(&self, queries: &Tensor<B, 2>, attends: bool) -> Option<Op> {
        let visible = attends.then(|| {
            let (slots, branch_start) = (self.visibility.slots(), self.visibility.branch_start());
            let (branch_start, scale) = (branch_start - slots.start, self.heads.scale);
            VisibleKeys { slots: self.within_layer(&slots), branch_start, scale }
        });
        Some(Op::CachedAttention(CachedAttentionOp {
            dtype: float_type(queries.dtype())?,
            tokens: queries.dims()[0],
            heads: self.counts[0],
            kv_heads: self.counts[1],
            head_size: self.heads.size,
            first_slot: self.start - self.first,
            norm_epsilon: self.heads.norms.as_ref().map(|(_, epsilon)| *epsilon),
            has_rotation: self.heads.rotation.is_some(),
            visible,
        }))
    }

    fn launch(
        &self,
        call: Call<B>,
        operands: [Tensor<B, 2>; 3],
        stored: Stored<B>,
        visibility: Option<Tensor<B, 2>>,
    ) -> (Tensor<B, 2>, Stored<B>) {
        let mut all = Vec::from(operands.map(unwrap));
        all.extend(stored.map(unwrap));
        all.extend(self.heads.norms.iter().flat_map(|(gains, _)| gains.clone().map(unwrap)));
        let rotation = self.heads.rotation.map(|it| it.table(&self.device));
        all.extend(rotation.into_iter().chain(visibility).map(unwrap));
        let [output, keys, values] = call.run(all);
        (wrap(output), [keys, values].map(wrap))
    }

    /// The portable form of `store_keys`. It gives the queries as `[heads, tokens, head_size]`.
    fn store(&self, operands: [Tensor<B, 2>; 3], stored: Stored<B>) -> (Tensor<B, 3>, Stored<B>) {
        let ([queries, keys, values], [old_keys, old_values]) =
            (operands.map(|it| self.split(it)), stored);
        let prepare = |heads: Tensor<B, 3>, index: usize| {
            let norms = self.heads.norms.iter();
            let normed =
                norms.fold(heads, |it, (gains, eps)| rms_norm(it, gains[index].clone(), *eps));
            self.heads.rotation.iter().fold(normed.swap_dims(0, 1), |it, turn| turn.apply(it))
        };
        let slots = self.within_layer(&(self.start..self.start + keys.dims()[0]));
        let place = [0..self.counts[1], slots];
        let keys = old_keys.slice_assign(place.clone(), prepare(keys, 1));
        (prepare(queries, 0), [keys, old_values.slice_assign(place, values.swap_dims(0, 1))])
    }

    /// The key heads count as a batch, in which all the query heads of a group share one.
    fn describe_causal(&self, queries: &Tensor<B, 3>) -> Option<Op> {
        self.visibility.is_causal().then_some(())?;
        let ([heads, tokens, size], kv_heads) = (queries.dims(), self.counts[1]);
        let dtype = float_type(queries.dtype())?;
        let keys = Spec { shape: [kv_heads, 1, self.visibility.slots().len(), size].into(), dtype };
        Some(Op::Attention(AttentionOp {
            query: Spec { shape: [kv_heads, heads / kv_heads, tokens, size].into(), dtype },
            key: keys.clone(),
            value: keys,
            bias: None,
            mask: None,
            scale: Some(self.heads.scale),
            softcap: None,
            is_causal: true,
        }))
    }

    fn attend_causally(
        &self,
        call: Call<B>,
        queries: Tensor<B, 3>,
        stored: &Stored<B>,
    ) -> Tensor<B, 2> {
        let ([heads, tokens, size], kv_heads) = (queries.dims(), self.counts[1]);
        let queries = queries.swap_dims(0, 1).reshape([tokens, kv_heads, heads / kv_heads, size]);
        let slots = self.within_layer(&self.visibility.slots());
        let seen = |it: Tensor<B, 3>| it.unsqueeze_dim::<4>(1).narrow(2, slots.start, slots.len());
        let [keys, values] = stored.clone().map(seen);
        let [mixed] = call.run([queries.permute([1, 2, 0, 3]), keys, values].map(unwrap).into());
        wrap::<B, 4>(mixed).permute([2, 0, 1, 3]).reshape([tokens, heads * size])
    }

    fn attend_in_blocks(&self, queries: Tensor<B, 3>, stored: &Stored<B>) -> Tensor<B, 2> {
        let ([heads, _, size], kv_heads) = (queries.dims(), self.counts[1]);
        // Attention in f32 writes its scores out twice, and in half precision it seldom does at all.
        let element_bytes = queries.dtype().size();
        let score_bytes = if element_bytes > 2 { 2 * element_bytes } else { element_bytes };
        // With an explicit scale, the plain backend skips minutes of tuning for flash kernels.
        let options =
            AttentionModuleOptions { scale: Some(self.heads.scale), ..Default::default() };
        let mix = |Block { tokens: own, slots, is_hidden }: &Block<B>| {
            let slots = self.within_layer(slots);
            let [keys, values] = stored.clone().map(|it| part(it, &slots).unsqueeze());
            // The query heads that share a key head count as one with more queries.
            let shape = [1, kv_heads, heads / kv_heads * own.len(), size];
            let queries = part(queries.clone(), own).reshape(shape);
            let mixed = attention(queries, keys, values, Some(is_hidden.clone()), None, options);
            mixed
                .reshape([heads, own.len(), size])
                .swap_dims(0, 1)
                .reshape([own.len(), heads * size])
        };
        let max_scores = self.score_bytes / (heads * score_bytes);
        match self.visibility.blocks(max_scores, [kv_heads, heads / kv_heads], &self.device) {
            [only] => mix(only),
            blocks => Tensor::cat(blocks.iter().map(mix).collect(), 0),
        }
    }

    /// As `[tokens, heads, head_size]`.
    fn split(&self, joined: Tensor<B, 2>) -> Tensor<B, 3> {
        let [tokens, width] = joined.dims();
        joined.reshape([tokens, width / self.heads.size, self.heads.size])
    }

    fn within_layer(&self, slots: &Range<usize>) -> Range<usize> {
        slots.start - self.first..slots.end - self.first
    }
}

/// A range of the second axis. All of it needs no op.
fn part<B: Backend>(tensor: Tensor<B, 3>, range: &Range<usize>) -> Tensor<B, 3> {
    if range.len() == tensor.dims()[1] {
        tensor
    } else {
        tensor.narrow(1, range.start, range.len())
    }
}
