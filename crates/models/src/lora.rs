//! Low-rank adapters for the stack's first projections. They are modules of their own, so any set
//! of them can run over one base.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;

use crate::{Stack, StackConfig};

#[derive(Module, Debug)]
pub struct Adapter<B: Backend> {
    down: Linear<B>,
    up: Linear<B>,
}

impl StackConfig {
    /// One for each block.
    pub fn adapters<B: Backend>(&self, rank: usize, device: &B::Device) -> Vec<Adapter<B>> {
        let linear = |from, to| LinearConfig::new(from, to).with_bias(false).init(device);
        let adapter = |_| Adapter { down: linear(self.width, rank), up: linear(rank, self.hidden) };
        (0..self.blocks).map(adapter).collect()
    }
}

impl<B: Backend> Stack<B> {
    /// Blocks beyond the last adapter run as they are.
    pub fn forward_adapted(&self, x: Tensor<B, 2>, adapters: &[Adapter<B>]) -> Tensor<B, 2> {
        self.blocks.iter().enumerate().fold(x, |x, (index, block)| {
            let Some(Adapter { down, up }) = adapters.get(index) else { return block.forward(x) };
            let normed = block.norm.forward(x.clone());
            let hidden = block.up.forward(normed.clone()) + up.forward(down.forward(normed));
            x + block.down.forward(gelu(hidden))
        })
    }
}
