//! The two kinds of block.

use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::{DType, f16};

use super::attention::{JointAttention, SingleAttention};
use super::{EPSILON, FluxConfig, Positions};
use crate::layers::{FeedForward, gelu, linear, modulate};
use crate::matmul::project;

const MLP_RATIO: usize = 4;

/// Makes a block's shifts, scales and gates.
#[derive(Module, Debug)]
pub(super) struct Modulation<B: Backend> {
    linear: Linear<B>,
}

impl<B: Backend> Modulation<B> {
    pub fn new(width: usize, parts: usize, device: &B::Device) -> Self {
        Self { linear: linear(width, parts * width, device) }
    }

    /// `condition` has been through its activation.
    pub fn forward<const PARTS: usize>(&self, condition: &Tensor<B, 2>) -> [Tensor<B, 2>; PARTS] {
        let ([_, width], all) = (condition.dims(), project(&self.linear, condition.clone()));
        std::array::from_fn(|part| all.clone().narrow(1, part * width, width))
    }
}

#[derive(Module, Debug)]
pub(super) struct DoubleBlock<B: Backend> {
    norm1: Modulation<B>,
    norm1_context: Modulation<B>,
    attn: JointAttention<B>,
    ff: FeedForward<B>,
    ff_context: FeedForward<B>,
}

impl<B: Backend> DoubleBlock<B> {
    pub fn new(config: &FluxConfig, device: &B::Device) -> Self {
        let width = config.width();
        Self {
            norm1: Modulation::new(width, 6, device),
            norm1_context: Modulation::new(width, 6, device),
            attn: JointAttention::new(config, device),
            ff: FeedForward::new(width, MLP_RATIO * width, device),
            ff_context: FeedForward::new(width, MLP_RATIO * width, device),
        }
    }

    /// Takes and gives the image's tokens and the text's.
    pub fn forward(
        &self,
        [image, text]: [Tensor<B, 2>; 2],
        condition: &Tensor<B, 2>,
        positions: &Positions<B>,
    ) -> [Tensor<B, 2>; 2] {
        let [for_image, for_text] =
            [&self.norm1, &self.norm1_context].map(|it| it.forward::<6>(condition));
        let normed = |x: &Tensor<B, 2>, [shift, scale, ..]: [_; 6]| {
            modulate(x.clone(), shift, scale, EPSILON)
        };
        let inputs = [normed(&image, for_image.clone()), normed(&text, for_text.clone())];
        let [mixed_image, mixed_text] = self.attn.forward(inputs, positions);
        let finish = |x: Tensor<B, 2>,
                      mixed: Tensor<B, 2>,
                      ff: &FeedForward<B>,
                      [_, _, gate, shift, scale, ff_gate]: [Tensor<B, 2>; 6]| {
            let x = mixed * gate + x;
            ff.forward(modulate(x.clone(), shift, scale, EPSILON)) * ff_gate + x
        };
        [
            finish(image, mixed_image, &self.ff, for_image),
            saturated(finish(text, mixed_text, &self.ff_context, for_text)),
        ]
    }
}

#[derive(Module, Debug)]
pub(super) struct SingleBlock<B: Backend> {
    norm: Modulation<B>,
    attn: SingleAttention<B>,
    proj_mlp: Linear<B>,
    proj_out: Linear<B>,
}

impl<B: Backend> SingleBlock<B> {
    pub fn new(config: &FluxConfig, device: &B::Device) -> Self {
        let width = config.width();
        Self {
            norm: Modulation::new(width, 3, device),
            attn: SingleAttention::new(config, device),
            proj_mlp: linear(width, MLP_RATIO * width, device),
            proj_out: linear((1 + MLP_RATIO) * width, width, device),
        }
    }

    pub fn forward(
        &self,
        x: Tensor<B, 2>,
        condition: &Tensor<B, 2>,
        positions: &Positions<B>,
    ) -> Tensor<B, 2> {
        let [shift, scale, gate] = self.norm.forward(condition);
        let normed = modulate(x.clone(), shift, scale, EPSILON);
        let mixed = self.attn.forward(normed.clone(), positions);
        let hidden = gelu(project(&self.proj_mlp, normed));
        saturated(project(&self.proj_out, Tensor::cat(vec![mixed, hidden], 1)) * gate + x)
    }
}

/// The text's stream outgrows f16 in the real model, and diffusers clamps it in the same places.
fn saturated<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    let largest = f16::MAX.to_f32();
    if x.dtype() == DType::F16 { x.clamp(-largest, largest) } else { x }
}
