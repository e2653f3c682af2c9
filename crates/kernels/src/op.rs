//! The ops that may have a kernel, described by shapes and types alone.
//!
//! Burn's Fusion does not know a tensor's strides when an op is queued, so they play no part in the
//! choice of a kernel. An operand whose strides do not suit is copied at the launch.

use burn_offload_core::tensor::{DType, Shape};

/// The most axes that an operand may have.
pub(crate) const MAX_RANK: usize = 8;

/// An operand's shape and type.
#[derive(Clone, Debug)]
pub struct Spec {
    pub shape: Shape,
    pub dtype: DType,
}

/// A kernel takes an op's tensors in the order of these fields, without those that are absent.
#[derive(Clone, Debug)]
pub enum Op {
    Linear(LinearOp),
    Attention(AttentionOp),
    LayerNorm(LayerNormOp),
    Conv2d(ConvOp),
}

/// `input × weight + bias`, with `weight` as `[inputs, outputs]`.
#[derive(Clone, Debug)]
pub struct LinearOp {
    pub input: Spec,
    pub weight: Spec,
    pub lora: Option<LoraFactors>,
    pub bias: Option<Spec>,
}

/// Adds `scale × down × up` to a weight.
#[derive(Clone, Debug)]
pub struct LoraFactors {
    pub down: Spec,
    pub up: Spec,
    pub scale: f64,
}

/// Queries, keys and values are `[batch, heads, tokens, head size]`.
#[derive(Clone, Debug)]
pub struct AttentionOp {
    pub query: Spec,
    pub key: Spec,
    pub value: Spec,
    pub bias: Option<Spec>,
    pub mask: Option<Spec>,
    /// The default is one over the square root of the head size.
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub is_causal: bool,
}

/// Normalizes along the last axis.
#[derive(Clone, Debug)]
pub struct LayerNormOp {
    pub input: Spec,
    pub gain: Spec,
    pub bias: Option<Spec>,
    pub epsilon: f64,
}

/// Each pair of numbers is for the height and then the width.
#[derive(Clone, Debug)]
pub struct ConvOp {
    pub input: Spec,
    pub weight: Spec,
    pub bias: Option<Spec>,
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

/// Whether the operands are all bf16 or all f16, and have shapes that a kernel can index.
pub(crate) fn are_half_precision<'a>(operands: impl IntoIterator<Item = &'a Spec>) -> bool {
    let mut operands = operands.into_iter().peekable();
    let dtype = operands.peek().map(|first| first.dtype);
    let can_index = |it: &Shape| it.len() <= MAX_RANK && it.iter().all(|&len| fits_an_int(len));
    matches!(dtype, Some(DType::BF16 | DType::F16))
        && operands.all(|it| Some(it.dtype) == dtype && can_index(&it.shape))
}

/// Whether a count is above zero, and still fits a kernel's `int` when it is rounded up to a tile.
pub(crate) fn fits_an_int(count: usize) -> bool {
    (1..=1 << 30).contains(&count)
}
