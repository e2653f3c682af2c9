//! Burn's ops, in the terms that a kernel is chosen by.

use burn_backend::TensorMetadata;
use burn_backend::ops::{AttentionModuleOptions, ConvOptions};
use burn_offload_kernels::{AttentionOp, ConvOp, LayerNormOp, LinearOp, LoraFactors, Op, Spec};

use crate::convert::ToCore;

fn spec(tensor: &impl TensorMetadata) -> Spec {
    Spec { shape: tensor.shape().to_core(), dtype: tensor.dtype().to_core() }
}

/// Also describes a matmul whose right operand is one matrix.
pub(crate) fn linear<T: TensorMetadata>(operands: [&T; 2], bias: Option<&T>) -> Op {
    let [input, weight] = operands.map(spec);
    Op::Linear(LinearOp { input, weight, lora: None, bias: bias.map(spec) })
}

pub(crate) fn adapted_linear<T: TensorMetadata>(
    operands: [&T; 4],
    bias: Option<&T>,
    scale: f64,
) -> Op {
    let [input, weight, down, up] = operands.map(spec);
    let lora = Some(LoraFactors { down, up, scale });
    Op::Linear(LinearOp { input, weight, lora, bias: bias.map(spec) })
}

pub(crate) fn attention<T: TensorMetadata>(
    operands: [&T; 3],
    mask: Option<&impl TensorMetadata>,
    bias: Option<&T>,
    &AttentionModuleOptions { scale, softcap, is_causal }: &AttentionModuleOptions,
) -> Op {
    let ([query, key, value], mask, bias) = (operands.map(spec), mask.map(spec), bias.map(spec));
    let (has_sinks, window) = (false, None);
    Op::Attention(AttentionOp {
        query,
        key,
        value,
        bias,
        has_sinks,
        mask,
        scale,
        softcap,
        is_causal,
        window,
    })
}

pub(crate) fn layer_norm<T: TensorMetadata>(
    operands: [&T; 2],
    bias: Option<&T>,
    epsilon: f64,
) -> Op {
    let [input, gain] = operands.map(spec);
    Op::LayerNorm(LayerNormOp { input, gain, bias: bias.map(spec), epsilon })
}

pub(crate) fn conv<T: TensorMetadata, const AXES: usize>(
    operands: [&T; 2],
    bias: Option<&T>,
    &ConvOptions { stride, padding, dilation, groups }: &ConvOptions<AXES>,
) -> Op {
    let [input, weight] = operands.map(spec);
    let [stride, padding, dilation] = [stride, padding, dilation].map(Vec::from);
    Op::Conv(ConvOp { input, weight, bias: bias.map(spec), stride, padding, dilation, groups })
}
