//! The one place that chooses a kernel for an op.

use burn_offload_core::tensor::Shape;

use crate::Op;
use crate::cuda::{
    AdaptedLinear, Attention, Buffer, Conv, LayerNorm, Linear, TILES, Tensor, padded_strides,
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

/// A kernel, with the sizes of the op that it was chosen for.
#[derive(Clone, Debug)]
pub struct Kernel(Variant);

#[derive(Clone, Debug)]
enum Variant {
    Linear(Linear),
    AdaptedLinear(AdaptedLinear),
    Attention(Attention),
    LayerNorm(LayerNorm),
    Conv(Conv),
}

/// Returns `None` if no kernel covers the op on this card. The front end then runs its own.
pub fn choose(card: Card, op: &Op) -> Option<Kernel> {
    let variant = match op {
        Op::Linear(_) if !card.has_wgmma => return None,
        Op::Linear(op) => match &op.lora {
            None => Variant::Linear(Linear::new(card, &op.input, &op.weight, op.bias.as_ref())?),
            Some(lora) => Variant::AdaptedLinear(AdaptedLinear::new(card, op, lora)?),
        },
        Op::Attention(op) => Variant::Attention(Attention::new(card, op)?),
        Op::LayerNorm(op) => Variant::LayerNorm(LayerNorm::new(op)?),
        Op::Conv2d(op) => Variant::Conv(Conv::new(op)?),
    };
    Some(Kernel(variant))
}

impl Kernel {
    /// Its name in reports.
    pub fn name(&self) -> &'static str {
        match &self.0 {
            Variant::Linear(_) => Linear::NAME,
            Variant::AdaptedLinear(_) => AdaptedLinear::NAME,
            Variant::Attention(it) => it.name(),
            Variant::LayerNorm(_) => LayerNorm::NAME,
            Variant::Conv(_) => Conv::NAME,
        }
    }

    pub fn output_shape(&self) -> Shape {
        match &self.0 {
            Variant::Linear(it) | Variant::AdaptedLinear(AdaptedLinear { base: it, .. }) => {
                it.output.clone()
            }
            Variant::Attention(it) => it.output.into(),
            Variant::LayerNorm(it) => it.shape.clone(),
            Variant::Conv(it) => it.output_shape(),
        }
    }

    /// The strides that the output must have, in elements.
    pub fn output_strides(&self) -> Vec<usize> {
        match &self.0 {
            Variant::Attention(it) => it.output_strides(),
            Variant::Conv(it) => it.output_strides(),
            _ => padded_strides(self.output_shape()),
        }
    }

    /// Allocates the output, and queues the launches that fill it.
    pub fn run<B: Buffer>(&self, inputs: Vec<Tensor<B>>) -> Tensor<B> {
        let output = inputs[0].empty_like(self.output_shape(), self.output_strides(), self.name());
        self.run_into(inputs, &output);
        output
    }

    pub fn run_into<B: Buffer>(&self, inputs: Vec<Tensor<B>>, output: &Tensor<B>) {
        let inputs = inputs.into_iter();
        match &self.0 {
            Variant::Linear(it) => it.launch(inputs, output),
            Variant::AdaptedLinear(it) => it.launch(inputs, output),
            Variant::Attention(it) => it.launch(inputs, output),
            Variant::LayerNorm(it) => it.launch(inputs, output),
            Variant::Conv(it) => it.launch(inputs, output),
        }
    }

    /// This kernel with each tile size that it has, so that a test can compare them all.
    pub fn in_each_tile_size(&self) -> Vec<Self> {
        let with = |tile| {
            let mut kernel = self.clone();
            match &mut kernel.0 {
                Variant::Linear(it) => it.tile = tile,
                Variant::AdaptedLinear(it) => (it.down.tile, it.base.tile) = (tile, tile),
                _ => {}
            }
            kernel
        };
        TILES.map(with).into()
    }
}
