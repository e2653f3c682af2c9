//! One layer's attention in one pass.

use std::ops::Range;

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::softmax;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn_offload_kernels::{AttentionOp, CachedAttentionOp, Norm, Op, Spec, VisibleKeys};

use super::Heads;
use super::visibility::{Block, Visibility};
use crate::launcher::{Call, FloatTensor, float_type, is_flex, unwrap, wrap};
use crate::layers::normalized;
use crate::rms_norm;

/// The most tokens that attend together on Flex, Burn's CPU backend. A small block's scores stay in
/// the processor's cache, and it computes none for the keys that come after it.
const MAX_FLEX_BLOCK: usize = 128;

pub(super) struct Pass<'a, B: Backend> {
    pub heads: Heads<'a, B>,
    /// The heads of the queries, and those of the keys.
    pub counts: [usize; 2],
    pub visibility: &'a Visibility<B>,
    /// The pass's first slot. Without it, the layer has the pass's keys and values already.
    pub start: Option<usize>,
    /// The first slot that the layer holds.
    pub first: usize,
    pub score_bytes: usize,
    pub device: B::Device,
}

type Stored<B> = [Tensor<B, 3>; 2];

impl<B: Backend> Pass<'_, B> {
    pub fn run(&self, operands: [Tensor<B, 2>; 3], stored: Stored<B>) -> (Tensor<B, 2>, Stored<B>) {
        let call = |attends| Call::<B>::of(&self.device, || self.describe(&operands[0], attends));
        if let Some(call) = call(true) {
            let sinks = self.heads.sinks.clone().map(unwrap);
            let rest = [unwrap(self.visibility.table(&self.device))].into_iter().chain(sinks);
            return self.launch(call, operands, stored, rest);
        }
        let (queries, stored) = match call(false) {
            Some(call) => {
                let (queries, stored) = self.launch(call, operands, stored, []);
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
            let has_sinks = self.heads.sinks.is_some();
            VisibleKeys { slots: self.within_layer(&slots), branch_start, scale, has_sinks }
        });
        Some(Op::CachedAttention(CachedAttentionOp {
            dtype: float_type(queries.dtype())?,
            tokens: queries.dims()[0],
            heads: self.counts[0],
            kv_heads: self.counts[1],
            head_size: self.heads.size,
            first_slot: self.start.map(|start| start - self.first),
            norm: (self.heads.norms.as_ref())
                .map(|([gain, _], epsilon)| Norm { epsilon: *epsilon, adds_one: gain.adds_one }),
            value_epsilon: self.heads.value_epsilon,
            has_rotation: self.heads.rotation.is_some(),
            visible,
        }))
    }

    fn launch(
        &self,
        call: Call<B>,
        operands: [Tensor<B, 2>; 3],
        stored: Stored<B>,
        rest: impl IntoIterator<Item = FloatTensor<B>>,
    ) -> (Tensor<B, 2>, Stored<B>) {
        let mut all = Vec::from(operands.map(unwrap));
        all.extend(stored.map(unwrap));
        let gains = self.heads.norms.iter().flat_map(|(gains, _)| gains);
        all.extend(gains.map(|it| unwrap(it.weight.clone())));
        all.extend(self.heads.rotation.map(|it| unwrap(it.table(&self.device))));
        all.extend(rest);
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
        let Some(start) = self.start else { return (prepare(queries, 0), [old_keys, old_values]) };
        let slots = self.within_layer(&(start..start + keys.dims()[0]));
        let values = self.heads.value_epsilon.into_iter().fold(values, normalized);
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
            has_sinks: self.heads.sinks.is_some(),
            mask: None,
            scale: Some(self.heads.scale),
            softcap: None,
            is_causal: true,
            window: self.visibility.window(),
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
        let operands = [queries.permute([1, 2, 0, 3]), keys, values].map(unwrap).into_iter();
        let [mixed] = call.run(operands.chain(self.heads.sinks.clone().map(unwrap)).collect());
        wrap::<B, 4>(mixed).permute([2, 0, 1, 3]).reshape([tokens, heads * size])
    }

    fn attend_in_blocks(&self, queries: Tensor<B, 3>, stored: &Stored<B>) -> Tensor<B, 2> {
        let ([heads, _, size], kv_heads) = (queries.dims(), self.counts[1]);
        // Attention in f32 writes its scores out twice, and in half precision it seldom does at all.
        let element_bytes = queries.dtype().size();
        let score_bytes = match self.heads.sinks {
            Some(_) => 4 * DType::F32.size(),
            None if element_bytes > 2 => 2 * element_bytes,
            None => element_bytes,
        };
        // With an explicit scale, the plain backend skips minutes of tuning for flash kernels.
        let options =
            AttentionModuleOptions { scale: Some(self.heads.scale), ..Default::default() };
        // Flex's attention copies all the keys and uses one core. Its matmuls do neither.
        let is_f32_on_flex = queries.dtype() == DType::F32 && is_flex::<B>(&self.device);
        let mix = |Block { tokens: own, slots, is_hidden }: &Block<B>| {
            let slots = self.within_layer(slots);
            // The batch axis comes first, as Flex copies a slice to reshape it.
            let [keys, values] = stored.clone().map(|it| part(it.unsqueeze(), &slots));
            // The query heads that share a key head count as one with more queries.
            let shape = [1, kv_heads, heads / kv_heads * own.len(), size];
            let queries = part(queries.clone(), own).reshape(shape);
            let mixed = match is_f32_on_flex || self.heads.sinks.is_some() {
                true => self.attend_with_matmuls([queries, keys, values], is_hidden),
                false => attention(queries, keys, values, Some(is_hidden.clone()), None, options),
            };
            mixed
                .reshape([heads, own.len(), size])
                .swap_dims(0, 1)
                .reshape([own.len(), heads * size])
        };
        let max_scores = self.score_bytes / (heads * score_bytes);
        let max_tokens = if is_f32_on_flex { MAX_FLEX_BLOCK } else { usize::MAX };
        let groups = [kv_heads, heads / kv_heads];
        match self.visibility.blocks(max_tokens, max_scores, groups, &self.device) {
            [only] => mix(only),
            blocks => Tensor::cat(blocks.iter().map(mix).collect(), 0),
        }
    }

    /// Attention with its scores written out, which unlike Burn's op can add sinks. Each key head has
    /// the queries of its heads, head by head.
    fn attend_with_matmuls(
        &self,
        [queries, keys, values]: [Tensor<B, 4>; 3],
        is_hidden: &Tensor<B, 4, Bool>,
    ) -> Tensor<B, 4> {
        let ([_, kv_heads, rows, count], heads) = (is_hidden.dims(), self.counts[0]);
        let scores = (queries * self.heads.scale).matmul(keys.transpose()).cast(DType::F32);
        let scores = scores.mask_fill(is_hidden.clone(), f32::NEG_INFINITY);
        let Some(sinks) = self.heads.sinks.clone() else {
            return softmax(scores, 3).cast(values.dtype()).matmul(values);
        };
        let sinks =
            sinks.cast(DType::F32).unsqueeze_dim::<2>(1).repeat_dim(1, rows * kv_heads / heads);
        let scores = Tensor::cat(vec![scores, sinks.reshape([1, kv_heads, rows, 1])], 3);
        softmax(scores, 3).narrow(3, 0, count).cast(values.dtype()).matmul(values)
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

/// A range of the last axis but one. All of it needs no op.
fn part<B: Backend, const D: usize>(tensor: Tensor<B, D>, range: &Range<usize>) -> Tensor<B, D> {
    if range.len() == tensor.dims()[D - 2] {
        tensor
    } else {
        tensor.narrow(D - 2, range.start, range.len())
    }
}
