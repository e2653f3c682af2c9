//! A small model with one of everything that offloaders are known to get wrong.

use burn::module::{Initializer, Param};
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{
    BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear,
    LinearConfig, LinearLayout, PaddingConfig1d,
};
use burn::prelude::*;

const VOCABULARY: usize = 50;
const POSITIONS: usize = 32;
/// Neither size fills a device's aligned rows.
const WIDTH: usize = 24;
const HIDDEN: usize = 44;

#[derive(Module, Debug)]
pub struct Zoo<B: Backend> {
    pub tokens: Embedding<B>,
    /// Bare, and sliced.
    pub positions: Param<Tensor<B, 2>>,
    /// Bare, and used as it is.
    pub scales: Param<Tensor<B, 2>>,
    pub conv: Conv1d<B>,
    pub batch_norm: BatchNorm<B>,
    pub trunk: Trunk<B>,
    /// Tied to `tokens`.
    pub head: Param<Tensor<B, 2>>,
}

#[derive(Module, Debug)]
pub struct Trunk<B: Backend> {
    pub blocks: Vec<ZooBlock<B>>,
}

#[derive(Module, Debug)]
pub struct ZooBlock<B: Backend> {
    pub norm: LayerNorm<B>,
    pub up: Linear<B>,
    pub down: Linear<B>,
}

impl<B: Backend> Zoo<B> {
    pub const BLOCKS: usize = 6;
    pub const LENGTH: usize = 8;

    pub fn new(device: &B::Device) -> Self {
        let table = |rows| Initializer::Normal { mean: 0.0, std: 1.0 }.init([rows, WIDTH], device);
        let block = |_| ZooBlock {
            norm: LayerNormConfig::new(WIDTH).init(device),
            up: LinearConfig::new(WIDTH, HIDDEN).init(device),
            down: LinearConfig::new(HIDDEN, WIDTH).with_layout(LinearLayout::Col).init(device),
        };
        let tokens = EmbeddingConfig::new(VOCABULARY, WIDTH).init(device);
        let conv = Conv1dConfig::new(WIDTH, WIDTH, 3).with_padding(PaddingConfig1d::Same);
        Self {
            head: tokens.weight.clone(),
            tokens,
            positions: table(POSITIONS),
            scales: table(Self::LENGTH),
            conv: conv.init(device),
            batch_norm: BatchNormConfig::new(WIDTH).init(device),
            trunk: Trunk { blocks: (0..Self::BLOCKS).map(block).collect() },
        }
    }

    /// Each `step` has other tokens and positions.
    pub fn forward(&self, step: usize) -> Tensor<B, 2> {
        self.forward_through(step, &Vec::from_iter(0..Self::BLOCKS))
    }

    pub fn forward_through(&self, step: usize, blocks: &[usize]) -> Tensor<B, 2> {
        let ids = (0..Self::LENGTH).map(|index| ((step + 7 * index) % VOCABULARY) as i32).collect();
        let ids = TensorData::new(ids, [1, Self::LENGTH]);
        let x = self.tokens.forward(Tensor::from_data(ids, &self.scales.device()));
        let start = step % (POSITIONS - Self::LENGTH);
        let x = x.squeeze_dim::<2>(0) + self.positions.val().narrow(0, start, Self::LENGTH);
        let x = (x + self.scales.val()).transpose().unsqueeze::<3>();
        let mut x = self.batch_norm.forward(self.conv.forward(x)).squeeze_dim::<2>(0).transpose();
        for ZooBlock { norm, up, down } in blocks.iter().map(|&index| &self.trunk.blocks[index]) {
            x = x.clone() + down.forward(up.forward(norm.forward(x)).tanh());
        }
        x.matmul(self.head.val().transpose())
    }
}
