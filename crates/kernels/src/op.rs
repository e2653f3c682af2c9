//! The ops that may have a kernel, described by shapes and types alone.
//!
//! Burn's Fusion does not know a tensor's strides when an op is queued, so they play no part in the
//! choice of a kernel. An operand whose strides do not suit is copied at the launch.

use std::ops::Range;

use burn_offload_core::tensor::{DType, Shape};

use crate::WeightLayout;

/// The most axes that an operand may have.
pub(crate) const MAX_RANK: usize = 8;

/// An operand's shape and type.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    Conv(ConvOp),
    RmsNorm(RmsNormOp),
    RotatePairs(RotatePairsOp),
    /// A gate and what it gates, which are both like this.
    Gate(Spec, Activation),
    /// `routed + sigmoid(x · gate) × shared`. It takes `routed`, `shared` and `x`, which are all like
    /// this, and the gate as `[width, 1]`.
    SharedExpert(Spec),
    GatedDelta(GatedDeltaOp),
    CachedAttention(CachedAttentionOp),
    Experts(ExpertsOp, ExpertsStep),
}

impl Op {
    /// The type of its activations.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Linear(LinearOp { input, .. })
            | Self::Attention(AttentionOp { query: input, .. })
            | Self::LayerNorm(LayerNormOp { input, .. })
            | Self::Conv(ConvOp { input, .. })
            | Self::RmsNorm(RmsNormOp { input, .. })
            | Self::RotatePairs(RotatePairsOp { input, .. })
            | Self::Gate(input, _)
            | Self::SharedExpert(input) => input.dtype,
            Self::GatedDelta(op) => op.dtype,
            Self::CachedAttention(op) => op.dtype,
            Self::Experts(op, _) => op.dtype,
        }
    }
}

/// `input × weight + bias`, with `weight` as `[inputs, outputs]`.
#[derive(Clone, Debug)]
pub struct LinearOp {
    pub input: Spec,
    pub weight: Spec,
    pub lora: Option<LoraFactors>,
    pub bias: Option<Spec>,
}

impl LinearOp {
    /// The output's shape, if this is at most `max_rows` rows times one matrix.
    pub fn few_rows(&self, max_rows: usize) -> Option<Shape> {
        let Self { input, weight, bias, .. } = self;
        let (batch, &[k, columns]) = weight.shape.split_last_chunk()?;
        let is_covered = are_floats([input, weight].into_iter().chain(bias))
            && input.shape.len() >= weight.shape.len()
            && input.shape.last() == Some(&k)
            && input.shape.num_elements() <= max_rows * k
            && batch.iter().all(|&len| len == 1)
            && bias.iter().all(|bias| *bias.shape == [columns])
            && k.min(columns) > 1;
        is_covered.then(|| [&input.shape[..input.shape.len() - 1], &[columns]].concat().into())
    }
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
    /// Whether there is an operand of `batch × heads` sinks: scores that have no value.
    pub has_sinks: bool,
    pub mask: Option<Spec>,
    /// The default is one over the square root of the head size.
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub is_causal: bool,
    /// Under a causal mask, a query sees only so many of the last keys.
    pub window: Option<usize>,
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
    /// Each of these has a number for each of the two or three axes after the channels.
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    pub groups: usize,
}

/// Normalizes along the last axis. With an addend, the sum is normalized, and is a second output.
#[derive(Clone, Debug)]
pub struct RmsNormOp {
    pub input: Spec,
    pub gain: Spec,
    pub addend: Option<Spec>,
    pub norm: Norm,
}

/// The settings of an RMS norm.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub epsilon: f64,
    /// Whether one is added to the gain.
    pub adds_one: bool,
}

/// How a gate acts on the value `up` that it gates.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    /// `silu(gate) × up`.
    #[default]
    Silu,
    /// `gelu(gate) × up`, in the tanh approximation.
    Gelu,
    /// `sigmoid(gate) × up`.
    Sigmoid,
    /// `gate × sigmoid(slope × gate) × (up + 1)`, after both are clamped.
    ClampedSilu {
        /// Multiplies the gate within the sigmoid.
        slope: f32,
        /// The most that the gate may be, and that `up` may be either way.
        limit: f32,
    },
}

/// A gated delta net between its projections.
///
/// The operands are each token's queries, keys and values as one row; its output gate; its step and
/// its strength for each value head; the convolution's taps; each value head's rate and its step's
/// bias; the gain of a value head; the last `taps - 1` of those first rows; and the state, as
/// `[value_heads × value_size, key_size]` in f32. The outputs are the result and the last two anew.
#[derive(Clone, Copy, Debug)]
pub struct GatedDeltaOp {
    pub dtype: DType,
    pub tokens: usize,
    pub key_heads: usize,
    pub key_size: usize,
    pub value_heads: usize,
    pub value_size: usize,
    pub taps: usize,
    pub epsilon: f64,
    /// Whether rates are negated and not logarithms, and value heads take the key heads in turn.
    pub is_as_in_gguf: bool,
}

impl GatedDeltaOp {
    /// The width of a token's queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }
}

