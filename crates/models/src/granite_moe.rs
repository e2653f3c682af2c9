//! Granite's mixture of experts. Its fields are named as in a Hugging Face checkpoint.

use burn::module::{Initializer, Param};
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::activation::silu;

use crate::LlamaConfig;
use crate::product::{product, project};

#[derive(Module, Debug)]
pub(crate) struct GraniteMoe<B: Backend> {
    router: Router<B>,
    /// Each expert's gate, and below it its upward projection.
    input_linear: Experts<B>,
    output_linear: Experts<B>,
    experts_per_token: usize,
}

#[derive(Module, Debug)]
struct Router<B: Backend> {
    layer: Linear<B>,
}

#[derive(Module, Debug)]
struct Experts<B: Backend> {
    /// `[experts, out, in]`
    weight: Param<Tensor<B, 3>>,
}

/// The tokens that have chosen one expert, and its share in each.
#[derive(Clone, Default)]
struct Assignment {
    tokens: Vec<i32>,
    shares: Vec<f32>,
}

impl<B: Backend> GraniteMoe<B> {
    pub fn new(config: &LlamaConfig, device: &B::Device) -> Self {
        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        let (count, random) =
            (config.num_local_experts, Initializer::Normal { mean: 0.0, std: 0.02 });
        let experts = |from, to| Experts { weight: random.init([count, to, from], device) };
        let layer = LinearConfig::new(width, count).with_bias(false).with_layout(LinearLayout::Col);
        Self {
            router: Router { layer: layer.init(device) },
            input_linear: experts(width, 2 * hidden),
            output_linear: experts(hidden, width),
            experts_per_token: config.num_experts_per_tok,
        }
    }

    /// Takes and gives `[tokens, width]`.
    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let (mut mixed, device) = (x.zeros_like(), x.device());
        for (expert, Assignment { tokens, shares }) in self.route(x.clone()).into_iter().enumerate()
        {
            mixed = match shares[..] {
                [] => continue,
                [share] if x.dims()[0] == 1 => mixed + self.run(expert, x.clone()) * share,
                _ => {
                    let tokens = Tensor::<B, 1, Int>::from_data(&tokens[..], &device);
                    let shares = Tensor::<B, 1>::from_data(&shares[..], &device).unsqueeze_dim(1);
                    let own = self.run(expert, x.clone().select(0, tokens.clone())) * shares;
                    mixed.select_assign(0, tokens, own, IndexingUpdateOp::Add)
                }
            };
        }
        mixed
    }

    /// Each token takes the experts with the highest scores, in shares that are their softmax.
    fn route(&self, x: Tensor<B, 2>) -> Vec<Assignment> {
        let scores = project(&self.router.layer, x);
        let mut assignments = vec![Assignment::default(); scores.dims()[1]];
        let scores = Vec::from_iter(scores.into_data().iter::<f32>());
        for (token, scores) in (0..).zip(scores.chunks(assignments.len())) {
            let mut best = Vec::from_iter(0..scores.len());
            best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            best.truncate(self.experts_per_token);
            let weight = |&expert: &usize| (scores[expert] - scores[best[0]]).exp();
            let total: f32 = best.iter().map(weight).sum();
            for expert in &best {
                assignments[*expert].tokens.push(token);
                assignments[*expert].shares.push(weight(expert) / total);
            }
        }
        assignments
    }

    fn run(&self, expert: usize, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let both = self.input_linear.project(expert, x);
        let hidden = both.dims()[1] / 2;
        let gated = silu(both.clone().narrow(1, 0, hidden)) * both.narrow(1, hidden, hidden);
        self.output_linear.project(expert, gated)
    }
}

impl<B: Backend> Experts<B> {
    fn project(&self, expert: usize, x: Tensor<B, 2>) -> Tensor<B, 2> {
        product(x, self.weight.val().narrow(0, expert, 1).squeeze_dim::<2>(0).transpose())
    }
}
