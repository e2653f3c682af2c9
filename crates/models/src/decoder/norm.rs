//! An RMS norm that runs as one explicit op.

use burn::module::{Initializer, Param};
use burn::prelude::*;
use burn_offload_ops::{Gain, add_rms_norm, rms_norm};
use burn_offload_text::architecture::Norms;

#[derive(Module, Debug)]
pub(super) struct RmsNorm<B: Backend> {
    pub gamma: Param<Tensor<B, 1>>,
    pub epsilon: f64,
    adds_one: bool,
}

impl<B: Backend> RmsNorm<B> {
    pub fn new(size: usize, Norms { epsilon, adds_one }: Norms, device: &B::Device) -> Self {
        let start = if adds_one { Initializer::Zeros } else { Initializer::Ones };
        Self { gamma: start.init([size], device), epsilon, adds_one }
    }

    pub fn gain(&self) -> Gain<B> {
        if self.adds_one { Gain::one_plus(self.gamma.val()) } else { self.gamma.val().into() }
    }

    pub fn forward<const D: usize>(&self, x: Tensor<B, D>) -> Tensor<B, D> {
        rms_norm(x, self.gain(), self.epsilon)
    }

    /// The sum, and its norm.
    pub fn of_sum(&self, x: Tensor<B, 2>, addend: Tensor<B, 2>) -> (Tensor<B, 2>, Tensor<B, 2>) {
        add_rms_norm(x, addend, self.gain(), self.epsilon)
    }
}