/// Turns each pair of adjacent values of `[tokens, heads × head_size]`.
///
/// The other operands are each pair's cosine and sine, as `[tokens, head_size]` in f32, and the gain
/// of a head.
#[derive(Clone, Debug)]
pub struct RotatePairsOp {
    pub input: Spec,
    pub head_size: usize,
    /// Present if each head has an RMS norm first.
    pub norm_epsilon: Option<f64>,
}

/// Stores a pass's keys and values in a KV cache, and attends over it.
///
/// The operands are queries, keys and values, each `[tokens, heads × head_size]`; the cached keys
/// and values, each `[kv_heads, capacity, head_size]`; the gains of the queries and of the keys; the
/// rotation, as `[tokens, 2 × pairs]` in f32; the visibility that [`VisibleKeys`] describes; and each
/// head's sink. The outputs are the attention's result and the two caches.
#[derive(Clone, Debug)]
pub struct CachedAttentionOp {
    pub dtype: DType,
    pub tokens: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Where the first token goes in the caches. Without it, keys and values are not read or stored.
    pub first_slot: Option<usize>,
    /// Present if queries and keys have an RMS norm.
    pub norm: Option<Norm>,
    /// Present if values have one, which has no gain.
    pub value_epsilon: Option<f64>,
    pub has_rotation: bool,
    /// Without it nothing attends, and the first output is the rotated queries.
    pub visible: Option<VisibleKeys>,
}

/// The keys that a pass's tokens may see. Each token has a row of f32 in the visibility: the start
/// and the end of a range that it sees, and then a flag for each key from `branch_start` on.
#[derive(Clone, Debug)]
pub struct VisibleKeys {
    /// All other places count from the start of this range of the caches.
    pub slots: Range<usize>,
    pub branch_start: usize,
    pub scale: f64,
    pub has_sinks: bool,
}

/// A mixture of gated feed-forward layers, of which each token takes those with the best scores.
#[derive(Clone, Copy, Debug)]
pub struct ExpertsOp {
    pub dtype: DType,
    pub tokens: usize,
    pub width: usize,
    pub hidden: usize,
    pub experts: usize,
    pub per_token: usize,
    /// Whether the softmax runs over the chosen experts alone.
    pub is_normalized: bool,
    pub activation: Activation,
    /// Whether a stack that has both the gates and `up` has their outputs by turns.
    pub is_interleaved: bool,
    /// Whether the *extras* begin with a bias for each [`Projection`], as `[experts, out]`.
    pub has_biases: bool,
    /// Whether they end with a factor for each expert's share.
    pub has_scales: bool,
}

/// All of the op, or a step of it for a front end that brings each expert to the device itself.
#[derive(Clone, Debug)]
pub enum ExpertsStep {
    /// Copies the extras, as no other weight can be leased while a bank is.
    CopyExtras,
    /// Takes the input, the bank's memory, the scores and the extras.
    All(Box<BankLayout>),
    /// Takes the scores. Gives the plan, room for the hidden values and for the results, and each
    /// expert's load: the number of tokens that chose it, in f32.
    Route,
    /// One matrix of one expert. Takes the input or the hidden values, the matrix, the plan, the
    /// hidden values or the results, which it changes, and any biases.
    Project { projection: Projection, tiles: Range<usize> },
    /// Takes the results, the plan and any factors.
    Mix,
}

/// An expert's matrices, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projection {
    Gate,
    Up,
    Down,
}

impl Projection {
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];
}

/// A layer's experts in a bank of the core's.
#[derive(Clone, Debug)]
pub struct BankLayout {
    pub slots: usize,
    pub slots_at: usize,
    pub slot_bytes: usize,
    /// How many more experts the op may hold in memory of its own.
    pub staging_slots: usize,
    /// Where kernels find every expert on the host. It is not used if each has a slot.
    pub host_address: u64,
    /// For each [`Projection`], where its weight starts in a slot.
    pub matrices: [(usize, WeightLayout); 3],
}

/// Whether the operands are all f32, all bf16 or all f16, and have shapes that a kernel can index.
pub(crate) fn are_floats<'a>(operands: impl IntoIterator<Item = &'a Spec>) -> bool {
    let mut operands = operands.into_iter().peekable();
    let dtype = operands.peek().map(|first| first.dtype);
    let can_index = |it: &Shape| it.len() <= MAX_RANK && it.iter().all(|&len| fits_an_int(len));
    matches!(dtype, Some(DType::F32 | DType::BF16 | DType::F16))
        && operands.all(|it| Some(it.dtype) == dtype && can_index(&it.shape))
}

/// The same without f32.
pub(crate) fn are_half_precision<'a>(operands: impl IntoIterator<Item = &'a Spec>) -> bool {
    let mut operands = operands.into_iter().peekable();
    operands.peek().is_some_and(|first| first.dtype != DType::F32) && are_floats(operands)
}

/// Whether a new tensor of this shape has aligned rows, and few enough for a block each. CubeCL does
/// not pad rows of one element.
pub(crate) fn has_padded_rows(shape: &Shape) -> bool {
    shape.last().is_some_and(|&width| width > 1 && fits_an_int(shape.num_elements() / width))
}

/// Whether a count is above zero, and still fits a kernel's `int` when it is rounded up to a tile.
pub(crate) fn fits_an_int(count: usize) -> bool {
    (1..=1 << 30).contains(&count)
}
