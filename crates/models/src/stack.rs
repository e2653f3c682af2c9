//! Residual blocks `x + gelu(rms_norm(x) · W1) · W2`: a transformer without its attention.

use burn::nn::{Linear, LinearConfig, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;

#[derive(Clone, Copy, Debug)]
pub struct StackConfig {
    pub blocks: usize,
    pub width: usize,
    pub hidden: usize,
}

impl StackConfig {
    pub fn init<B: Backend>(&self, device: &B::Device) -> Stack<B> {
        let linear = |from, to| LinearConfig::new(from, to).with_bias(false).init(device);
        let block = |_| StackBlock {
            norm: RmsNormConfig::new(self.width).init(device),
            up: linear(self.width, self.hidden),
            down: linear(self.hidden, self.width),
        };
        Stack { blocks: (0..self.blocks).map(block).collect() }
    }
}

#[derive(Module, Debug)]
pub struct Stack<B: Backend> {
    pub blocks: Vec<StackBlock<B>>,
}

impl<B: Backend> Stack<B> {
    /// Takes and gives `[tokens, width]`.
    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        self.blocks.iter().fold(x, |x, block| block.forward(x))
    }
}

#[derive(Module, Debug)]
pub struct StackBlock<B: Backend> {
    pub norm: RmsNorm<B>,
    pub up: Linear<B>,
    pub down: Linear<B>,
}

impl<B: Backend> StackBlock<B> {
    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        x.clone() + self.down.forward(gelu(self.up.forward(self.norm.forward(x))))
    }
}
