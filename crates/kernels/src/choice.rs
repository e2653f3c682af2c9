//! The one place that chooses a CUDA kernel for an op.

use burn_offload_core::tensor::DType;

use crate::Op;
use crate::cuda::{
    AdaptedLinear, Attention, Buffer, CachedAttention, Conv, Described, Experts, Gate, GatedDelta,
    LayerNorm, Linear, Matvec, Output, RmsNorm, RotatePairs, SharedExpert, Tensor,
};

/// The shared memory of an RTX card's multiprocessor.
const RTX_SHARED_BYTES: usize = 100 << 10;

/// What the choice needs to know of a GPU, which must be of the Ampere generation or later.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// Only Hopper has the `wgmma` instructions. Later cards do not.
    pub has_wgmma: bool,
    pub multiprocessors: usize,
    /// The shared memory of one multiprocessor.
    pub shared_bytes: usize,
}

impl Card {
    /// The same card, limited to what an RTX card has.
    pub fn as_rtx(self) -> Self {
        Self { has_wgmma: false, shared_bytes: self.shared_bytes.min(RTX_SHARED_BYTES), ..self }
    }
}

/// A kernel, with the sizes of the op that it was chosen for. It may take several launches.
#[derive(Clone, Debug)]
pub struct Kernel {
    variant: Variant,
    dtype: DType,
}

#[derive(Clone, Debug)]
enum Variant {
    Matvec(Matvec),
    Linear(Linear),
    AdaptedLinear(AdaptedLinear),
    Attention(Attention),
    LayerNorm(LayerNorm),
    Conv(Conv),
    RmsNorm(RmsNorm),
    RotatePairs(RotatePairs),
    Gate(Gate),
    SharedExpert(SharedExpert),
    GatedDelta(GatedDelta),
    CachedAttention(CachedAttention),
    Experts(Experts),
}

/// Returns `None` if no kernel covers the op on this card. The front end then runs its own.
pub fn choose(card: Card, op: &Op) -> Option<Kernel> {
    let variant = match op {
        Op::Linear(op) => match (Matvec::new(op), &op.lora) {
            (Some(matvec), None) => Variant::Matvec(matvec),
            // With few rows, the base and each factor are a `matvec` of their own.
            (Some(_), Some(_)) => return None,
            (_, None) => {
                Variant::Linear(Linear::new(card, &op.input, &op.weight, op.bias.as_ref())?)
            }
            (_, Some(lora)) => Variant::AdaptedLinear(AdaptedLinear::new(card, op, lora)?),
        },
        Op::Attention(op) => Variant::Attention(Attention::new(card, op)?),
        Op::LayerNorm(op) => Variant::LayerNorm(LayerNorm::new(op)?),
        Op::Conv(op) => Variant::Conv(Conv::new(op)?),
        Op::RmsNorm(op) => Variant::RmsNorm(RmsNorm::new(op)?),
        Op::RotatePairs(op) => Variant::RotatePairs(RotatePairs::new(op)?),
        Op::Gate(input, activation) => Variant::Gate(Gate::new(input, *activation)?),
        Op::SharedExpert(input) => Variant::SharedExpert(SharedExpert::new(input)?),
        Op::GatedDelta(op) => Variant::GatedDelta(GatedDelta::new(op)?),
        Op::CachedAttention(op) => Variant::CachedAttention(CachedAttention::new(card, op)?),
        Op::Experts(op, step) => Variant::Experts(Experts::new(card, op, step)?),
    };
    Some(Kernel { variant, dtype: op.dtype() })
}

impl Kernel {
    /// Its name in reports.
    pub fn name(&self) -> &'static str {
        self.described().name()
    }

    pub fn outputs(&self) -> Vec<Output> {
        self.described().outputs(self.dtype)
    }

    /// Whether it is a product of few rows, which rounds nothing to TF32.
    pub fn is_matvec(&self) -> bool {
        matches!(self.variant, Variant::Matvec(_))
    }

    /// Whether its second operand is a weight that it can read as it is stored.
    pub fn reads_packed(&self) -> bool {
        match &self.variant {
            Variant::Matvec(_) => true,
            Variant::Linear(it) | Variant::AdaptedLinear(AdaptedLinear { base: it, .. }) => {
                it.reads_packed()
            }
            Variant::Experts(it) => it.reads_packed(),
            _ => false,
        }
    }

    /// Allocates the outputs, and queues the launches that fill them.
    pub fn run<B: Buffer>(&self, inputs: Vec<Tensor<B>>) -> Vec<Tensor<B>> {
        let output = |output| match output {
            Output::InPlace(input) => Tensor::clone(&inputs[input]),
            Output::New { spec, strides } => inputs[0].beside(spec, strides, self.name()),
        };
        let outputs = Vec::from_iter(self.outputs().into_iter().map(output));
        self.run_into(inputs, &outputs);
        outputs
    }

    pub fn run_into<B: Buffer>(&self, inputs: Vec<Tensor<B>>, outputs: &[Tensor<B>]) {
        let (inputs, output) = (inputs.into_iter(), &outputs[0]);
        match &self.variant {
            Variant::Matvec(it) => it.launch(inputs, output),
            Variant::Linear(it) => it.launch(inputs, output),
            Variant::AdaptedLinear(it) => it.launch(inputs, output),
            Variant::Attention(it) => it.launch(inputs, output),
            Variant::LayerNorm(it) => it.launch(inputs, output),
            Variant::Conv(it) => it.launch(inputs, output),
            Variant::RmsNorm(it) => it.launch(inputs, outputs),
            Variant::RotatePairs(it) => it.launch(inputs, output),
            Variant::Gate(it) => it.launch(inputs, output),
            Variant::SharedExpert(it) => it.launch(inputs, output),
            Variant::GatedDelta(it) => it.launch(inputs, outputs),
            Variant::CachedAttention(it) => it.launch(inputs, output),
            Variant::Experts(it) => it.launch(inputs, outputs),
        }
    }

    /// This kernel with each tile size that it has, so that a test can compare them all.
    pub fn in_each_tile_size(&self) -> Vec<Self> {
        let variants = match &self.variant {
            Variant::Linear(it) => it.in_each_tile_size().map(Variant::Linear).into(),
            Variant::AdaptedLinear(it) => it.in_each_tile_size().map(Variant::AdaptedLinear).into(),
            other => vec![other.clone()],
        };
        variants.into_iter().map(|variant| Self { variant, dtype: self.dtype }).collect()
    }

    fn described(&self) -> &dyn Described {
        match &self.variant {
            Variant::Matvec(it) => it,
            Variant::Linear(it) => it,
            Variant::AdaptedLinear(it) => it,
            Variant::Attention(it) => it,
            Variant::LayerNorm(it) => it,
            Variant::Conv(it) => it,
            Variant::RmsNorm(it) => it,
            Variant::RotatePairs(it) => it,
            Variant::Gate(it) => it,
            Variant::SharedExpert(it) => it,
            Variant::GatedDelta(it) => it,
            Variant::CachedAttention(it) => it,
            Variant::Experts(it) => it,
        }
    }
}
