//! A product with `weight + scale × down × up`, in two launches of the kernel for products.
//!
//! The first gives the narrow `scale × input × down`. The second takes that times `up` as a few more
//! steps of its depth, so the output is written once and never read back.

use burn_backend::{Shape, TensorMetadata};

use super::linear::{Extra, Linear};
use super::operand::{empty, usual_strides};
use super::{Card, Kernel, Tensor, are_halves};

#[derive(Debug)]
pub(super) struct AdaptedLinear {
    pub down: Linear,
    pub base: Linear,
    scale: f64,
}

impl AdaptedLinear {
    pub fn covering<T: TensorMetadata>(
        card: Card,
        [input, weight, down, up]: [&T; 4],
        bias: Option<&T>,
        scale: f64,
    ) -> Option<Self> {
        let (base, down) = (
            Linear::covering(card, [input, weight], bias)?,
            Linear::covering(card, [input, down], None)?,
        );
        let [rank, columns] = [&down, &base].map(|it| it.output_shape().last().copied());
        (are_halves([input, up]) && up.shape()[..] == [rank?, columns?]).then_some(Self {
            down,
            base,
            scale,
        })
    }
}

impl Kernel for AdaptedLinear {
    fn name(&self) -> &'static str {
        "adapted_linear_wgmma"
    }

    fn output_shape(&self) -> Shape {
        self.base.output_shape()
    }

    fn launch(&self, inputs: Vec<Tensor>, output: &Tensor) {
        let mut inputs = inputs.into_iter();
        let [input, weight, down, up] = [(); 4].map(|()| inputs.next().expect("there are four"));
        let shape = self.down.output_shape();
        let narrow = empty(&input, shape.clone(), usual_strides(shape), self.name());
        self.down.run([input.clone(), down], None, Extra::Scale(self.scale), &narrow);
        self.base.run([input, weight], inputs.next(), Extra::Second([narrow, up].into()), output);
    }
}
