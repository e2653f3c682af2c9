//! The one place that chooses a CUDA kernel for an op.

use burn_offload_core::tensor::DType;

use crate::Op;
use crate::cuda::*;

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

/// Each kernel's launch takes its first output, or with `..` all of them.
macro_rules! variants {
    ($($name:ident[$outputs:tt]),*) => {
        #[derive(Clone, Debug)]
        enum Variant { $($name($name),)* }

        impl Kernel {
            pub fn run_into<B: Buffer>(&self, inputs: Vec<Tensor<B>>, outputs: &[Tensor<B>]) {
                match &self.variant {
                    $(Variant::$name(it) => it.launch(inputs.into_iter(), &outputs[$outputs]),)*
                }
            }

            fn described(&self) -> &dyn Described {
                match &self.variant { $(Variant::$name(it) => it,)* }
            }
        }
    };
}
variants! {
    Matvec[0], Linear[0], AdaptedLinear[0], Attention[0], LayerNorm[0], Conv[0], RmsNorm[..],
    RotatePairs[0], Gate[0], SharedExpert[0], GatedDelta[..], CachedAttention[0], Experts[..]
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

    /// Whether it may need more than the 48 KiB of shared memory that any card lets a kernel declare.
    pub fn has_large_tiles(&self) -> bool {
        use Variant::*;
        matches!(self.variant, Linear(_) | AdaptedLinear(_) | Attention(_) | Conv(_) | Experts(_))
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

    /// This kernel with each tile size that it has, so that a test can compare them all.
    pub fn in_each_tile_size(&self) -> Vec<Self> {
        let variants = match &self.variant {
            Variant::Linear(it) => it.in_each_tile_size().map(Variant::Linear).into(),
            Variant::AdaptedLinear(it) => it.in_each_tile_size().map(Variant::AdaptedLinear).into(),
            other => vec![other.clone()],
        };
        variants.into_iter().map(|variant| Self { variant, dtype: self.dtype }).collect()
    }
}
