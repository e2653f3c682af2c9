//! Attention with no cache.

use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{Bool, Tensor, module};
use burn_offload_kernels::{AttentionOp, Op, Spec};

use super::launcher::{Call, optional_spec, spec, unwrap, wrap};
use crate::convert::to_core;

/// Burn's `attention`. Where a kernel covers it, it needs no tuning and writes no scores out.
pub fn attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Tensor<4> {
    let op = || {
        let AttentionModuleOptions { scale, softcap, is_causal } = options;
        let mask = match &mask {
            Some(it) => Some(Spec { shape: it.dims().into(), dtype: to_core(it.dtype())? }),
            None => None,
        };
        Some(Op::Attention(AttentionOp {
            query: spec(&query)?,
            key: spec(&key)?,
            value: spec(&value)?,
            bias: optional_spec(&bias)?,
            has_sinks: false,
            mask,
            scale,
            softcap,
            is_causal,
            window: None,
        }))
    };
    let Some(call) = Call::of(&query.device(), op) else {
        return module::attention(query, key, value, mask, bias, options);
    };
    let floats = [query, key, value].into_iter().chain(bias).map(unwrap);
    let mask = mask.map(|it| it.without_autodiff().into_dispatch());
    let [mixed] = call.run(floats.chain(mask).collect());
    wrap(mixed)
}
