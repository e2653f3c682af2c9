//! A mixture of experts that is told which to use, in the three ways that people write one.

use burn::module::{Initializer, Param};
use burn::nn::{Linear, LinearConfig, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::{sigmoid, silu};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertForm {
    /// A `Vec` of modules.
    Modules,
    /// Stacked as `[experts, in, out]`, and taken one at a time with `narrow`.
    Narrowed,
    /// Stacked, and taken together with `select`.
    Selected,
}

impl ExpertForm {
    pub const ALL: [Self; 3] = [Self::Modules, Self::Narrowed, Self::Selected];
}

#[derive(Clone, Copy, Debug)]
pub struct MixtureConfig {
    pub form: ExpertForm,
    pub layers: usize,
    pub experts: usize,
    pub width: usize,
    pub hidden: usize,
}

#[derive(Module, Debug)]
pub struct Mixture<B: Backend> {
    layers: Vec<Layer<B>>,
}

#[derive(Module, Debug)]
struct Layer<B: Backend> {
    norm: RmsNorm<B>,
    router: Linear<B>,
    /// Either these or the stacks are empty.
    experts: Vec<Expert<B>>,
    stacks: Option<Stacks<B>>,
}

#[derive(Module, Debug)]
struct Expert<B: Backend> {
    gate: Linear<B>,
    up: Linear<B>,
    down: Linear<B>,
}

#[derive(Module, Debug)]
struct Stacks<B: Backend> {
    gate: Param<Tensor<B, 3>>,
    up: Param<Tensor<B, 3>>,
    down: Param<Tensor<B, 3>>,
    selects: bool,
}

impl MixtureConfig {
    pub fn init<B: Backend>(&self, device: &B::Device) -> Mixture<B> {
        let Self { form, experts, width, hidden, .. } = *self;
        let linear = |from, to| LinearConfig::new(from, to).with_bias(false).init(device);
        let expert = |_| Expert {
            gate: linear(width, hidden),
            up: linear(width, hidden),
            down: linear(hidden, width),
        };
        let stack = |from: usize, to| {
            let reach = (from as f64).sqrt().recip();
            Initializer::Uniform { min: -reach, max: reach }.init([experts, from, to], device)
        };
        let is_stacked = form != ExpertForm::Modules;
        let layer = |_| Layer {
            norm: RmsNormConfig::new(width).init(device),
            router: linear(width, experts),
            experts: (0..if is_stacked { 0 } else { experts }).map(expert).collect(),
            stacks: is_stacked.then(|| Stacks {
                gate: stack(width, hidden),
                up: stack(width, hidden),
                down: stack(hidden, width),
                selects: form == ExpertForm::Selected,
            }),
        };
        Mixture { layers: (0..self.layers).map(layer).collect() }
    }
}

impl<B: Backend> Mixture<B> {
    /// Takes and gives `[tokens, width]`. `routing` has the experts that each layer uses.
    pub fn forward(&self, x: Tensor<B, 2>, routing: &[Vec<usize>]) -> Tensor<B, 2> {
        self.layers.iter().zip(routing).fold(x, |x, (layer, chosen)| layer.forward(x, chosen))
    }

    /// Each layer as a model of its own.
    pub fn layers(&self) -> impl Iterator<Item = Self> {
        self.layers.iter().map(|layer| Self { layers: vec![layer.clone()] })
    }
}

impl<B: Backend> Layer<B> {
    fn forward(&self, x: Tensor<B, 2>, chosen: &[usize]) -> Tensor<B, 2> {
        let normed = self.norm.forward(x.clone());
        // A real model also waits for its router here.
        let shares = sigmoid(self.router.forward(normed.clone().narrow(0, 0, 1))).into_data();
        let shares = Vec::from_iter(shares.iter::<f32>());
        let add = |sum, (&expert, [gate, up, down]): (&usize, [Tensor<B, 2>; 3])| {
            let gated = silu(normed.clone().matmul(gate)) * normed.clone().matmul(up);
            sum + gated.matmul(down) * shares[expert]
        };
        chosen.iter().zip(self.matrices(chosen)).fold(x, add)
    }

    fn matrices<'a>(&'a self, chosen: &'a [usize]) -> impl Iterator<Item = [Tensor<B, 2>; 3]> + 'a {
        let stacks = self.stacks.as_ref().map(|Stacks { gate, up, down, selects }| {
            let indices = Vec::from_iter(chosen.iter().map(|&it| it as i32));
            let select = |it: Tensor<B, 3>| {
                let indices = Tensor::from_data(&indices[..], &it.device());
                it.select(0, indices)
            };
            let stacks = [gate, up, down].map(Param::val);
            (if *selects { stacks.map(select) } else { stacks }, *selects)
        });
        chosen.iter().enumerate().map(move |(place, &expert)| match &stacks {
            Some((stacks, are_selected)) => {
                let index = if *are_selected { place } else { expert };
                stacks.clone().map(|stack| stack.narrow(0, index, 1).squeeze_dim(0))
            }
            None => {
                let Expert { gate, up, down } = &self.experts[expert];
                [gate, up, down].map(|linear| linear.weight.val())
            }
        })
    }
}
